import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reward_fns import make_trl_reward
from tests.data_builders.tables import run_data, write_json_lines

TRL = "trl==1.21.0"
COLUMNS = {"data_source": ["math"] * 2, "reward_model": [{"ground_truth": "4"}] * 2, "completion_ids": [[1], [2]]}
# The vocabulary is biased to the two answers, so that a random model gives both.
TRAINING_PROGRAM = """
import json, sys
from datasets import load_dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from reward_fns import make_trl_reward

model, data_file, output_directory = sys.argv[1:]
tokens = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(["4", "5"])
conversational = load_dataset("parquet", data_files=data_file, split="train", cache_dir=output_directory)
text = conversational.map(lambda row: {"prompt": row["prompt"][0]["content"]})
logs = []
for dataset in (conversational, text):
    config = GRPOConfig(
        output_directory, use_cpu=True, bf16=False, max_steps=1, num_generations=16, per_device_train_batch_size=16,
        max_completion_length=1, temperature=10.0, logging_steps=1, save_strategy="no", report_to="none",
        generation_kwargs={"sequence_bias": [[[token], 1000.0] for token in tokens]},
    )
    trainer = GRPOTrainer(model=model, reward_funcs=make_trl_reward(), train_dataset=dataset, args=config)
    trainer.train()
    logs.append(trainer.state.log_history[0])
print(json.dumps(logs))
"""


def test_text_completions():
    assert make_trl_reward()(prompts=["2 + 2", "2 + 2"], completions=["4", "5"], **COLUMNS) == [1, 0]
    assert make_trl_reward()(prompts=["<think>\n"] * 2, completions=["4", "</think>4"], **COLUMNS) == [0, 1]


def test_conversational_completions():
    prompts = [[{"role": "user", "content": "2 + 2"}]] * 2
    completions = [
        [{"role": "assistant", "reasoning_content": "5?", "content": "4"}],
        [{"role": "assistant", "content": "4"}],
    ]
    assert make_trl_reward()(prompts=prompts, completions=completions, **COLUMNS) == [1, 1]
    assert make_trl_reward(think_tag="prompt")(prompts=prompts, completions=completions, **COLUMNS) == [1, 0]


def test_invalid_options_and_missing_columns_raise():
    with pytest.raises(ValueError, match="profile 'shapd'"):
        make_trl_reward(profile="shapd")
    with pytest.raises(ValueError, match="no column reward_model"):
        make_trl_reward()(prompts=["a"], completions=["4"], data_source=["math"])


@pytest.mark.full
def test_one_grpo_trainer_step(tiny_qwen3, tmp_path, capsys):
    # In a directory of its own: verl fails to load a model when it can import this TRL.
    uv = shutil.which("uv") or Path(sys.executable).with_name("uv")
    install = [uv, "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", tmp_path / "trl"]
    subprocess.run([*install, TRL], check=True)
    source = write_json_lines(tmp_path / "train.jsonl", [{"prompt": "2 + 2", "answer": 4}])
    assert run_data(capsys, "import", source, "--task", "exact_match", "--out", tmp_path / "data")[0] == 0
    result = subprocess.run(
        [sys.executable, "-c", TRAINING_PROGRAM, tiny_qwen3, tmp_path / "data/train.parquet", tmp_path / "run"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path / 'trl'}:{Path(__file__).parents[2]}", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    conversational_log, text_log = json.loads(result.stdout.splitlines()[-1])
    for log in (conversational_log, text_log):
        assert 0 < log["rewards/verl_puzzles_reward/mean"] < 1
        assert log["grad_norm"] > 0
