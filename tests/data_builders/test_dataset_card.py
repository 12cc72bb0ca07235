"""The card's instructions, followed with the real `datasets`, Hydra and verl."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from data_builders.dataset_directory import open_build, write_manifest
from data_builders.rows import read_rows
from data_builders.task import get_task
from tests.data_builders.tables import (
    THREE_PEOPLE,
    TWO_PEOPLE,
    save_word_tokenizer,
    write_countdown_file,
    write_knights_file,
)

SPECIAL_CHARACTER_NAME = "Ada's $et, v1.2"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("data") / "with space"
    with open_build(out) as staging:
        write_countdown_file(staging / f"{SPECIAL_CHARACTER_NAME}.parquet", [([3, 4, 8], 20), ([1, 2, 3], 6)], "plain")
        write_countdown_file(staging / "dev200.parquet", [([5, 6, 7], 18)], "plain")
        write_countdown_file(staging / "empty.parquet", [])
        write_knights_file(staging / "eval.parquet", [TWO_PEOPLE, THREE_PEOPLE])
        write_manifest(
            staging,
            title="Mixed: two tasks",
            description="For tests.",
            splits={name: f"{name}.parquet" for name in (SPECIAL_CHARACTER_NAME, "dev200", "empty", "eval")},
            options={},
            train_split=SPECIAL_CHARACTER_NAME,
            validation_split=["dev200", "eval"],
            raw_text=True,
        )
    return out


def read_code_block(directory, language):
    return re.search(f"```{language}\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)[1]


@pytest.fixture(scope="module")
def config(directory):
    pytest.importorskip("verl")
    from hydra import compose, initialize_config_module

    script = "printf '%s\\0' " + read_code_block(directory, "bash")
    words = subprocess.check_output(["bash", "-uc", script], env=os.environ | {"DATA": str(directory)}, text=True)
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", words.split("\0")[:-1])


@pytest.fixture(scope="module")
def tokenizer(config, tmp_path_factory):
    from verl.utils import hf_tokenizer

    template = config.actor_rollout_ref.model.custom_chat_template
    return hf_tokenizer(str(save_word_tokenizer(tmp_path_factory.mktemp("model"), template)))


def test_load_dataset_finds_each_split(directory):
    from datasets import load_dataset

    assert load_dataset(str(directory), split="dev200")[0]["extra_info"]["id"] == "cd3:5-6-7=18"
    assert load_dataset(str(directory)).num_rows == {"Ada_s__et__v1_2": 2, "dev200": 1}
    calls = read_code_block(directory, "python").splitlines()[2:]
    assert [len(eval(call, {"load_dataset": load_dataset, "DATA": str(directory)})) for call in calls] == [1, 2]


def test_verl_loads_both_tasks_together_and_scores_them(directory, config, tokenizer):
    from verl.trainer.ppo.reward import get_custom_reward_fn
    from verl.utils.dataset.rl_dataset import RLHFDataset

    dataset = RLHFDataset([*config.data.train_files, *config.data.val_files], tokenizer, config.data)
    written = [
        row for name in (SPECIAL_CHARACTER_NAME, "dev200", "eval") for row in read_rows(directory / f"{name}.parquet")
    ]
    assert len(dataset) == len(written) == 5
    reward = get_custom_reward_fn(config)
    for item, row in zip(map(dataset.__getitem__, range(5)), written, strict=True):
        assert item["raw_prompt"] == row.prompt
        assert row.extra_info.items() <= item["extra_info"].items()
        response = get_task(row.data_source).get_reference_completion(row.truth)
        truth = item["reward_model"]["ground_truth"]
        assert reward(data_source=item["data_source"], solution_str=response, ground_truth=truth)["acc"] == 1.0


def test_the_chat_template_adds_nothing_and_the_limit_fits_one_token_a_byte(config, tokenizer):
    for path in (*config.data.train_files, *config.data.val_files):
        for row in read_rows(Path(path)):
            text = tokenizer.apply_chat_template(row.prompt, tokenize=False, add_generation_prompt=True)
            assert text == row.prompt[0]["content"]
            assert len(text.encode()) < config.data.max_prompt_length
