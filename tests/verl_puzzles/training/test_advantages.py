import numpy as np
import pytest
import torch
from verl import DataProto
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories

from verl_puzzles.training.advantages import compute_maxrl_advantages
from verl_puzzles.training.verl_ext import plugin


def test_a_rare_success_weighs_most():
    advantages = compute_maxrl_advantages(torch.tensor([1.0, 1, 0, 1, 0, 1, 0, 0]), list("abababab"))
    torch.testing.assert_close(advantages, torch.tensor([3, 1 / 3, -1, 1 / 3, -1, 1 / 3, -1, -1]), atol=1e-4, rtol=0)


def test_equal_rewards_padding_and_single_samples_give_exactly_zero():
    assert not compute_maxrl_advantages(torch.tensor([0.85] * 7 + [0, 0, 1]), list("aaaaaaabbc")).any()


def test_negative_rewards_are_refused():
    with pytest.raises(ValueError, match="never negative"):
        compute_maxrl_advantages(torch.tensor([-1.0, 1]), "aa")


def estimate_advantages(estimator, rewards, groups):
    """The advantages that either trainer gets: both call this function of verl's."""
    mask = torch.ones(len(rewards), 3, dtype=torch.int64)
    data = DataProto.from_dict(
        {"token_level_rewards": torch.tensor(rewards)[:, None] * torch.tensor([0, 0, 1]), "response_mask": mask},
        non_tensors={"uid": np.array(groups, dtype=object)},
    )
    keys = [f"{group}_{index}_0" for index, group in enumerate(groups)]
    data = compute_advantage_for_multi_trajectories(data, keys, estimator, config=AlgoConfig())
    return data.batch["advantages"]


# The others need fields that the trainer does not supply, and the preflight refuses them.
REFUSED_ESTIMATORS = {"gae", "gdpo", "remax", "optimal_token_baseline", "tir_optimal_token_baseline"}


@pytest.mark.parametrize("estimator", sorted(ADV_ESTIMATOR_REGISTRY.keys() - REFUSED_ESTIMATORS))
@pytest.mark.parametrize("reward", [2.85, 0.85, 0.1])
def test_a_constant_group_has_an_advantage_of_exactly_zero(estimator, reward):
    assert not estimate_advantages(estimator, [reward] * 8, ["a"] * 8).any()
    advantages = estimate_advantages(estimator, [reward] * 8 + [0.0] * 7 + [3.0], ["a"] * 8 + ["b"] * 8)
    assert (advantages[-1] > 0).all()
    assert estimator in plugin.BATCH_BASELINE_ESTIMATORS or not advantages[:8].any()
