import json
import random
import sys
from dataclasses import asdict

import pytest

from data_builders.countdown import hash_splits
from data_builders.countdown.prompts import PromptStyle
from data_builders.countdown.puzzle import Puzzle
from data_builders.countdown.table import create_table
from data_builders.files import hash_file
from data_builders.rows import read_rows, write_table
from tests.verl_puzzles.evaluation.runs import export_adapter, store_evaluation
from verl_puzzles.cli import main
from verl_puzzles.core.generation_config import GenerationConfig
from verl_puzzles.core.run_directory import RunDirectory


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process. Returns what it printed: stdout on success, stderr otherwise."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["verl-puzzles", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        printed = capsys.readouterr()
        assert exit_info.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def make_data(tmp_path):
    """A Countdown file in which a + b + c solves the first `sums` problems and c * b - a all the others.

    With `random_signs`, the target is c plus or minus each other number, which surface features cannot predict.
    """

    def make(name="test", count=40, sums=10, start=11, prompt_style="chat", random_signs=False):
        multisets = [(3, start + index, 2 * (start + index) + 50) for index in range(count)]
        targets = [a + b + c if index < sums else c * b - a for index, (a, b, c) in enumerate(multisets)]
        if random_signs:
            rng = random.Random(0)
            targets = [c + rng.choice((b, -b)) + rng.choice((a, -a)) for a, b, c in multisets]
        path = tmp_path / f"{name}.parquet"
        write_table(path, create_table(list(map(Puzzle, multisets, targets)), split="test", prompt_style=prompt_style))
        return path

    return make


@pytest.fixture
def make_answers():
    """Completions for a `make_data` file. `style(index)` lists one of these words for each sample."""

    def make(data, style):
        lines = []
        for index, row in enumerate(read_rows(data)):
            a, b, c = sorted(row.truth["numbers"])
            texts = {
                "sum": f"<answer>{b} + {a} + {c}</answer>",
                "right": f"<answer>{row.extra_info['reference_expression']}</answer>",
                "wrong": f"<answer>{a} - {b} - {c}</answer>",
            }
            lines += [{"id": row.id, "completion": texts.get(word, word)} for word in style(index)]
        return lines

    return make


@pytest.fixture
def score_lines(tmp_path, cli):
    """Score these lines into a directory, and return the directory."""

    def score(name, data, lines, *options):
        completions = tmp_path / f"{name.replace('/', '-')}.jsonl"
        completions.write_text("".join(json.dumps(line) + "\n" for line in lines))
        cli("score", "--data", data, "--completions", completions, "--out", tmp_path / name, *options)
        return tmp_path / name

    return score


@pytest.fixture
def make_run(tmp_path):
    """A run directory with only its record."""

    def make(train, validation, policy=None, name="run"):
        run = RunDirectory(tmp_path / name)
        run.root.mkdir()
        data = {
            role: [{"path": str(path), "sha256": hash_file(path), "rows": len(read_rows(path))}]
            for role, path in (("train", train), ("validation", validation))
        }
        record = {"format_version": 2, "recipe": "countdown/tiny", "hardware": "cpu", "steps": 50, "seed": 0}
        record |= {"policy": asdict(policy or GenerationConfig("some/model", 16)), "data": data, "versions": {}}
        run.record_file.write_text(json.dumps(record))
        return run

    return make


@pytest.fixture
def run(make_data, make_run):
    run = make_run(make_data("train", start=100), make_data("dev", start=200))
    export_adapter(run, step=10)
    return run


@pytest.fixture
def store_answers(make_answers):
    """Store `make_answers` styles where `eval RUN_DIR` stores a model's answers."""

    def store(run, data, before, after, **options):
        sides = [make_answers(data, lambda _, style=style: style) for style in (before, after)]
        store_evaluation(run, data, *sides, **options)

    return store


@pytest.fixture(scope="session")
def countdown_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("countdown")
    hash_splits.build(directory, PromptStyle.CHAT)
    return directory


@pytest.fixture
def hub_snapshot(tmp_path, monkeypatch):
    """The directory of the hub model some/model at commit bbb..., in an offline cache."""
    constants = pytest.importorskip("huggingface_hub.constants")
    repository = tmp_path / "hub" / "models--some--model"
    snapshot = repository / "snapshots" / ("b" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    return snapshot
