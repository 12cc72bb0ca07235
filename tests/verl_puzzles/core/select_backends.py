"""Print the backends that vLLM's CUDA platform selects for each case of test_gpus.py, with and without our options.

The selection code is vLLM's own. Only what needs a GPU is replaced: the device query and the compiled kernels, which
the CPU build lacks and selection never calls.
"""

import importlib
import json
import sys
from types import ModuleType, SimpleNamespace

import torch
import vllm.platforms
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.v1.attention.backends import fa_utils

for extension in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
    sys.modules[f"vllm.{extension}"] = ModuleType(extension)

from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402
from vllm.v1.attention.backends.registry import AttentionBackendEnum  # noqa: E402
from vllm.v1.attention.selector import AttentionSelectorConfig  # noqa: E402


def select_backends(dtype, options):
    name = options.get("attention_backend")
    selector = AttentionSelectorConfig(head_size=128, dtype=torch.bfloat16, kv_cache_dtype=dtype, block_size=None)
    model = SimpleNamespace(hf_text_config=SimpleNamespace(linear_key_head_dim=128))
    config = SimpleNamespace(additional_config=options, model_config=model)
    return {
        "attention": platform.get_attn_backend_cls(name and AttentionBackendEnum[name], selector),
        "linear_attention": qwen_gdn_linear_attn._resolve_gdn_prefill_backend(config)[1],
    }


class Platform(NonNvmlCudaPlatform):
    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*case["capability"])


platform = vllm.platforms.current_platform
platform.__class__ = Platform
importlib.reload(fa_utils)  # its imports depend on the platform
selections = []
for case in json.loads(sys.argv[1]):
    selections.append(
        {"default": select_backends(case["dtype"], {}), "ours": select_backends(case["dtype"], case["options"])}
    )
print(json.dumps(selections))
