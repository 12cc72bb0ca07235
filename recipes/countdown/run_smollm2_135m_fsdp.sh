#!/usr/bin/env bash
# Countdown | SmolLM2-135M-Instruct | GRPO with LoRA | FSDP and vLLM | small enough for two CPU cores
set -euo pipefail
# shellcheck source=recipes/countdown/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

STEPS=${STEPS:-250}
REWARD=${REWARD:-binary}
LR=${LR:-1e-4}
ALGORITHM=${ALGORITHM:-maxrl}  # weighs rare successes most, which resists settling on one pattern of signs

use_pool few_shot  # with the chat prompt this model never uses the right numbers, so nothing is rewarded

OVERRIDES=(
    model=smollm2_135m
    template=raw
    data.train_batch_size=16
    data.max_prompt_length=192
    data.max_response_length=20
    actor_rollout_ref.actor.optim.lr="$LR"
    actor_rollout_ref.actor.optim.lr_warmup_steps=10  # Adam's first steps are full-sized whatever the gradient
    actor_rollout_ref.rollout.n=8
    trainer.test_freq=50
)

launch_countdown smollm2_135m "${OVERRIDES[@]}" "$@"
