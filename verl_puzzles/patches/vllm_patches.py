"""Patches of vLLM's CPU build.

Suffixes of tensor names give their dimensions: t tokens, r adapter rank, i and o a layer's input and output width,
v vocabulary.
"""

from typing import Any, override

import torch
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.platforms.cpu import CpuPlatform

from verl_puzzles.patches import check_overrides, replace_attribute


@check_overrides
class SingleLoraWrapper(PunicaWrapperCPU):
    """One matrix product per operation. vLLM's versions copy the adapter's matrices once for every token."""

    @override
    def _apply_shrink(self, y_tr: torch.Tensor, x_ti: torch.Tensor, a_11ri: torch.Tensor, scale: float) -> None:
        if not self.no_lora:
            y_tr.copy_(x_ti @ a_11ri[0, 0].T).mul_(scale)
            if self.batch_size > 1:  # the number of runs of tokens that use the same adapter
                y_tr[self.token_lora_indices < 0] = 0

    @override
    def _apply_expand(
        self, y_to: torch.Tensor, x_tr: torch.Tensor, b_11or: torch.Tensor, start: int, width: int, add_inputs: bool
    ) -> None:
        if not self.no_lora:
            y_to[:, start : start + width].addmm_(x_tr.to(y_to.dtype), b_11or[0, 0].T, beta=int(add_inputs))

    @override
    def add_lora_logits(
        self, y_tv: torch.Tensor, x_ti: torch.Tensor, a_11ri: torch.Tensor, b_11vr: torch.Tensor, scale: float
    ) -> None:
        if a_11ri.any():  # the output layer is rarely adapted
            shrunk_tr = (x_ti @ a_11ri[0, 0].T) * (self.sampler_indices >= 0)[:, None]
            y_tv.addmm_(shrunk_tr.to(y_tv.dtype), b_11vr[0, 0, : y_tv.shape[1]].T.to(y_tv.dtype), alpha=scale)


def create_punica_wrapper(*args: Any, lora_config: Any, **kwargs: Any) -> Any:
    wrapper_class = SingleLoraWrapper if lora_config.max_loras == 1 else PunicaWrapperCPU
    return wrapper_class(*args, lora_config=lora_config, **kwargs)


def use_single_lora_kernels() -> None:
    """Make the CPU platform build its LoRA operations with `create_punica_wrapper`."""
    factory_name = f"{__name__}.{create_punica_wrapper.__name__}"
    replace_attribute(CpuPlatform, "get_punica_wrapper", staticmethod(lambda: factory_name))
