"""Every command that writes a dataset directory loses no file and adds no leak."""

import shutil
from functools import partial

import pyarrow.parquet as pq
import pytest

from data_builders.countdown import hash_splits
from data_builders.countdown.puzzle import Puzzle
from data_builders.files import hash_file
from data_builders.leaks import find_leaks_among
from data_builders.manifest import read_manifest
from data_builders.rows import read_rows
from tests.data_builders.tables import VERSION_0_1, read_files, run_data, write_countdown_file, write_json_lines

KNIGHTS = "knights-knaves --n-people 2 --train-per-n 60 --eval-per-n 6"
# A command, the split that it writes, and options that change that split.
COMMANDS = {
    "countdown": ("countdown", "pool", "--prompt-style plain"),
    "generate": ("generate --name train --count 9", "train", "--seed 1"),
    "knights-knaves": (KNIGHTS, "train", "--seed 1"),
    "import": ("import source.parquet --name train", "train", "--prompt-style plain"),
    "split": ("split source.parquet", "train", "--seed 1"),
    "dedupe": ("dedupe source.parquet --against first.parquet --name train", "train", "--against second.parquet"),
}
parametrize_commands = pytest.mark.parametrize(("command", "split", "other_options"), COMMANDS.values(), ids=COMMANDS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_command(tmp_path, out, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    puzzles = [([number, 2, 3], number + 5) for number in range(60)]
    for name, part in {"source": puzzles, "first": puzzles[:1], "second": puzzles[1:2]}.items():
        write_countdown_file(tmp_path / f"{name}.parquet", part)
    names = ("pool", "dev", "dev200", "test_id", "test_ood_target", "test_ood_4")
    small_splits = {name: [Puzzle((1, 2, index), 3 + index)] for index, name in enumerate(names)}
    monkeypatch.setattr(hash_splits, "create_splits", partial(dict, small_splits))
    return lambda arguments: run_data(capsys, *arguments.split(), "--out", out)


def assert_refused(run_command, arguments, out, message):
    before = read_files(out)
    status, _, error = run_command(arguments)
    assert (status, read_files(out)) == (2, before)
    assert message in error


@parametrize_commands
def test_only_an_identical_build_may_be_repeated_without_overwrite(run_command, out, command, split, other_options):
    assert run_command(command)[0] == 0
    first_build = read_files(out)
    assert (run_command(command)[0], read_files(out)) == (0, first_build)
    assert_refused(run_command, f"{command} {other_options}", out, f"{split}.parquet")
    assert run_command(f"{command} {other_options} --overwrite")[0] == 0
    assert read_files(out)[f"{split}.parquet"] != first_build[f"{split}.parquet"]


@parametrize_commands
def test_an_edited_split_is_not_replaced(run_command, out, command, split, other_options):
    run_command(command)
    (out / f"{split}.parquet").write_text("edited")
    assert_refused(run_command, command, out, "--overwrite")


@parametrize_commands
def test_an_edited_card_is_not_replaced(run_command, out, command, split, other_options):
    run_command("generate --name extra --size 4 --count 1")
    (out / "README.md").write_text("My licence")
    assert_refused(run_command, command, out, "README.md")
    assert run_command("generate --name extra --size 4 --count 1")[0] == 0
    assert (out / "README.md").read_text() == "My licence"
    assert run_command(f"{command} --overwrite")[0] == 0
    assert f"`{split}.parquet`" in (out / "README.md").read_text()


@pytest.mark.parametrize(("command", "file"), [("countdown", "raw/countdown_3.parquet"), (KNIGHTS, "stats.json")])
def test_a_users_file_is_replaced_only_with_overwrite(run_command, out, command, file):
    for path in (out / file, out / ".staging/notes.txt"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert_refused(run_command, command, out, file)
    assert run_command(f"{command} --overwrite")[0] == 0
    assert [name for name, content in read_files(out).items() if content == b"mine"] == [".staging/notes.txt"]


@pytest.mark.parametrize(("file", "message"), [("raw", "needs a directory"), ("pool.parquet/a", "is a directory")])
def test_overwrite_never_swaps_a_file_and_a_directory(run_command, out, file, message):
    (out / file).parent.mkdir(parents=True)
    (out / file).write_text("mine")
    assert_refused(run_command, "countdown --overwrite", out, message)


def test_equal_rows_in_another_encoding_keep_their_bytes(run_command, out):
    run_command("split source.parquet")
    pq.write_table(pq.read_table(out / "train.parquet"), out / "train.parquet", compression="none")
    digest = hash_file(out / "train.parquet")
    assert run_command("split source.parquet")[0] == 0
    assert hash_file(out / "train.parquet") == read_manifest(out)["splits"]["train"]["sha256"] == digest


def test_generated_splits_are_disjoint_and_each_build_can_be_repeated(run_command, out):
    commands = [f"generate --name {name} --count 30 --max-number 9" for name in ("train", "dev", "test")]
    assert [run_command(command)[0] for command in commands] == [0, 0, 0]
    files = sorted(out.glob("*.parquet"))
    assert find_leaks_among(files) == []
    digests = list(map(hash_file, files))
    assert [run_command(command)[0] for command in commands] == [0, 0, 0]
    assert list(map(hash_file, files)) == digests


def test_generate_names_the_splits_that_use_every_multiset(run_command, out):
    run_command("generate --name train --count 60 --max-number 6")
    assert_refused(run_command, "generate --name test --count 5 --max-number 6", out, "--allow-overlap")
    assert run_command("generate --name test --count 5 --max-number 6 --allow-overlap")[0] == 0


def test_knights_and_knaves_excludes_an_imported_split(run_command, out, tmp_path, capsys):
    run_data(capsys, *KNIGHTS.split(), "--out", "alone")
    run_command("import alone/eval.parquet --name test")
    assert run_command(KNIGHTS)[0] == 0
    assert find_leaks_among(sorted(out.glob("*.parquet"))) == []


@pytest.mark.parametrize("name", ["countdown", "import", "split", "dedupe"])
def test_fixed_rows_that_leak_need_allow_overlap_and_the_card_does_not_pair_them(run_command, out, tmp_path, name):
    write_json_lines(tmp_path / "test.jsonl", [{"nums": [3, 2, 1], "target": 5}])
    run_command("import test.jsonl")
    assert_refused(run_command, COMMANDS[name][0], out, "data dedupe")
    assert run_command(f"{COMMANDS[name][0]} --allow-overlap")[0] == 0
    assert "test.parquet" not in read_manifest(out)["verl"]["val_files"]


def test_the_advised_dedupe_completes_the_directory(run_command, out, capsys):
    run_command("import first.parquet --name test")
    assert run_command(f"dedupe source.parquet --against {out / 'test.parquet'} --name train")[0] == 0
    settings = read_manifest(out)["verl"]
    assert (settings["train_files"], settings["val_files"]) == (["train.parquet"], ["test.parquet"])


def test_a_split_may_be_in_the_directory_of_its_source(run_command, out):
    run_command("import source.parquet")
    assert run_command(f"split {out / 'source.parquet'}")[0] == 0


@pytest.mark.parametrize(
    ("directory", "command"),
    [
        ("generated", "generate --name test --count 2 --prompt-style plain"),
        ("imported", "import renamed.jsonl"),
    ],
)
def test_a_version_0_1_build_can_be_repeated_and_keeps_its_bytes(run_command, out, tmp_path, directory, command):
    shutil.copytree(VERSION_0_1 / directory, out)
    shutil.copy(VERSION_0_1 / "renamed.jsonl", tmp_path)
    assert run_command(command)[0] == 0
    for path in (VERSION_0_1 / directory).glob("*.parquet"):
        assert (out / path.name).read_bytes() == path.read_bytes()
    assert "verl-puzzles verl OVERRIDES" in (out / "README.md").read_text()


def test_a_version_0_1_leak_is_reported_and_overwrite_removes_it(run_command, out, caplog):
    shutil.copytree(VERSION_0_1 / "generated", out)
    command = "generate --name test --count 2 --prompt-style plain"
    run_command(command)
    assert "share 2 countdown puzzles" in caplog.text
    assert read_manifest(out)["verl"]["train_files"] == []
    run_command(f"{command} --overwrite")
    assert find_leaks_among([out / "train.parquet", out / "test.parquet"]) == []
    assert len(read_rows(out / "test.parquet")) == 2


@pytest.mark.parametrize("text", ["## Splits", "rollout.n=8", "GRPO needs"])
def test_an_edit_of_a_version_0_1_card_is_detected(run_command, out, text):
    card = shutil.copytree(VERSION_0_1 / "generated", out) / "README.md"
    card.write_text(card.read_text().replace(text, f"{text}0"))
    assert_refused(run_command, "generate --name extra --count 1", out, "README.md")
