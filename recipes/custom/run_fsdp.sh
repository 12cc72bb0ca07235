#!/usr/bin/env bash
# Any verl parquet files, reward and model | GRPO with LoRA | FSDP and vLLM
#   TRAIN_FILE=train.parquet VAL_FILE=eval.parquet MODEL_PATH=... [REWARD_FILE=reward.py] bash recipes/custom/run_fsdp.sh
set -euo pipefail
# shellcheck source=recipes/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"

STEPS=${STEPS:-200}
LR=${LR:-5e-5}
BATCH_SIZE=${BATCH_SIZE:-32}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-1024}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-1024}

for name in TRAIN_FILE VAL_FILE MODEL_PATH; do
    [[ -n ${!name:-} ]] || fail "$name is not set. This recipe needs TRAIN_FILE, VAL_FILE and MODEL_PATH."
done
if enabled THINKING; then thinking=true; else thinking=false; fi  # a thinking block alone can exceed the response limit

OVERRIDES=(
    model=auto
    data.train_files="$(quoted "$TRAIN_FILE")"
    data.val_files="$(quoted "$VAL_FILE")"
    data.train_batch_size="$BATCH_SIZE"
    data.max_prompt_length="$MAX_PROMPT_LENGTH"
    data.max_response_length="$MAX_RESPONSE_LENGTH"
    ++data.apply_chat_template_kwargs.enable_thinking="$thinking"
    actor_rollout_ref.actor.optim.lr="$LR"
    trainer.total_training_steps="$STEPS"
)
[[ ${CURRICULUM:-0} != 1 ]] || fail "this recipe has no default curriculum. Give the stages, such as 'easy@100 hard'."
OVERRIDES+=("$(curriculum '')")

launch custom "${OVERRIDES[@]}" "$@"
