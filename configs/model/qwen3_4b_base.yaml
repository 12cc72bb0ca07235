# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B-Base
