# @package _global_
# The tokenizer's own chat template.
actor_rollout_ref:
  model:
    custom_chat_template: null
