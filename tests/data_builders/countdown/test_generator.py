from dataclasses import replace
from itertools import combinations_with_replacement

import pytest

from data_builders.countdown.generator import GenerationRequest, generate_puzzles
from data_builders.errors import UserError
from data_builders.manifest import read_manifest
from data_builders.rows import read_rows
from reward_fns import compute_score
from tests.data_builders.countdown import oracle

SMALL = GenerationRequest(count=20, size=3, min_number=1, max_number=5, min_target=10, max_target=30, seed=0)


@pytest.mark.parametrize(("size", "count"), [(2, 50), (3, 200), (5, 30), (6, 3)])
def test_puzzles_are_distinct_in_range_and_solved_by_a_reference_outside_the_prompt(run_cli, tmp_path, size, count):
    ranges = "--min-number", 5, "--max-number", 40, "--min-target", 20, "--max-target", 60
    assert (
        run_cli("data", "generate", "--out", tmp_path, "--name", "x", "--size", size, "--count", count, *ranges)[0] == 0
    )
    rows = read_rows(tmp_path / "x.parquet")
    assert len(rows) == len({tuple(row.truth["numbers"]) for row in rows}) == count
    for row in rows:
        numbers, reference = row.truth["numbers"], row.extra_info["reference_expression"]
        assert len(numbers) == size and min(numbers) >= 5 and max(numbers) <= 40 and 20 <= row.truth["target"] <= 60
        assert compute_score(row.data_source, f"<answer>{reference}</answer>", row.ground_truth)["acc"] == 1.0
        assert reference not in str(row.prompt)


def test_the_seed_decides_the_puzzles_and_a_shorter_file_starts_a_longer_one():
    longer = generate_puzzles(replace(SMALL, count=60))
    assert generate_puzzles(SMALL) == longer[:20]
    assert generate_puzzles(replace(SMALL, count=50)) == longer[:50]
    assert generate_puzzles(replace(SMALL, seed=1)) != longer[:20]


def test_it_can_give_every_puzzle_of_a_range_and_refuses_one_more():
    every = [
        (numbers, target)
        for numbers in combinations_with_replacement(range(1, 6), 3)
        for target in sorted(oracle.find_integer_targets(numbers))
        if 10 <= target <= 30
    ]
    assert sorted(generate_puzzles(replace(SMALL, count=len(every)))) == every
    with pytest.raises(UserError, match=f"only {len(every)} solvable"):
        generate_puzzles(replace(SMALL, count=len(every) + 1))


def test_excluded_files_share_no_multiset_with_the_result(run_cli, tmp_path):
    common = "data", "generate", "--out", tmp_path, "--max-number", 9, "--count", 40
    assert run_cli(*common, "--name", "a")[0] == 0
    assert run_cli(*common, "--name", "b", "--exclude", tmp_path / "a.parquet")[0] == 0
    assert (
        run_cli(*common, "--name", "c", "--exclude", tmp_path / "a.parquet", "--exclude", tmp_path / "b.parquet")[0]
        == 0
    )
    multisets = {tuple(row.truth["numbers"]) for name in "abc" for row in read_rows(tmp_path / f"{name}.parquet")}
    assert len(multisets) == 120
    assert read_manifest(tmp_path)["splits"].keys() == set("abc")

    before = (tmp_path / "a.parquet").read_bytes()
    status, _, stderr = run_cli(*common, "--name", "a", "--exclude", tmp_path / "a.parquet")
    assert (status, (tmp_path / "a.parquet").read_bytes()) == (2, before)
    assert "both the output and a file to exclude" in stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--size 7", "--size is 7"),
        ("--count 0", "--count is 0"),
        ("--seed -1", "--seed is -1"),
        ("--min-number -1", "--min-number is -1"),
        ("--min-number 60", "--max-number is 50, but must be at least 60"),
        ("--min-target 200", "--max-target is 100"),
        ("--max-number 2", "at most 364 puzzles"),
        ("--max-number 3 --count 5 --min-target 90", "only 0 solvable"),
        ("--size 5 --min-target 1000000000000 --max-target 2000000000000", "reached no target"),
        ("--name ../x", "cannot name a split"),
        ("--exclude absent.parquet", "absent.parquet is missing"),
    ],
)
def test_an_impossible_request_is_refused_and_writes_nothing(run_cli, tmp_path, options, cause):
    status, _, stderr = run_cli("data", "generate", "--out", tmp_path / "out", *options.split())
    assert status == 2
    assert cause in stderr
    assert not (tmp_path / "out").exists()
