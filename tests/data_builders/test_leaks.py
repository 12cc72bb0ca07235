import json
from random import Random

import pytest

from data_builders.leaks import find_leaks
from data_builders.task import get_task
from tests.data_builders.tables import (
    THREE_PEOPLE,
    TWO_PEOPLE,
    TWO_PEOPLE_LOOKALIKE,
    TWO_PEOPLE_SWAPPED,
    run_data,
    write_countdown_file,
    write_external_file,
    write_knights_file,
)


def summarize_leaks(leaks):
    return [(leak.kind, leak.shared, leak.rows_a, leak.rows_b, leak.example) for leak in leaks]


def sample_statement(random, depth=2):
    if depth == 0 or random.random() < 0.4:
        return [random.choice(["telling-truth", "lying"]), random.randrange(2)]
    operator = random.choice(["not", "and", "or", "->", "<=>"])
    return [operator, *(sample_statement(random, depth - 1) for _ in range(1 if operator == "not" else 2))]


def test_reordered_numbers_leak_and_so_does_another_target(tmp_path):
    train = write_countdown_file(tmp_path / "train.parquet", [([5, 5, 2], 12), ([3, 8, 4], 20), ([1, 2, 3], 6)])
    truths = [{"numbers": n, "target": t} for n, t in [([3, 2, 1], 7), ([5, 2, 2], 12), ([8, 4, 3], 20)]]
    test = write_external_file(tmp_path / "test.parquet", "countdown", truths)
    assert summarize_leaks(find_leaks([train], [test])) == [
        ("puzzle", 1, (2,), (3,), (2, 3)),
        ("multiset", 2, (2, 3), (1, 3), (2, 3)),
    ]


ENCODINGS = {
    "spaced": lambda statements: json.dumps({"statements": statements, "answer": "not lying"}),
    "last": lambda statements: json.dumps({"question": '"statements": [or], "', "statements": statements}),
    "indented": lambda statements: json.dumps({"statements": statements, "format": 1}, indent=1),
    "escaped": lambda statements: json.dumps({"statements": statements, "id": ""}).replace(">", "\\u003e"),
    "literal": lambda statements: {"statements": repr(statements)},
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_invariant_filter_loses_no_isomorph_however_it_is_stored(tmp_path, encoding):
    random, task = Random(0), get_task("knights_and_knaves")
    sides = [[[sample_statement(random), sample_statement(random)] for _ in range(300)] for _ in "ab"]
    a = write_external_file(tmp_path / "a.parquet", "knights_and_knaves", map(ENCODINGS["spaced"], sides[0]))
    b = write_external_file(tmp_path / "b.parquet", "knights_and_knaves", map(ENCODINGS[encoding], sides[1]))
    keys_a, keys_b = ([task.get_leak_keys({"statements": puzzle})["isomorph"] for puzzle in side] for side in sides)
    (leak,) = find_leaks([a], [b])
    assert leak.rows_a == tuple(row for row, key in enumerate(keys_a, start=1) if key in keys_b)
    assert leak.rows_b == tuple(row for row, key in enumerate(keys_b, start=1) if key in keys_a)


def test_only_pairs_across_the_two_sides_count(tmp_path):
    train = [write_countdown_file(tmp_path / f"train{copy}.parquet", [([1, 2, 3], 6)]) for copy in "ab"]
    train.append(write_knights_file(tmp_path / "train.parquet", [TWO_PEOPLE]))
    test = [write_countdown_file(tmp_path / "dev.parquet", [([1, 2, 4], 6)])]
    lookalike = json.dumps({"statements": TWO_PEOPLE_LOOKALIKE})
    test.append(write_external_file(tmp_path / "eval.parquet", "knights_and_knaves", [lookalike]))
    assert find_leaks(train, test) == []
    assert len(find_leaks(train, train[-1:])) == 1


def test_the_command_exits_1_on_a_leak_between_any_two_files(tmp_path, capsys):
    clean = write_countdown_file(tmp_path / "dev.parquet", [([1, 2, 3], 6)])
    train = write_knights_file(tmp_path / "train.parquet", [THREE_PEOPLE, TWO_PEOPLE])
    test = write_knights_file(tmp_path / "test.parquet", [TWO_PEOPLE_SWAPPED])
    status, output, _ = run_data(capsys, "check", clean, train)
    assert (status, output.splitlines()[-1]) == (0, "No leaks.")
    status, output, _ = run_data(capsys, "check", clean, train, test)
    assert status == 1
    assert f"{train} and {test} share 1 knights_knaves isomorph" in output
    assert "row 2 and row 1" in output
    assert run_data(capsys, "check", clean)[0] == 2


@pytest.mark.parametrize(
    ("data_source", "truth", "message"),
    [
        ("knights_and_knaves", '{"answer": "Ann is a knave"}', "no `statements`"),
        ("countdown", '{"numbers": [1, 2]}', "target"),
    ],
)
def test_a_file_that_cannot_be_compared_never_passes(tmp_path, capsys, data_source, truth, message):
    broken = write_external_file(tmp_path / "broken.parquet", data_source, [truth])
    others = (
        write_countdown_file(tmp_path / "a.parquet", [([1, 2], 3)]),
        write_knights_file(tmp_path / "b.parquet", [TWO_PEOPLE]),
    )
    status, _, error = run_data(capsys, "check", broken, *others)
    assert status == 2
    assert "broken.parquet, row 1" in error
    assert message in error
