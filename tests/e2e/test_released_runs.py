"""Runs that release 0.1.0 wrote, on verl 0.9.1, still resume, export, evaluate and report."""

import json

import pytest
import torch

from tests.e2e.launching import Launch, run_cli
from tests.released import RL_OVERRIDES, VALUE_OVERRIDES, unpack_release

pytestmark = pytest.mark.launch


def read_optimizer_steps(path):
    return {int(state["step"]) for state in torch.load(path, weights_only=False)["state"].values()}


def test_an_rl_run(tmp_path):
    root = unpack_release(tmp_path)
    overrides = [*RL_OVERRIDES, f"reward.custom_reward_function.path={root / 'reward.py'}"]
    variables = {"MODEL_PATH": root / "model", "DATA_DIR": root / "data", "STEPS": 4}
    released_metrics = (root / "run/metrics.jsonl").read_text()
    with Launch.start("countdown/smollm2_135m", root / "run", overrides, **variables) as launch:
        assert launch.finish() == 0, launch.output
    run = launch.run
    assert "Resuming from step 2 " in launch.output and "Exported step 4" in launch.output
    assert json.loads(run.record_file.read_text())["format_version"] == 2
    assert list(run.read_metrics()) == [0, 1, 2, 3, 4]
    assert run.read_metrics()[1] == json.loads(released_metrics.splitlines()[1])["data"]
    assert read_optimizer_steps(run.checkpoints / "global_step_4/actor/optim_world_size_1_rank_0.pt") == {4}
    rollouts = [line for path in run.rollouts.glob("*.jsonl") for line in path.read_text().splitlines()]
    assert len({json.loads(line)["gts"] for line in rollouts}) == 4 * 4  # the data order continues

    for arguments in (["eval", run.root, "--greedy"], ["report", run.root]):
        result = run_cli(*arguments)
        assert result.returncode == 0, result.stderr
    assert {path.name for path in (run.evaluations / "dev200").iterdir()} >= {"base", "adapter", "adapter-step-2"}
    summary = json.loads((run.evaluations / "dev200/adapter/summary.json").read_text())
    assert summary["mean_score"] > summary["accuracy"] == 0  # scored by the run's own reward


@pytest.mark.full
def test_a_value_model_run(tmp_path):
    root = unpack_release(tmp_path)
    variables = {"MODEL_PATH": root / "model", "DATA_DIR": root / "value-data", "STEPS": 4}
    with Launch.start("prm/smollm2_135m", root / "value-run", VALUE_OVERRIDES, MAX_LENGTH=2048, **variables) as launch:
        assert launch.finish() == 0, launch.output
    assert "Resuming from step 2 " in launch.output and "Exported step 4" in launch.output
    assert "constant" in launch.output  # the recipe's evaluation
    assert read_optimizer_steps(launch.run.checkpoints / "global_step_4/optim_world_size_1_rank_0.pt") == {4}
