# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-1.7B

data:
  apply_chat_template_kwargs:
    enable_thinking: false  # a thinking block alone would outrun the response limit
