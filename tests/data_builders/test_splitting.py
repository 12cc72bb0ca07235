from hashlib import sha256
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders.countdown.puzzle import Puzzle
from data_builders.countdown.table import create_table
from data_builders.countdown.task import TASK
from data_builders.errors import UserError
from data_builders.knights_knaves.cells import Cell
from data_builders.knights_knaves.generator import generate_puzzle
from data_builders.leaks import find_leaks
from data_builders.manifest import read_manifest
from data_builders.rows import read_rows, write_table
from data_builders.splitting import compute_bucket, split_file
from tests.data_builders.knights_knaves.puzzles import compute_brute_force_form, shuffle_puzzle
from tests.data_builders.tables import (
    THREE_PEOPLE,
    TWO_PEOPLE,
    TWO_PEOPLE_SWAPPED,
    run_data,
    write_countdown_file,
    write_external_file,
    write_knights_file,
)

_random = Random(0)
PUZZLES = [Puzzle(tuple(_random.choices(range(1, 9), k=3)), _random.randint(10, 14)) for _ in range(2000)]


@pytest.fixture
def file(tmp_path):
    write_table(tmp_path / "train.parquet", create_table(PUZZLES, split="mine", prompt_style="plain"))
    return tmp_path / "train.parquet"


def test_the_bucket_is_the_published_hash():
    assert compute_bucket((3, 4, 8), 42) == int(sha256(b"42:3,4,8").hexdigest()[:8], 16) % 100


@pytest.mark.parametrize(("options", "seed", "boundary"), [("", 42, 90), ("--seed 7 --validation-percent 30", 7, 70)])
def test_each_side_is_its_buckets_in_order_and_only_validation_is_deduplicated(capsys, file, options, seed, boundary):
    out = file.parent / "out"
    status, stdout, _ = run_data(capsys, "split", file, "--out", out, *options.split())
    assert status == 0
    train = [puzzle for puzzle in PUZZLES if compute_bucket(puzzle.multiset, seed) < boundary]
    first_of_each = {}
    for puzzle in PUZZLES:
        if compute_bucket(puzzle.multiset, seed) >= boundary:
            first_of_each.setdefault(puzzle.id, puzzle)
    for split, puzzles in {"train": train, "validation": list(first_of_each.values())}.items():
        expected = create_table(puzzles, split=split, prompt_style="plain")
        assert pq.read_table(out / f"{split}.parquet").to_pylist() == expected.to_pylist()
    assert f"removed from validation: {len(PUZZLES) - len(train) - len(first_of_each)}\n" in stdout
    assert "Unsolvable puzzles kept" in stdout
    assert read_manifest(out)["verl"]["raw_text"]


def test_it_never_replaces_its_input(file):
    with pytest.raises(UserError, match="replace its own input"):
        split_file(file, file.parent, overwrite=True)


@pytest.mark.parametrize("puzzles", [[], PUZZLES[:1]])
def test_an_empty_side_is_refused(tmp_path, puzzles):
    write_table(tmp_path / "few.parquet", create_table(puzzles, split="few"))
    with pytest.raises(UserError, match="falls in"):
        split_file(tmp_path / "few.parquet", tmp_path / "out")


@pytest.mark.parametrize("name", ["foreign.parquet", "foreign.csv"])
def test_a_external_file_is_sent_to_import(tmp_path, name):
    pq.write_table(pa.table({"nums": [[3, 4, 8]], "target": [20]}), tmp_path / name)
    with pytest.raises(UserError, match="data import"):
        split_file(tmp_path / name, tmp_path / "out")


def test_isomorphs_stay_on_one_side(tmp_path):
    puzzles = [generate_puzzle(Cell(3, 2, 2), 0, index).statements for index in range(40)]
    file = write_knights_file(
        tmp_path / "a.parquet", puzzles + [shuffle_puzzle(puzzle, Random(1)) for puzzle in puzzles]
    )
    counts = split_file(file, tmp_path / "out", validation_percent=50)
    train, validation = (read_rows(tmp_path / f"out/{split}.parquet") for split in ("train", "validation"))
    forms = [{compute_brute_force_form(row.truth["statements"]) for row in side} for side in (train, validation)]
    assert forms[0].isdisjoint(forms[1])
    assert len(train) + len(validation) + counts.duplicates_removed == 80
    assert {row.data_source for row in train} == {"knights_and_knaves"}
    assert {row.data_source for row in validation} == {"knights_and_knaves_validation"}
    assert not read_manifest(tmp_path / "out")["verl"]["raw_text"]


def test_rows_connected_through_different_kinds_of_key_stay_on_one_side(tmp_path, monkeypatch):
    monkeypatch.setattr(
        TASK, "get_leak_keys", lambda truth: {"target": truth["target"], "least": min(truth["numbers"])}
    )
    random = Random(0)
    puzzles = [([random.randrange(200), 999], random.randrange(200)) for _ in range(120)]
    split_file(write_countdown_file(tmp_path / "a.parquet", puzzles), tmp_path / "out", validation_percent=50)
    assert find_leaks([tmp_path / "out/train.parquet"], [tmp_path / "out/validation.parquet"]) == []


def test_another_projects_verl_file_keeps_its_columns(tmp_path):
    truths = [{"numbers": list(puzzle.numbers), "target": puzzle.target} for puzzle in PUZZLES[:200]]
    counts = split_file(
        write_external_file(tmp_path / "a.parquet", "countdown", truths, licence="CC0"), tmp_path / "out"
    )
    expected = [truth for truth in truths if compute_bucket(tuple(sorted(truth["numbers"])), 42) < 90]
    assert [row.truth for row in read_rows(tmp_path / "out/train.parquet")] == expected
    assert pq.read_table(tmp_path / "out/validation.parquet")["licence"].to_pylist() == ["CC0"] * counts.validation


@pytest.mark.parametrize(
    ("write_file", "puzzles", "others"),
    [
        (write_countdown_file, [([3, 4, 8], 20), ([1, 2, 3], 6), ([5, 6], 11)], [([8, 4, 3], 9), ([6, 5], 11)]),
        (write_knights_file, [TWO_PEOPLE, THREE_PEOPLE, TWO_PEOPLE], [TWO_PEOPLE_SWAPPED, TWO_PEOPLE]),
    ],
)
def test_dedupe_keeps_exactly_the_rows_that_leak_into_no_other_file(tmp_path, capsys, write_file, puzzles, others):
    file = write_file(tmp_path / "test.parquet", puzzles)
    against = [f"--against={write_file(tmp_path / f'{index}.parquet', [other])}" for index, other in enumerate(others)]
    status, output, _ = run_data(capsys, "dedupe", file, *against, "--out", tmp_path / "out")
    assert (status, read_rows(tmp_path / "out/test.parquet")) == (0, [read_rows(file)[1]])
    assert "Leaking rows removed: 2 (the first is row 1)" in output
    assert read_manifest(tmp_path / "out")["verl"]["val_files"] == ["test.parquet"]

    assert (
        "is disjoint from --against" in run_data(capsys, "dedupe", file, "--against", file, "--out", tmp_path / "b")[2]
    )
    assert "its own input" in run_data(capsys, "dedupe", file, *against, "--out", tmp_path, "--overwrite")[2]
