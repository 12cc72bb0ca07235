# @package _global_
# The GPU path on a CPU: the same Ray, FSDP and vLLM, with vLLM's CPU build.
puzzles:
  hardware: cpu
  process_memory_gb: 5.5

actor_rollout_ref:
  model:
    use_fused_kernels: false
    enable_gradient_checkpointing: false  # cores are scarcer than RAM
  actor:
    ppo_max_token_len_per_gpu: ${max:1536,${actor_rollout_ref.rollout.max_model_len}}
    use_torch_compile: false
    fsdp_config:
      use_torch_compile: false
      reshard_after_forward: false  # or the weights are copied again for the backward pass
      mixed_precision: {param_dtype: fp32, reduce_dtype: fp32, buffer_dtype: fp32}  # bf16 is 30x slower on AVX2
  rollout:
    dtype: float32
    enforce_eager: true
    free_cache_engine: false  # the CPU build cannot sleep
    enable_sleep_mode: false
    max_num_batched_tokens: 2048
    engine_kwargs:
      vllm:
        block_size: 32  # only full blocks are cached; the default of 128 is longer than most prompts
        distributed_executor_backend: uni  # one process fewer

trainer:
  device: cpu
