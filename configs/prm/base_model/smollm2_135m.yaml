# @package _global_
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 16
