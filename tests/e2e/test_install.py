"""Installing from a wheel and from a git URL, away from the checkout."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.e2e.launching import ROOT, TINY_RUN, Launch, get_user_environment
from verl_puzzles.core.environment import get_model_environment
from verl_puzzles.training.verl_ext import CPU_PLATFORM

pytestmark = pytest.mark.full

UV = shutil.which("uv") or Path(sys.executable).with_name("uv")


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=get_user_environment(**variables), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run(UV, "build", "--wheel", "--out-dir", directory, cwd=ROOT)
    return next(directory.glob("*.whl"))


def test_recipes_and_configs_ship_inside_the_package(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    packages = {name.split("/")[0] for name in names if "dist-info" not in name}
    assert packages == {"data_builders", "reward_fns", "verl_puzzles"}
    assert {"verl_puzzles/recipes/common.sh", "verl_puzzles/configs/train.yaml"} <= set(names)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_light_install_builds_and_scores_without_torch(source, wheel, tmp_path):
    home = tmp_path / "my project"
    home.mkdir()
    run(UV, "venv", "--python", sys.executable, "env", cwd=home)
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(UV, "pip", "install", "--python", "env/bin/python", requirement, cwd=home, CC="false")
    assert not list(home.glob("env/lib/*/site-packages/torch"))
    command = home / "env/bin/verl-puzzles"
    run(command, "data", "generate", "--out", "my data", "--count", "1", cwd=home)
    truth = json.loads(pq.read_table(home / "my data/generated.parquet")["reward_model"][0]["ground_truth"].as_py())
    expression = run(command, "solve", *map(str, truth["numbers"]), "--target", str(truth["target"]), cwd=home)
    (home / "answers.jsonl").write_text(json.dumps({"id": truth["id"], "completion": f"<answer>{expression}</answer>"}))
    run(
        command,
        "score",
        "--data",
        "my data/generated.parquet",
        "--completions",
        "answers.jsonl",
        "--out",
        "out",
        cwd=home,
    )
    assert json.loads((home / "out/summary.json").read_text())["accuracy"] == 1
    refusal = subprocess.run([command, "train", "countdown/smollm2_135m"], cwd=home, capture_output=True, text=True)
    assert refusal.returncode == 2 and "`train` extra" in refusal.stderr


def test_the_wheel_trains_to_an_exported_adapter(wheel, tmp_path, tiny_qwen3):
    """The wheel's code and recipes, on this environment's libraries: a second copy of those would take 10 GB."""
    site = tmp_path / "site packages"
    run(UV, "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, wheel, cwd=tmp_path)
    where = "from verl_puzzles.core.resources import get_resource_directory; print(get_resource_directory('recipes'))"
    assert run(sys.executable, "-c", where, cwd=tmp_path, PYTHONPATH=site).startswith(str(site))
    variables = {"MODEL_PATH": tiny_qwen3, "PYTHONPATH": site, "STEPS": 2}
    with Launch.start("countdown/smollm2_135m", tmp_path / "my run", TINY_RUN, **variables) as launch:
        assert launch.finish() == 0, launch.output
    assert (launch.run.adapter / "adapter_model.safetensors").exists()


PLAIN_VERL = """
"$PYTHON" -m verl_puzzles verl {card} \\
    "actor_rollout_ref.model.path='$MODEL'" data.train_batch_size=4 data.max_response_length=8 data.val_max_samples=4 \\
    trainer.total_training_steps=1 trainer.logger=[console] trainer.n_gpus_per_node=1 trainer.device=cpu \\
    data.dataloader_num_workers=0 reward.num_workers=1 transfer_queue.backend.SimpleStorage.num_data_storage_units=1 \\
    ray_kwargs.ray_init.num_cpus=8 +ray_kwargs.ray_init.{{address=local,num_gpus=1,include_dashboard=false}} \\
    actor_rollout_ref.model.lora_rank=8 +actor_rollout_ref.model.override_config.attn_implementation=sdpa \\
    actor_rollout_ref.actor.strategy=fsdp2 actor_rollout_ref.actor.ppo_mini_batch_size=4 \\
    actor_rollout_ref.model.use_fused_kernels=false actor_rollout_ref.model.use_remove_padding=false \\
    actor_rollout_ref.rollout.{{name=vllm,tensor_model_parallel_size=1,load_format=safetensors,dtype=float32}} \\
    actor_rollout_ref.rollout.{{enforce_eager=true,free_cache_engine=false,agent.num_workers=1}} \\
    actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=16 \\
    +actor_rollout_ref.rollout.{{enable_sleep_mode=false,engine_kwargs.vllm.distributed_executor_backend=uni}}
"""


def test_a_plain_verl_script_trains_with_the_cards_overrides(tmp_path, tiny_qwen3):
    """All that it knows of the data and the reward comes from the card; the rest is any script's model and machine."""
    data = tmp_path / "my data"
    run(
        sys.executable,
        "-m",
        "verl_puzzles",
        "data",
        "countdown",
        "--out",
        data,
        "--prompt-style",
        "plain",
        cwd=tmp_path,
    )
    card = re.search(r"```bash\n(.*?)\n```", (data / "README.md").read_text(), re.DOTALL)[1]
    variables = get_model_environment() | CPU_PLATFORM | {"PYTHON": sys.executable, "DATA": data, "MODEL": tiny_qwen3}
    output = run("bash", "-c", PLAIN_VERL.format(card=card), cwd=tmp_path, **variables)
    assert "val-core/countdown_dev200/acc/mean@1" in output and "training/global_step:1" in output
