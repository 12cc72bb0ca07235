# @package _global_
# One to eight 80 GB GPUs a node. Unmeasured: docs/recipes.md derives these limits.
puzzles:
  hardware: gpu80
  process_memory_gb: 8
  device_memory_gb: 76

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: 32768
  rollout:
    gpu_memory_utilization: 0.65  # the trainer's fp32 weights stay on the GPU beside vLLM
    max_num_seqs: 512  # all rollouts of a step at once
    max_num_batched_tokens: 16384
