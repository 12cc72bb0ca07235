#!/usr/bin/env bash
# Countdown from a base model, with no supervised warm start | Qwen3.5-0.8B-Base | GRPO with LoRA | FSDP and vLLM
set -euo pipefail
# shellcheck source=recipes/countdown/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

STEPS=${STEPS:-500}
REWARD=${REWARD:-shaped}  # or no_format, correct_only, binary
KL=${KL:-0.04}            # 0 also drops the reference pass
LR=${LR:-1e-5}
DATASET=${DATASET:-Jiayi-Pan/Countdown-Tasks-3to4}  # a hub name, a file, or `pool` for our own hash splits
SPLIT_SEED=${SPLIT_SEED:-42}                        # apart from SEED, so that every seed meets the same test

if [[ $DATASET == pool ]]; then
    use_pool plain
else
    use_dataset "$DATASET" plain "$SPLIT_SEED"
    FILES+=(data.val_max_samples=200)  # the full split would cost more than the training
fi
# A test with more numbers than any training puzzle: verl-puzzles eval RUN_DIR --data <this file>
build_once "$DATA_ROOT/countdown-five/test_5.parquet" \
    generate --out "$DATA_ROOT/countdown-five" --name test_5 --size 5 --count 500 --prompt-style plain

DATA=(
    template=raw  # a base model knows no chat markup, and would not stop at its end-of-turn token
    data.train_batch_size=2
    data.max_prompt_length=192
    data.max_response_length=256
)
ACTOR=(
    model=qwen3_5_0_8b_base
    actor_rollout_ref.actor.optim.lr="$LR"
    actor_rollout_ref.rollout.n=8
    actor_rollout_ref.rollout.dtype=bfloat16  # vLLM's linear attention takes nothing else on a CPU
)
if [[ ! $KL =~ ^0*\.?0*$ ]]; then
    ACTOR+=(actor_rollout_ref.actor.use_kl_loss=true actor_rollout_ref.actor.kl_loss_coef="$KL")
fi

launch_countdown qwen3_5_0_8b_base "${DATA[@]}" "${ACTOR[@]}" "$@"
