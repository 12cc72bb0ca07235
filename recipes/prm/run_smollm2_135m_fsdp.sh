#!/usr/bin/env bash
# Value model | SmolLM2-135M-Instruct | SFT with LoRA | FSDP and vLLM | small enough for two CPU cores
set -euo pipefail
# shellcheck source=recipes/prm/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

MODEL_PATH=${MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}
MODE=${MODE:-none}  # the shortest rows
MAX_LENGTH=${MAX_LENGTH:-1024}
N_PROBLEMS=${N_PROBLEMS:-48}
STEPS=${STEPS:-30}
LR=${LR:-3e-4}

# With two people even a guess is often correct, so many values lie between 0.1 and 0.9.
build_default_problems() {
    local directory=$DATA_ROOT/knights-knaves-few-shot split
    build_once "$directory/manifest.json" knights-knaves --out "$directory" --n-people 2 --train-per-n 256 --eval-per-n 32
    for split in train eval; do
        puzzles prm few-shot "$directory/$split.parquet" --out "$directory/few_shot_$split.parquet" --overwrite
    done
    PROBLEMS=$directory/few_shot_train.parquet
}

ROLLOUTS=(
    --limit "$N_PROBLEMS" --shard-problems 16
    --raw --stop '}' --max-tokens 40 --temperature 0.7
    --attempts 5 --continuations 8 --split lines --stride 1
)
BUILD=(--validation-share 0.25 --summary-tokens 20)
TRAINER=(
    data.train_batch_size=8
    optim.lr="$LR"
    trainer.save_freq=10
    trainer.test_freq=-1  # the evaluation that follows is faster, and has more metrics
)

run_prm smollm2_135m "${TRAINER[@]}" "$@"
