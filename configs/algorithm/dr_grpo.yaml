# @package _global_
# No division by the group's standard deviation, and a constant loss denominator instead of the batch's token count.
algorithm:
  adv_estimator: grpo
  norm_adv_by_std_in_grpo: false

actor_rollout_ref:
  actor:
    loss_agg_mode: seq-mean-token-sum-norm
    loss_scale_factor: ${data.max_response_length}  # unset, verl divides by each micro-batch's own width
