"""What is checked about a GPU before it costs anything, and that no default path selects a kernel that needs nvcc."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from data_builders.errors import UserError
from tests.e2e.launching import ROOT
from verl_puzzles.core import gpus
from verl_puzzles.core.environment import NO_NVCC

CAPABILITIES = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0)]
REFUSED = {((8, 0), "fp8"), ((8, 6), "fp8"), ((10, 0), "turboquant_4bit_nc")}


@pytest.fixture
def install_gpu(tmp_path, monkeypatch):
    """Puts an nvidia-smi on PATH that reports one GPU."""

    def install(name, driver_version, capability):
        script = tmp_path / "nvidia-smi"
        script.write_text(
            f'#!/bin/bash\ncase $1 in\n-L) echo "GPU 0: {name}";;\n'
            f"--query-gpu=driver_version) echo {driver_version};;\n"
            f'*) echo "{name}, {driver_version}, {capability}";;\nesac\n'
        )
        script.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


@pytest.mark.parametrize(
    ("gpu", "message"),
    [(("NVIDIA A10", "550.54.15", "8.6"), "needs 580 or later"), (("Tesla T4", "580.65.06", "7.5"), "capability 7.5")],
)
def test_setup_and_the_preflight_refuse_an_old_driver_or_gpu(install_gpu, tmp_path, gpu, message):
    install_gpu(*gpu)
    shutil.copytree(ROOT / "scripts", tmp_path / "clone/scripts")
    result = subprocess.run(["bash", tmp_path / "clone/scripts/setup.sh"], capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr
    assert [path.name for path in (tmp_path / "clone").iterdir()] == ["scripts"]
    with pytest.raises(UserError, match=message):
        gpus.check_driver()
        gpus.check_bf16_support(gpus.list_gpus())


def test_a_current_gpu_passes(install_gpu):
    install_gpu("NVIDIA B200", "590.44.01", "10.0")
    gpus.check_driver()
    gpus.check_bf16_support(gpus.list_gpus())
    assert gpus.list_gpus() == [gpus.Gpu("NVIDIA B200", "590.44.01", (10, 0))]


def test_the_cpu_build_needs_blocks_of_32():
    gpus.check_cpu_engine_options({"block_size": 64})
    with pytest.raises(UserError, match="multiple of 32"):
        gpus.check_cpu_engine_options({"block_size": 16})


def select_options(capability, dtype, **options):
    return gpus.select_gpu_engine_options({"kv_cache_dtype": dtype, **options}, [gpus.Gpu("GPU", "580", capability)])


@pytest.mark.parametrize(("capability", "dtype"), sorted(REFUSED))
def test_a_cache_that_only_flashinfer_has_is_refused_unless_the_user_names_a_backend(capability, dtype):
    with pytest.raises(UserError, match="nvcc"):
        select_options(capability, dtype)
    assert "attention_backend" not in select_options(capability, dtype, attention_backend="auto")


@pytest.mark.launch
def test_vllm_selects_flashinfer_by_default_and_never_with_our_options():
    cases = [
        {"capability": capability, "dtype": dtype, "options": select_options(capability, dtype)}
        for capability in CAPABILITIES
        for dtype in ("auto", "fp8", "turboquant_4bit_nc")
        if (capability, dtype) not in REFUSED
    ]
    command = [sys.executable, Path(__file__).with_name("select_backends.py"), json.dumps(cases)]
    result = subprocess.run(command, env=os.environ | NO_NVCC, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    selections = json.loads(result.stdout.splitlines()[-1])
    defaults = {
        (*case["capability"], case["dtype"]): each["default"] for case, each in zip(cases, selections, strict=True)
    }
    assert "flashinfer" in defaults[8, 9, "fp8"]["attention"] and "flashinfer" in defaults[10, 0, "auto"]["attention"]
    assert defaults[9, 0, "auto"]["linear_attention"] == "flashinfer"
    for case, selection in zip(cases, selections, strict=True):
        assert "flashinfer" not in json.dumps(selection["ours"]).lower(), case
