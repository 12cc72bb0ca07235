# @package _global_
algorithm:
  adv_estimator: grpo  # verl's default, gae, builds a critic
