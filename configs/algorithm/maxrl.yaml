# @package _global_
# Advantages divided by the group's mean reward, so a rare success on a hard puzzle weighs most.
algorithm:
  adv_estimator: maxrl
