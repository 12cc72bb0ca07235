"""Both ends of the adapter's transfer to vLLM.

verl names the socket by Ray's job id, which two runs on one machine share. vLLM skips adapter tensors whose names
match none of its layers, and verl then samples from the base model.
"""

import math
import os
from collections.abc import Iterable
from typing import Any, override

import torch
from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_INT_ID, vLLMColocateWorkerExtension
from verl.workers.rollout.vllm_rollout.vllm_rollout import ServerAdapter

from verl_puzzles.patches import check_overrides

type NamedTensors = list[tuple[str, torch.Tensor]]


def _add_launch_id(socket_address: str) -> str:
    return f"{socket_address}.{os.environ['VERL_PUZZLES_LAUNCH_ID']}"


class PrivateServerAdapter(ServerAdapter):
    """The sending end, in each trainer rank."""

    zmq_handle: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.zmq_handle = _add_launch_id(self.zmq_handle)


@check_overrides
class CheckedWorkerExtension(vLLMColocateWorkerExtension):
    """The receiving end, in each vLLM worker."""

    @override
    def _get_zmq_handle(self) -> str:
        return _add_launch_id(super()._get_zmq_handle())

    @override
    def _update_weights(self, weights: NamedTensors, peft_config: Any, base_sync_done: bool) -> None:
        is_adapter = peft_config and base_sync_done
        expected_norm = compute_expected_norm(weights, peft_config) if is_adapter else None  # vLLM scales B in place
        super()._update_weights(weights, peft_config, base_sync_done)
        if expected_norm is not None:
            check_adapter_in_use(self.model_runner.lora_manager._adapter_manager, expected_norm)


def compute_expected_norm(weights: NamedTensors, peft_config: dict[str, Any]) -> float:
    """Return the norm of the B matrices in `weights` after vLLM has multiplied them by the LoRA scaling."""
    rank = peft_config["r"]
    scaling = peft_config["lora_alpha"] / (math.sqrt(rank) if peft_config.get("use_rslora") else rank)
    return float(scaling * _compute_norm(tensor for name, tensor in weights if "lora_B" in name))


def check_adapter_in_use(manager: Any, expected_norm: float) -> None:
    """Raise RuntimeError unless the buffers that vLLM's layers multiply by have `expected_norm`."""
    if VLLM_LORA_INT_ID not in manager.lora_index_to_id:
        raise RuntimeError("The adapter is not reaching vLLM: it holds no active adapter after a weight update.")
    names = manager.get_adapter(VLLM_LORA_INT_ID).loras
    if unused := sorted(set(names) - set(manager.modules)):
        raise RuntimeError(
            f"The adapter is not reaching vLLM: it has no LoRA layer for {len(unused)} modules, such as {unused[0]}. "
            "Leave them out with actor_rollout_ref.model.exclude_modules."
        )
    layers = [manager.modules[name] for name in names]
    if any(getattr(layer, "tp_size", 1) > 1 for layer in layers):
        return  # each rank holds a slice, so only the names can be compared
    slot = manager.lora_index_to_id.index(VLLM_LORA_INT_ID)
    stacks = [layer.lora_b_stacked for layer in layers]  # a tuple of slices for linear layers, else one tensor
    norm = _compute_norm(part[slot] for stack in stacks for part in ([stack] if torch.is_tensor(stack) else stack))
    if not math.isclose(norm, expected_norm, rel_tol=0.01):
        raise RuntimeError(
            f"The adapter is not reaching vLLM: its B matrices have norm {norm:g}, not {expected_norm:g}."
        )


def _compute_norm(tensors: Iterable[torch.Tensor]) -> float:
    return float(torch.stack([tensor.float().norm() for tensor in tensors]).norm())
