#!/usr/bin/env bash
# Countdown | Qwen3-0.6B, thinking off | GRPO with LoRA | FSDP and vLLM
set -euo pipefail
# shellcheck source=recipes/countdown/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

STEPS=${STEPS:-200}
REWARD=${REWARD:-binary}
LR=${LR:-5e-5}

use_pool chat

DATA=(
    data.train_batch_size=32
    data.max_prompt_length=192
    data.max_response_length=512
)
ACTOR=(
    model=qwen3_0_6b
    actor_rollout_ref.actor.optim.lr="$LR"
    actor_rollout_ref.rollout.n=8
)

launch_countdown qwen3_0_6b "${DATA[@]}" "${ACTOR[@]}" "$@"
