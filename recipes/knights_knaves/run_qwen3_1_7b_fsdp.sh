#!/usr/bin/env bash
# Knights and Knaves | Qwen3-1.7B, thinking off | GRPO with LoRA | FSDP and vLLM
set -euo pipefail
# shellcheck source=recipes/knights_knaves/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

STEPS=${STEPS:-300}
N_PEOPLE=${N_PEOPLE:-3-12}
TRAIN_PER_N=${TRAIN_PER_N:-10000}
EVAL_PER_N=${EVAL_PER_N:-100}
LR=${LR:-3e-5}

OVERRIDES=(
    model=qwen3_1_7b
    data.train_batch_size=32
    data.max_prompt_length=3072  # holds the longest puzzle of 12 people; verl's default of 512 would cut it
    data.max_response_length=4096
    actor_rollout_ref.actor.optim.lr="$LR"
    actor_rollout_ref.rollout.n=8
)

launch_knights_knaves qwen3_1_7b "${OVERRIDES[@]}" "$@"
