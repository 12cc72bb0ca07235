"""Choosing a hardware profile, estimating a run's memory, and checking a machine against both."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from data_builders.errors import UserError
from verl_puzzles.core.environment import has_cpu_vllm
from verl_puzzles.core.gpus import check_bf16_support, check_driver, list_gpus
from verl_puzzles.training.settings import RLSettings, RunSettings

GIB = 2**30
PROFILES = ("cpu", "gpu24", "gpu80")
GPU_OVERHEAD_GIB = 2.5  # CUDA contexts, vLLM's graphs and the weight bucket, which stay allocated in both phases


def list_gpu_memory_gib() -> list[float]:
    """Return the memory of each GPU that this installation can use."""
    if has_cpu_vllm():
        return []
    import torch

    check_driver()
    return [torch.cuda.get_device_properties(index).total_memory / GIB for index in range(torch.cuda.device_count())]


def get_profile_overrides(name: str | None) -> list[str]:
    """Return the overrides for the profile `name`, or for the one that fits. `gpu80` uses every visible GPU."""
    if name not in (None, *PROFILES):
        raise UserError(f"Unknown hardware profile '{name}'. Set HARDWARE to one of {', '.join(PROFILES)}.")
    sizes = list_gpu_memory_gib()
    smallest = min(sizes, default=0)
    name = name or ("cpu" if has_cpu_vllm() else "gpu80" if smallest >= 76 else "gpu24")
    overrides = [f"hardware={name}", f"trainer.n_gpus_per_node={len(sizes) if sizes and name == 'gpu80' else 1}"]
    if name == "gpu24" and smallest > 24:  # a 40 or 48 GB GPU holds models that the profile's own size would refuse
        overrides.append(f"puzzles.device_memory_gb={int(smallest) - 1}")
    return overrides


def check_devices(settings: RunSettings) -> None:
    """Raise UserError if this machine lacks the devices that `settings` needs."""
    profile, gpu_count = settings.puzzles.hardware, settings.trainer.n_gpus_per_node
    if settings.is_cpu:
        if not has_cpu_vllm():
            raise UserError(
                "The cpu profile needs vLLM's CPU build. Run `bash scripts/setup.sh cpu`, or choose a GPU profile."
            )
        return
    check_bf16_support(list_gpus())
    sizes = list_gpu_memory_gib()
    if len(sizes) < gpu_count:
        raise UserError(
            f"The {profile} profile needs {gpu_count} GPU(s), and this install can use {len(sizes)}. "
            "Lower NGPUS, check `nvidia-smi`, or run `bash scripts/setup.sh cuda` (`cpu` without a GPU)."
        )
    if min(sizes) < (settings.puzzles.device_memory_gb or 0):
        raise UserError(
            f"The {profile} profile needs GPUs of {settings.puzzles.device_memory_gb:g} GiB, not {min(sizes):.0f}. "
            "Choose another HARDWARE, or set puzzles.device_memory_gb to your GPU's size."
        )


def get_free_host_memory_gib() -> float:
    """Return the available RAM, or the container's limit when that is lower."""
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else "max"
    return min(psutil.virtual_memory().available, float("inf") if limit == "max" else int(limit)) / GIB


def check_host_memory(required_gib: float, free_gib: float) -> None:
    """Raise UserError if `free_gib` is less than `required_gib`."""
    if free_gib < required_gib:
        raise UserError(
            f"This run needs {required_gib:.0f} GiB of free RAM on each node, and {free_gib:.0f} are free. Stop other "
            "programs, lower NGPUS, or set puzzles.host_memory_gb if you know that it needs less."
        )


@dataclass(frozen=True)
class ModelShape:
    """The dimensions of a dense decoder."""

    layer_count: int
    hidden_size: int
    intermediate_size: int
    query_size: int
    key_size: int
    vocabulary_size: int
    has_tied_embeddings: bool

    @classmethod
    def from_config(cls, text_config: Any) -> "ModelShape":
        """Read a transformers text config."""
        hidden_size, head_count = text_config.hidden_size, text_config.num_attention_heads
        head_size = getattr(text_config, "head_dim", None) or hidden_size // head_count
        return cls(
            layer_count=text_config.num_hidden_layers,
            hidden_size=hidden_size,
            intermediate_size=getattr(text_config, "intermediate_size", 4 * hidden_size),
            query_size=head_count * head_size,
            key_size=(getattr(text_config, "num_key_value_heads", None) or head_count) * head_size,
            vocabulary_size=text_config.vocab_size,
            has_tied_embeddings=getattr(text_config, "tie_word_embeddings", False),
        )

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary_size * self.hidden_size * (1 if self.has_tied_embeddings else 2)

    @property
    def projection_width(self) -> int:
        return 2 * self.query_size + 2 * self.key_size + 3 * self.intermediate_size

    @property
    def parameters(self) -> int:
        return self.embedding_parameters + self.layer_count * self.hidden_size * self.projection_width


def estimate_host_memory_gib(settings: RunSettings, shape: ModelShape) -> float:
    """Return the free RAM that one node needs: `puzzles.host_memory_gb` if it is set, else an estimate."""
    if settings.puzzles.host_memory_gb is not None:
        return settings.puzzles.host_memory_gb
    rank_count = settings.trainer.n_gpus_per_node
    copy_count = rank_count if shape.has_tied_embeddings else 1  # verl loads a tied model in full on every rank
    if settings.is_cpu:
        copy_count += rank_count  # vLLM's copy, or FSDP's gathered one
    weights_gib = shape.parameters * _get_parameter_bytes(settings) / GIB
    return (1 + rank_count) * settings.puzzles.process_memory_gb + copy_count * weights_gib


def _get_parameter_bytes(settings: RunSettings) -> int:
    return 4 if settings.get_fsdp().model_dtype in ("fp32", "float32") else 2


@dataclass(frozen=True)
class GpuMemoryEstimate:
    """Memory on one GPU. The trainer and vLLM alternate; the trainer's weights stay allocated throughout."""

    update_gib: float
    generation_gib: float
    kv_cache_tokens: int


def estimate_gpu_memory(settings: RLSettings, shape: ModelShape) -> GpuMemoryEstimate:
    """Return the calculation behind the GPU profiles' token limits."""
    from verl_puzzles.training.packing import LOGIT_CHUNK_TOKENS

    hidden, layers, rollout = shape.hidden_size, shape.layer_count, settings.rollout
    adapter_parameters = settings.get_model().lora_rank * layers * (7 * hidden + shape.projection_width)
    # Sharded. The fp32 adapter also has gradients and two moments.
    resident = (
        _get_parameter_bytes(settings) * shape.parameters + 16 * adapter_parameters
    ) / settings.trainer.rank_count
    # bf16: each layer's checkpointed input, and one layer's activations with their gradients and a group's keys.
    activations = 6 * hidden + 3 * shape.query_size + 2 * rollout.n * shape.key_size + 4 * shape.intermediate_size
    token_bytes = 2 * layers * hidden + 4 * activations
    logits = 4 * 4 * LOGIT_CHUNK_TOKENS * shape.vocabulary_size  # four fp32 copies of one chunk
    update = resident + 2 * shape.embedding_parameters + logits + token_bytes * settings.actor.ppo_max_token_len_per_gpu
    vllm = rollout.gpu_memory_utilization * (settings.puzzles.device_memory_gb or 0) * GIB
    return GpuMemoryEstimate(
        update_gib=update / GIB + GPU_OVERHEAD_GIB,
        generation_gib=(resident + vllm) / GIB + GPU_OVERHEAD_GIB,
        kv_cache_tokens=int((vllm - 2 * shape.parameters - GIB) / (4 * layers * shape.key_size)),  # 1 GiB: activations
    )
