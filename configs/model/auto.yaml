# @package _global_
# Any model. The launcher reads what its architecture needs from the model's own config.
actor_rollout_ref:
  model:
    path: ???
