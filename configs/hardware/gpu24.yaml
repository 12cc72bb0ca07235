# @package _global_
# One 24 GB GPU and 32 GB of host RAM. Unmeasured: docs/recipes.md derives these limits.
puzzles:
  hardware: gpu24
  process_memory_gb: 8
  device_memory_gb: 22  # what a 24 GB GPU offers after the driver's reservation

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: 8192
  rollout:
    gpu_memory_utilization: 0.5  # the trainer's fp32 weights stay on the GPU beside vLLM
