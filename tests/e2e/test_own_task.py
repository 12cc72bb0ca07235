"""A task that the package has never seen goes from parquet files to a report, with no edit to the package."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.e2e.launching import TINY_RUN, Launch, run_cli

PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "letters"
version = "1"
entry-points."verl_puzzles.tasks".letters = "letters:compute_score"
"""
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(any(letter in solution_str for letter in ground_truth))
"""
SIZES = [override for override in TINY_RUN if not override.startswith("reward.")]


def write_rows(path, indices, ground_truth):
    """Only what verl requires: no ids and no extra_info."""
    prompts = [[{"role": "user", "content": f"Write a letter, {index}."}] for index in indices]
    rows = [
        {"data_source": "letters", "prompt": each, "reward_model": {"ground_truth": ground_truth}} for each in prompts
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def train_and_report(tmp_path, model, ground_truth, **variables):
    files = {
        "TRAIN_FILE": write_rows(tmp_path / "train.parquet", range(32), ground_truth),
        "VAL_FILE": write_rows(tmp_path / "validation.parquet", range(32, 48), ground_truth),
    }
    with Launch.start("custom", tmp_path / "run", SIZES, MODEL_PATH=model, STEPS=3, **files, **variables) as launch:
        assert launch.finish() == 0, launch.output
    for command in ("eval", "report"):
        result = run_cli(command, launch.run.root, **variables)
        assert result.returncode == 0, result.stderr
    assert "most frequent answer" in result.stdout
    summary = json.loads((launch.run.evaluations / "validation/adapter/summary.json").read_text())
    records = map(json.loads, (launch.run.evaluations / "validation/adapter/records.jsonl").read_text().splitlines())
    assert (
        summary["accuracy"]
        == sum(any(letter in each["completion"] for letter in ground_truth) for each in records) / 16
    )
    prompts = [json.loads(line)["input"] for line in (launch.run.rollouts / "1.jsonl").read_text().splitlines()]
    return launch.run, prompts


@pytest.mark.launch
def test_a_separate_package_registers_a_task_with_only_a_scoring_function(tmp_path, tiny_qwen3):
    package = tmp_path / "package"
    package.mkdir()
    (package / "pyproject.toml").write_text(PYPROJECT)
    (package / "letters.py").write_text(REWARD)
    install = [Path(sys.executable).with_name("uv"), "pip", "install", "--python", sys.executable, "--target", "site"]
    subprocess.run([*install, package], cwd=tmp_path, check=True, capture_output=True)
    variables = {"PYTHONPATH": f"{tmp_path / 'site'}:{Path(__file__).parents[2]}", "SYSTEM_PROMPT": "It's {brief}, $1."}
    run, prompts = train_and_report(tmp_path, tiny_qwen3, "abcdefghijklm", **variables)
    assert all(0 < run.read_metrics()[step]["train/accuracy"] < 1 for step in (1, 2))
    assert all(prompt.count("It's {brief}, $1.") == 1 for prompt in prompts)


@pytest.mark.full
def test_a_reward_file_with_list_ground_truths_under_the_stock_trainer(tmp_path, tiny_qwen3):
    (tmp_path / "reward.py").write_text(REWARD)
    variables = {
        "REWARD_FILE": tmp_path / "reward.py",
        "TRAINER": "stock",
        "PROMPT_TEMPLATE": "{prompt}\nUse \\boxed{}.",
    }
    run, prompts = train_and_report(tmp_path, tiny_qwen3, list("abcdefghijklm"), **variables)
    assert run.read_generation_config().reward_sha256
    assert all(prompt.count(".\nUse \\boxed{}.") == 1 for prompt in prompts)
