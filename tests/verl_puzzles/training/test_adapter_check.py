"""The check that the adapter reaches vLLM, inside a real vLLM worker with verl's weight loading."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.launch

PROGRAM = """
import json, sys, torch
from vllm import LLM

llm = LLM(sys.argv[1], dtype="float32", enforce_eager=True, enable_lora=True, max_model_len=64,
          worker_extension_cls="verl_puzzles.training.verl_ext.weight_transfer.CheckedWorkerExtension")

def try_all(worker):
    from verl_puzzles.training.verl_ext.weight_transfer import check_adapter_in_use, compute_expected_norm
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj"]}

    def adapter(prefix):
        name = f"base_model.model.{prefix}.layers.0.self_attn.q_proj"
        return [(f"{name}.lora_A.weight", torch.randn(8, 64)), (f"{name}.lora_B.weight", torch.randn(128, 8))]

    def send(weights):
        worker.remove_lora(123)
        worker._update_weights(weights, config, True)

    def outcome(action, *arguments):
        try:
            action(*arguments)
        except RuntimeError as error:
            return str(error)

    manager, good = worker.model_runner.lora_manager._adapter_manager, adapter("model")
    newer = [(name, tensor * 1.1) for name, tensor in good]
    return {"good": outcome(send, good),
            "stale": outcome(check_adapter_in_use, manager, compute_expected_norm(newer, config)),
            "misnamed": outcome(send, adapter("decoder")), "socket": worker._get_zmq_handle()}

print("RESULT", json.dumps(llm.collective_rpc(try_all)[0]))
"""


def test_stale_and_misnamed_adapters_are_caught(tiny_qwen3):
    from verl_puzzles.core.environment import get_model_environment
    from verl_puzzles.training.verl_ext import CPU_PLATFORM

    environment = os.environ | get_model_environment() | CPU_PLATFORM | {"VERL_PUZZLES_LAUNCH_ID": "this-launch"}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, tiny_qwen3], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    outcomes = json.loads(result.stdout.partition("RESULT")[2].splitlines()[0])
    assert outcomes["good"] is None
    assert "B matrices have norm" in outcomes["stale"]
    assert "no LoRA layer for 1 modules" in outcomes["misnamed"]
    assert outcomes["socket"].endswith("this-launch")
