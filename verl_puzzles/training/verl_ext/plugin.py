"""Imported by every verl process that builds a model config (`actor_rollout_ref.model.external_lib`)."""

from typing import Any

import torch
from verl.trainer.ppo import trainer_utils
from verl.trainer.ppo.core_algos import register_adv_est
from verl.trainer.ppo.v1 import utils as v1_utils
from verl.workers.rollout.base import _ROLLOUT_REGISTRY

from verl_puzzles.patches import PatchTargetError, apply_trainer_patches, replace_attribute
from verl_puzzles.training.advantages import compute_maxrl_advantages, find_constant_groups
from verl_puzzles.training.verl_ext import checkpoint_loading  # noqa: F401  (applies its patch)

BATCH_BASELINE_ESTIMATORS = ("reinforce_plus_plus",)  # every other estimator's baseline comes from the group


@register_adv_est("maxrl")
def estimate_maxrl_advantages(
    token_level_rewards: torch.Tensor, response_mask: torch.Tensor, index: Any, **unused: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    advantages = compute_maxrl_advantages(token_level_rewards.sum(-1), index).unsqueeze(-1) * response_mask
    return advantages, advantages


def compute_advantage(data: Any, adv_estimator: str, **options: Any) -> Any:
    """verl's function, with an advantage of exactly 0 wherever all rewards that form the baseline are equal.

    verl leaves the float32 rounding error of the mean there, and GRPO divides it by `std + 1e-6`.
    """
    data = trainer_utils.compute_advantage(data, adv_estimator=adv_estimator, **options)
    groups = [None] * len(data) if adv_estimator in BATCH_BASELINE_ESTIMATORS else data.non_tensor_batch["uid"]
    is_constant = find_constant_groups(data.batch["token_level_rewards"].sum(-1), groups)
    data.batch["advantages"] = data.batch["advantages"].masked_fill(is_constant[:, None], 0)
    return data


apply_trainer_patches()
replace_attribute(v1_utils, "compute_advantage", compute_advantage)
if ("vllm", "async") not in _ROLLOUT_REGISTRY:
    raise PatchTargetError("verl-puzzles replaces the rollout class ('vllm', 'async'), which verl does not register.")
_ROLLOUT_REGISTRY["vllm", "async"] = f"{__package__}.weight_transfer.PrivateServerAdapter"
