"""Environment variables for every process that runs a model. Set them before torch, Ray or vLLM is imported."""

import os
import sysconfig
from importlib.metadata import version

NO_USAGE_STATISTICS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # datasets reports even a local parquet load
}

LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes the node's address 127.0.0.1
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VERL_PUZZLES_LOOPBACK": "1",  # see patches/
}

# Each of these kernels is compiled with nvcc at its first use, and a rented host often has only a driver.
NO_NVCC = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0", "VLLM_USE_DEEP_GEMM": "0"}

CPU_DEFAULTS = {
    "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),  # Ray would give each actor one thread
    # An idle OpenMP thread spins for milliseconds by default. On a busy machine it then takes the core from the thread
    # that it waits for. This count still spans the gap between two operations.
    "GOMP_SPINCOUNT": "3000",
    "KMP_BLOCKTIME": "0",  # the same for Intel's runtime, where a user preloads it
    "VLLM_CPU_KVCACHE_SPACE": "2",  # GiB; the default is a fraction of all RAM
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the trainer and vLLM alternate on the same cores
    "TORCHDYNAMO_DISABLE": "1",  # compiling costs more than a CPU run gains
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages: every large tensor is otherwise faulted in 4 kB at a time
    "VERL_PUZZLES_CPU_KERNELS": "1",  # see patches/
}


def has_cpu_vllm() -> bool:
    """Return whether the installed vLLM is a CPU build."""
    return version("vllm").endswith("cpu")


def get_model_environment(*, single_machine: bool = True) -> dict[str, str]:
    """Return the variables to set. A user's own value takes precedence, except where it would open a port."""
    defaults = NO_USAGE_STATISTICS | (CPU_DEFAULTS if has_cpu_vllm() else NO_NVCC)
    environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
    if not single_machine:
        return environment
    # Libraries run this environment's programs, such as ninja, by name, and it need not be activated.
    search_path = dict.fromkeys([*os.get_exec_path(), sysconfig.get_path("scripts")])
    return environment | LOOPBACK_ONLY | {"PATH": os.pathsep.join(search_path)}
