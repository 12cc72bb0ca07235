# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen3.5-0.8B-Base
    lora_rank: 16
    exclude_modules: .*visual.*  # all-linear would also adapt the vision tower, which sees no input
    use_remove_padding: false  # packed samples leak state through the linear-attention layers
  rollout:
    enable_prefix_caching: false  # experimental in vLLM for recurrent state
    engine_kwargs:
      vllm:
        language_model_only: true  # no memory or profiling for images
