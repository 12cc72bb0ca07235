#!/usr/bin/env bash
# Value model | Qwen3.5-4B | SFT with LoRA | FSDP and vLLM
set -euo pipefail
# shellcheck source=recipes/prm/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

MODEL_PATH=${MODEL_PATH:-Qwen/Qwen3.5-4B}
MODE=${MODE:-full_cot}
MAX_TOKENS=${MAX_TOKENS:-4096}
MAX_LENGTH=${MAX_LENGTH:-8192}
N_PROBLEMS=${N_PROBLEMS:-200}
LR=${LR:-1e-4}

# For math, set PROBLEMS to a file such as Polaris.
build_default_problems() {
    local directory=$DATA_ROOT/knights-knaves-6-10-1000-100
    build_once "$directory/manifest.json" knights-knaves --out "$directory" \
        --n-people 6-10 --train-per-n 1000 --eval-per-n 100
    PROBLEMS=$directory/train.parquet
}

ROLLOUTS=(
    --limit "$N_PROBLEMS"
    --no-thinking --max-tokens "$MAX_TOKENS"
    --attempts 5 --continuations 16 --split paragraphs --stride 4
    --engine-option language_model_only=true
)
BUILD=(--validation-share 0.1)
TRAINER=(
    data.train_batch_size=32
    optim.lr="$LR"
    optim.lr_warmup_steps=10
)

run_prm qwen3_5_4b "${TRAINER[@]}" "$@"
