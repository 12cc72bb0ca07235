# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-0.6B

data:
  apply_chat_template_kwargs:
    enable_thinking: false  # a thinking block alone would outrun the response limit
