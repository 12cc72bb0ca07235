"""What this machine's GPUs support, and the vLLM options that run on them without nvcc."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from data_builders.errors import UserError

type ComputeCapability = tuple[int, int]

MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # by the CUDA major version that torch was built for
BF16_CAPABILITY, FP8_CAPABILITY = (8, 0), (8, 9)
KV_CACHE_ALIASES = {"4bit": "turboquant_4bit_nc"}


@dataclass(frozen=True)
class Gpu:
    name: str
    driver_version: str
    compute_capability: ComputeCapability


def query_gpus(field: str) -> list[str]:
    """Return nvidia-smi's `field` for each visible GPU; empty without a driver. CUDA stays uninitialized."""
    if not shutil.which("nvidia-smi"):
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    selection = [f"--id={visible}"] if visible and "MIG" not in visible else []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *selection]
    result = subprocess.run(command, capture_output=True, text=True)
    return [] if result.returncode else result.stdout.splitlines()


def list_gpus() -> list[Gpu]:
    """Return the visible GPUs."""
    records = (line.rsplit(", ", 2) for line in query_gpus("name,driver_version,compute_cap"))
    return [Gpu(name, driver, divmod(round(10 * float(capability)), 10)) for name, driver, capability in records]


def check_driver() -> None:
    """Raise UserError if the NVIDIA driver is older than the installed torch requires."""
    import torch

    required = MIN_DRIVER_VERSIONS.get(int((torch.version.cuda or "0").partition(".")[0]), 0)
    for driver_version in query_gpus("driver_version")[:1]:
        if int(driver_version.partition(".")[0]) < required:
            try:
                torch.cuda.init()  # succeeds with NVIDIA's forward-compatibility package
            except RuntimeError as error:
                raise UserError(
                    f"The NVIDIA driver is version {driver_version}, and torch {torch.__version__} needs {required} "
                    f"or later. Upgrade the driver, or rent a host that lists CUDA {torch.version.cuda}."
                ) from error


def check_bf16_support(gpus: list[Gpu]) -> None:
    """Raise UserError if one of `gpus` cannot train in bf16."""
    for gpu in gpus:
        if gpu.compute_capability < BF16_CAPABILITY:
            raise UserError(
                f"{gpu.name} has compute capability {_format_capability(gpu.compute_capability)}, and training in "
                f"bf16 needs {_format_capability(BF16_CAPABILITY)} or higher. Use an Ampere or later GPU, such as an "
                "A10, L4, A100 or H100; CUDA_VISIBLE_DEVICES selects among several."
            )


def get_kv_cache_dtype(name: str) -> str:
    """Return vLLM's name for the KV-cache precision `name`."""
    return KV_CACHE_ALIASES.get(name, name)


def check_cpu_engine_options(engine_options: Mapping[str, Any]) -> None:
    """Raise UserError if vLLM's CPU build cannot run `engine_options`."""
    import torch

    dtype = engine_options.get("kv_cache_dtype", "auto")
    if dtype != "auto" and not (dtype.startswith("fp8") and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        raise UserError(f"This CPU has no {dtype} KV cache: vLLM has only fp8, on AVX-512. Use auto.")
    if engine_options.get("block_size", 32) % 32:
        raise UserError("vLLM's CPU attention needs a block_size that is a multiple of 32.")


def select_gpu_engine_options(engine_options: Mapping[str, Any], gpus: list[Gpu]) -> dict[str, Any]:
    """Return the options to add to `engine_options` so that vLLM never selects FlashInfer, which compiles with nvcc.

    Raises UserError when `gpus` have no other backend for the KV-cache dtype. An option that the user set is kept.
    """
    options: dict[str, Any] = {"gdn_prefill_backend": "triton", "enable_flashinfer_autotune": False}
    if gpus and not engine_options.keys() & {"attention_backend", "attention_config"}:
        dtype = engine_options.get("kv_cache_dtype", "auto")
        if any(_needs_triton_attention(dtype, gpu) for gpu in gpus):
            options["attention_backend"] = "TRITON_ATTN"
    return {name: value for name, value in options.items() if name not in engine_options}


def _needs_triton_attention(kv_cache_dtype: str, gpu: Gpu) -> bool:
    capability, is_fp8 = gpu.compute_capability, kv_cache_dtype.startswith("fp8")
    prefers_flashinfer = capability[0] == 10
    # TurboQuant leaves four layers unquantized, and one backend cannot be named for both kinds of layer.
    if (is_fp8 and capability < FP8_CAPABILITY) or (kv_cache_dtype.startswith("turboquant") and prefers_flashinfer):
        raise UserError(
            f"On {gpu.name} (compute capability {_format_capability(capability)}) vLLM runs a {kv_cache_dtype} KV "
            "cache only through FlashInfer, which compiles with nvcc. Use the KV-cache dtype auto, or install the "
            "CUDA toolkit and set the vLLM option attention_backend=auto."
        )
    has_flash_attention = not is_fp8 or (capability[0] == 9 and kv_cache_dtype != "fp8_e5m2")
    return prefers_flashinfer or not has_flash_attention


def _format_capability(capability: ComputeCapability) -> str:
    return f"{capability[0]}.{capability[1]}"
