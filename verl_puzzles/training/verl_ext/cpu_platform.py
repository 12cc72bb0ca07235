"""verl has no CPU platform. This one is imported through VERL_USE_EXTERNAL_MODULES."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

import psutil
import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

from verl_puzzles.patches import check_overrides
from verl_puzzles.patches.torch_patches import accept_duplicate_cpu_backend

accept_duplicate_cpu_backend()


def _do_nothing(*args: Any) -> None:
    pass


class CpuDevice:
    """`torch.cpu`, plus the parts of `torch.cuda` that verl calls on any device."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def empty_cache(self) -> None:
        pass

    def get_device_name(self, device: Any = None) -> str:
        return "CPU"

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def memory_allocated(self, device: Any = None) -> int:
        return 0

    memory_reserved = max_memory_allocated = max_memory_reserved = memory_allocated


@PlatformRegistry.register(platform="cpu")
@check_overrides
class CpuPlatform(PlatformCUDA):
    """Ray still schedules by its `GPU` resource, which a CPU node only declares."""

    device_name = vendor_name = "cpu"
    device_module = CpuDevice()

    @override
    def is_available(self) -> bool:
        return True

    @override
    def current_device(self) -> str:
        return "cpu"

    @override
    def device_count(self) -> int:
        return 1

    @override
    def communication_backend_name(self) -> str:
        return "gloo"

    @override
    def is_ipc_supported(self) -> bool:
        return False  # weights then reach vLLM through shared memory

    @override
    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    set_device = synchronize = set_allocator_settings = empty_cache = profiler_start = profiler_stop = override(
        _do_nothing
    )

    @contextmanager
    @override
    def nvtx_range(self, msg: str) -> Iterator[None]:
        yield
