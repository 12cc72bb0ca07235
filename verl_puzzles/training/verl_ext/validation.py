"""verl finds a bad config key or vLLM argument minutes into a launch. This runs the same code without Ray."""

import asyncio
import copy
import io
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from typing import Any, override

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from verl import DataProto
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer
from vllm.platforms import current_platform

from data_builders.errors import UserError
from verl_puzzles.patches import check_overrides, replace_attribute
from verl_puzzles.training.verl_ext.plugin import compute_advantage


@check_overrides
class ArgumentsOnlyServer(vLLMHttpServer):
    """verl's server up to the point where it has built and parsed vLLM's command line."""

    def __init__(self, config: DictConfig) -> None:
        model = config.actor_rollout_ref.model
        self.config = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
        self.model_config = SimpleNamespace(**model, local_path=model.path, hf_config=SimpleNamespace())
        self.replica_rank = self.node_rank = 0
        self.nnodes, self.gpus_per_node = 1, config.trainer.n_gpus_per_node
        self._disaggregation_role = "null"

    @override
    def _should_profile(self) -> bool:
        return False

    @override
    async def run_server(self, args: Any) -> None:
        self.arguments = args


def validate_with_verl_and_vllm(config: DictConfig, engine_options: dict[str, Any]) -> Any:
    """Return vLLM's parsed arguments for `config` plus `engine_options`. Raises UserError if a library refuses them."""
    config = copy.deepcopy(config)
    OmegaConf.update(config, "actor_rollout_ref.rollout.engine_kwargs.vllm", engine_options, force_add=True)
    _check_advantage_estimator(config.algorithm)
    if not current_platform.device_type:  # a dry run with the CUDA build and no GPU; the parser needs a device type
        replace_attribute(type(current_platform), "device_type", "cuda")
    error_output = io.StringIO()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(error_output):
            validate_config(config, need_reference_policy(config), need_critic(config))
            server = ArgumentsOnlyServer(config)
            asyncio.run(server.launch_server())
    except SystemExit as error:
        cause = error_output.getvalue().strip().rpartition("error: ")[2]
        raise UserError(f"vLLM refuses its arguments: {cause}. Check rollout.engine_kwargs.vllm.") from error
    except Exception as error:  # verl validates with assertions and many exception types
        raise UserError(f"verl refuses the config: {error}") from error
    return server.arguments


def _check_advantage_estimator(algorithm: DictConfig) -> None:
    """Some registered estimators need fields that verl's V1 trainer does not supply, and fail at the first step."""
    tensors = {"token_level_rewards": torch.eye(2), "response_mask": torch.ones(2, 2, dtype=torch.int64)}
    data = DataProto.from_dict(tensors, non_tensors={"uid": np.array(["group"] * 2, dtype=object)})
    try:
        compute_advantage(data, adv_estimator=algorithm.adv_estimator, config=algorithm)
    except Exception as error:
        raise UserError(
            f"verl's trainer cannot run algorithm.adv_estimator={algorithm.adv_estimator}: {error}. Use ALGORITHM=grpo."
        ) from error
