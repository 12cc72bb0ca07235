# @package _global_
puzzles:
  vllm:
    language_model_only: true  # no memory or profiling for images

model:
  path: Qwen/Qwen3.5-4B
  exclude_modules: .*visual.*  # all-linear would also adapt the vision tower, which sees no input
