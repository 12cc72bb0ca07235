#!/usr/bin/env bash
# Knights and Knaves | SmolLM2-135M-Instruct, small enough for two CPU cores | GRPO with LoRA | FSDP and vLLM
set -euo pipefail
# shellcheck source=recipes/knights_knaves/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

STEPS=${STEPS:-20}
N_PEOPLE=${N_PEOPLE:-3-4}
TRAIN_PER_N=${TRAIN_PER_N:-1000}
EVAL_PER_N=${EVAL_PER_N:-20}
LR=${LR:-1e-4}

OVERRIDES=(
    model=smollm2_135m
    template=boxed_examples  # asked plainly, this model never writes a box, so nothing is rewarded
    data.train_batch_size=4
    data.max_prompt_length=3200  # holds the longest puzzle of 12 people; verl's default of 512 would cut it
    data.max_response_length=128
    actor_rollout_ref.actor.optim.lr="$LR"
    actor_rollout_ref.rollout.n=8
)

launch_knights_knaves smollm2_135m "${OVERRIDES[@]}" "$@"
