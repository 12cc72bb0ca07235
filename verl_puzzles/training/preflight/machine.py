"""Checking library versions, and this machine or an existing Ray cluster."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.version import Version

from data_builders.errors import UserError
from verl_puzzles.core.environment import has_cpu_vllm
from verl_puzzles.core.gpus import Gpu, check_bf16_support, list_gpus
from verl_puzzles.core.models import BaseModel
from verl_puzzles.training import hardware
from verl_puzzles.training.preflight import print_status
from verl_puzzles.training.settings import RLSettings, RunSettings
from verl_puzzles.training.verl_ext import VERL_VERSION

TESTED_VERSIONS = {"verl": VERL_VERSION, "vllm": "0.32.0", "torch": "2.13.0", "transformers": "5.18.0"}
MIN_CUDA_VLLM_VERSION = "0.24.0"


def check_versions() -> str:
    """Raise UserError for a verl or vLLM that our extensions do not support. Return the versions as text."""
    installed = {name: Version(version(name)).public for name in TESTED_VERSIONS}
    installed_text, tested_text = (
        ", ".join(f"{name} {number}" for name, number in versions.items()) for versions in (installed, TESTED_VERSIONS)
    )
    if has_cpu_vllm():  # patches/ replaces private methods of the CPU build
        has_supported_vllm = installed["vllm"] == TESTED_VERSIONS["vllm"]
    else:
        has_supported_vllm = Version(installed["vllm"]) >= Version(MIN_CUDA_VLLM_VERSION)
    if installed["verl"] != VERL_VERSION or not has_supported_vllm:
        raise UserError(
            f"Training needs verl {VERL_VERSION}, with vLLM {MIN_CUDA_VLLM_VERSION} or later for CUDA or "
            f"{TESTED_VERSIONS['vllm']} for a CPU. This environment has {installed_text}. Run `bash scripts/setup.sh` "
            f"for the tested set: {tested_text}."
        )
    return installed_text if installed == TESTED_VERSIONS else f"{installed_text} (the tested set is {tested_text})"


def check_machine(settings: RunSettings, *, dry_run: bool) -> tuple[BaseModel | None, list[Gpu]]:
    """Check devices and RAM for `settings`, before any weights are downloaded.

    A `dry_run` reports a failed check as skipped, because the run may be meant for another machine or time.

    Returns:
        The base model, which is None only if such a dry run cannot fetch it, and the GPUs that the run would use.
    """

    def run_check(subject: str, check: Callable[[], None]) -> bool:
        try:
            check()
        except UserError as error:
            if not dry_run:
                raise
            print_status("skipped", f"{subject}: {error}")
            return False
        print_status("ok", subject)
        return True

    address = settings.cluster_address if isinstance(settings, RLSettings) else None
    is_this_machine = not address and run_check("devices", lambda: hardware.check_devices(settings))
    try:
        model = BaseModel.fetch(settings.get_model().path)
    except UserError as error:
        if is_this_machine or not dry_run:
            raise
        print_status("skipped", f"prompt lengths, the model's architecture and memory: {error}")
        return None, list_gpus()
    required_gib = hardware.estimate_host_memory_gib(settings, hardware.ModelShape.from_config(model.text_config))
    if not address:
        free_gib = hardware.get_free_host_memory_gib()
        run_check(f"RAM ({required_gib:.0f} GiB)", lambda: hardware.check_host_memory(required_gib, free_gib))
    elif dry_run:
        print_status("skipped", f"the Ray cluster at {address}")
    else:
        assert isinstance(settings, RLSettings)
        return model, _check_cluster(settings, address, required_gib)
    return model, list_gpus()


def _check_cluster(settings: RLSettings, address: str, required_gib: float) -> list[Gpu]:
    """verl would block indefinitely on a resource that the cluster lacks. Returns the nodes' GPUs."""
    import ray

    try:
        ray.init(address, logging_level="error", log_to_driver=False)
    except ConnectionError as error:
        raise UserError(f"No Ray cluster answers at '{address}'. Start one, and name it with RAY_ADDRESS.") from error
    try:
        gpu_count, cpu_count = settings.trainer.n_gpus_per_node, settings.required_ray_cpus
        node_ids = [
            node_id
            for node_id, resources in ray._private.state.available_resources_per_node().items()
            if resources.get("GPU", 0) >= gpu_count and resources.get("CPU", 0) >= cpu_count
        ]
        if len(node_ids) < settings.trainer.nnodes:
            raise UserError(
                f"This run needs {settings.trainer.nnodes} node(s) with {gpu_count} GPU(s) and {cpu_count} Ray CPUs "
                f"free, and the cluster has {len(node_ids)}. Change NNODES or NGPUS, or `ray start` with "
                f"--num-cpus={cpu_count}."
            )
        gpus = [gpu for node_id in node_ids for gpu in _check_node(node_id, settings, required_gib)]
    finally:
        ray.shutdown()
    print_status("ok", f"{len(node_ids)} node(s) of the Ray cluster at {address}")
    return gpus


def _check_node(node_id: str, settings: RLSettings, required_gib: float) -> list[Gpu]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    run_directory = Path(settings.puzzles.run_dir)

    def inspect_node() -> tuple[str, Any]:
        """Nested, so that Ray pickles it by value and it runs on a node that lacks this package."""
        host = ray.util.get_node_ip_address()
        try:
            from verl_puzzles.core.gpus import list_gpus
            from verl_puzzles.training.hardware import get_free_host_memory_gib
        except ImportError:
            return host, None
        return host, (get_free_host_memory_gib(), list_gpus()) if run_directory.is_dir() else None

    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    host, resources = ray.get(ray.remote(num_cpus=0, scheduling_strategy=strategy)(inspect_node).remote())
    if resources is None:
        raise UserError(
            f"Node {host} needs verl-puzzles installed, and {run_directory} on storage that all nodes share."
        )
    free_gib, gpus = resources
    hardware.check_host_memory(required_gib, free_gib)
    if not settings.is_cpu:
        check_bf16_support(gpus)
    return list(gpus)
