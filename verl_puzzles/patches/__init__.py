"""Every patch of torch and vLLM, and the two guards that make an extension fail when its upstream target is gone.

A patch is applied only when a launch or an evaluation sets its environment variable, so installing this package
does not change other programs. docs/architecture.md lists each patch with its upstream reason.
"""

import os
from typing import Any


class PatchTargetError(ImportError):
    """The attribute that a patch replaces, or the method that a subclass overrides, no longer exists upstream."""


def replace_attribute(owner: Any, name: str, value: Any) -> None:
    """Set the existing attribute `name` of the module or class `owner` to `value`. `setattr` would create it."""
    if not hasattr(owner, name):
        raise PatchTargetError(f"verl-puzzles patches {owner.__name__}.{name}, which this version does not have.")
    setattr(owner, name, value)


def check_overrides[T: type](cls: T) -> T:
    """Class decorator: require a base method for each `@override`. mypy cannot, as it does not read verl or vLLM."""
    for name in vars(cls):
        if hasattr(getattr(cls, name), "__override__") and not any(hasattr(base, name) for base in cls.__bases__):
            raise PatchTargetError(f"{cls.__name__}.{name} overrides a method that {cls.__bases__[0]} does not have.")
    return cls


def apply_trainer_patches() -> None:
    """Patch this verl process."""
    from verl_puzzles.patches import torch_patches

    if os.environ.get("VERL_PUZZLES_LOOPBACK") == "1":
        torch_patches.bind_stores_to_loopback()
    if os.environ.get("VERL_PUZZLES_CPU_KERNELS") == "1":
        torch_patches.use_onednn_for_frozen_layers()


def apply_vllm_patches() -> None:
    """Patch this vLLM process, which calls this as a plugin. vLLM swallows a plugin's import errors, but not these."""
    if os.environ.get("VERL_PUZZLES_LOOPBACK") == "1":
        from verl_puzzles.patches.torch_patches import bind_stores_to_loopback

        bind_stores_to_loopback()
    if os.environ.get("VERL_PUZZLES_CPU_KERNELS") == "1":
        from verl_puzzles.patches.vllm_patches import use_single_lora_kernels

        use_single_lora_kernels()
