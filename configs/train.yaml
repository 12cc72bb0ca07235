# verl's own config, then our overlays. Later entries win, and the command line wins over all.
defaults:
  - ppo_trainer
  - base
  - algorithm: grpo
  - hardware: cpu
  - model: smollm2_135m
  - template: chat
  - _self_
