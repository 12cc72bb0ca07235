"""Small files and a command runner for the tests of the task-independent data code."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders import rows
from data_builders.countdown import importer as countdown
from data_builders.knights_knaves import importer as knights_knaves
from verl_puzzles.cli import main

# Dataset directories as version 0.1.0 wrote them, and the source of the imported one.
VERSION_0_1 = Path(__file__).with_name("version_0_1")

# The first person says "we both lie", and the second "he lies": only the second tells the truth.
TWO_PEOPLE = [["and", ["lying", 0], ["lying", 1]], ["lying", 0]]
TWO_PEOPLE_SWAPPED = [["lying", 1], ["and", ["lying", 0], ["lying", 1]]]
# The same words equally often, in another shape.
TWO_PEOPLE_LOOKALIKE = [["and", ["lying", 0], ["lying", 0]], ["lying", 0]]
THREE_PEOPLE = [["lying", 1], ["and", ["lying", 1], ["lying", 2]], ["lying", 1]]


def write_countdown_file(path: Path, puzzles, prompt_style="chat") -> Path:
    read = [countdown.read_puzzle({"nums": numbers, "target": target}) for numbers, target in puzzles]
    rows.write_table(path, countdown.create_table(read, split=path.stem, prompt_style=prompt_style))
    return path


def write_knights_file(path: Path, puzzles) -> Path:
    read = [knights_knaves.read_puzzle({"statements": statements}) for statements in puzzles]
    rows.write_table(path, knights_knaves.create_table(read, split=path.stem))
    return path


def write_external_file(path: Path, data_source, ground_truths, **columns) -> Path:
    """A verl parquet as another project writes it: inferred types and no format version."""
    prompt = [{"role": "user", "content": "Solve it."}]
    records = [
        {"data_source": data_source, "prompt": prompt, "reward_model": {"ground_truth": truth}, **columns}
        for truth in ground_truths
    ]
    pq.write_table(pa.Table.from_pylist(records), path)
    return path


def write_json_lines(path: Path, records) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_files(directory: Path) -> dict[str, bytes]:
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_data(capsys, *arguments) -> tuple[int, str, str]:
    """The exit status, standard output and standard error of `verl-puzzles data ...`."""
    argv = ["verl-puzzles", "data", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ), pytest.raises(SystemExit) as exit:
        main()
    return exit.value.code, *capsys.readouterr()


def save_word_tokenizer(directory: Path, chat_template: str | None) -> Path:
    """A model directory without weights, whose tokenizer makes one token of each run of non-blank characters."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, Qwen3Config

    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=chat_template).save_pretrained(directory)
    Qwen3Config().save_pretrained(directory)
    return directory
