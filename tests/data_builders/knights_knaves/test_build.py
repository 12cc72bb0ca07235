import json
import shutil
import subprocess
import sys
from collections import Counter
from random import Random

import pyarrow.parquet as pq
import pytest

from data_builders.errors import UserError
from data_builders.knights_knaves import selection
from data_builders.knights_knaves.build import build
from data_builders.knights_knaves.cells import BuildOptions, Cell, parse_sizes
from data_builders.knights_knaves.generator import create_record, format_puzzle, generate_puzzle
from data_builders.knights_knaves.statements import find_unique_solution
from data_builders.knights_knaves.table import count_overlaps, write_split
from data_builders.rows import read_rows
from tests.data_builders.knights_knaves.puzzles import compute_brute_force_form, shuffle_puzzle, write_statements_only
from tests.data_builders.tables import read_files, run_data

# With two people, repeats and isomorphs are common enough to be met in a small build.
OPTIONS = BuildOptions(n_people=(2, 3, 7), train_per_n=700, eval_per_n=30, seed=3)


@pytest.fixture(scope="module")
def built_directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("knights_knaves")
    build(out, OPTIONS, workers=1)
    return out


def read_statements(path, max_people=20):
    return [row.truth["statements"] for row in read_rows(path) if row.extra_info["n_people"] <= max_people]


def run_command(*arguments):
    command = [sys.executable, "-m", "verl_puzzles", "data", "knights-knaves", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_rows_have_the_published_format(built_directory):
    for split, per_size in (("train", 700), ("eval", 30)):
        rows = pq.read_table(built_directory / f"{split}.parquet").to_pylist()
        assert Counter(row["extra_info"]["n_people"] for row in rows) == dict.fromkeys((2, 3, 7), per_size)
        for index, row in enumerate(rows):
            extra, truth = row["extra_info"], json.loads(row["reward_model"]["ground_truth"])
            cell = Cell(**truth["difficulty"])
            puzzle = generate_puzzle(cell, extra["cell_seed"], extra["source_index"])
            instruction = "\nPlease reason step by step, and put your final answer within \\boxed{{}}."
            assert row == {
                "data_source": "knights_and_knaves" + (f"_eval_n0{cell.n_people}" if split == "eval" else ""),
                "prompt": [{"role": "user", "content": puzzle.question + instruction}],
                "ability": "logic",
                "reward_model": {"style": "rule", "ground_truth": create_record(puzzle).ground_truth},
                "extra_info": {
                    "split": split,
                    "index": index,
                    "id": truth["id"],
                    **truth["difficulty"],
                    "cell_seed": cell.get_seed(3),
                    "source_index": truth["source_index"],
                },
            }


def test_brute_force_finds_no_leak(built_directory):
    train, evaluation = (read_statements(built_directory / f"{split}.parquet", 3) for split in ("train", "eval"))
    assert len(set(map(str, train + evaluation))) == 2 * 730
    assert set(map(compute_brute_force_form, train)).isdisjoint(map(compute_brute_force_form, evaluation))


def test_stats_account_for_every_draw(built_directory):
    stats = json.loads((built_directory / "stats.json").read_text())
    rows = read_rows(built_directory / "train.parquet") + read_rows(built_directory / "eval.parquet")
    for cell in stats["cells"]:
        own = [row.extra_info for row in rows if row.extra_info["cell_seed"] == cell["cell_seed"]]
        assert Counter(extra["split"] for extra in own) == {"train": cell["train"], "eval": cell["eval"]}
        assert cell["draws"] == 1 + max(extra["source_index"] for extra in own)
        assert cell["distinct"] == len(own) + cell["isomorphic_to_eval"]
    smallest = stats["cells"][0]
    assert smallest["draws"] > smallest["distinct"] and smallest["isomorphic_to_eval"] > 0
    assert set(stats["overlap_checks"].values()) == {0}
    longest = max(len(row.prompt[0]["content"]) for row in rows[:2100])
    assert stats["splits"]["train"]["longest_prompt_characters"]["7"] == longest


def test_the_command_gives_the_same_bytes_with_more_workers(built_directory, tmp_path):
    options = ["--n-people", "7,2-3", "--train-per-n", 700, "--eval-per-n", 30, "--seed", 3]
    result = run_command("--out", tmp_path, *options, "--workers", 2)
    assert result.returncode == 0, result.stderr
    assert read_files(tmp_path) == read_files(built_directory)
    assert set(read_files(built_directory)) == {
        "train.parquet",
        "eval.parquet",
        "stats.json",
        "manifest.json",
        "README.md",
    }


def test_a_sizes_rows_do_not_depend_on_the_other_sizes_or_on_more_training_rows(built_directory, tmp_path):
    build(tmp_path, BuildOptions((2,), train_per_n=100, eval_per_n=30, seed=3))
    assert read_statements(tmp_path / "eval.parquet") == read_statements(built_directory / "eval.parquet", 2)
    assert read_statements(tmp_path / "train.parquet") == read_statements(built_directory / "train.parquet", 2)[:100]


def test_exclude_removes_relabeled_copies_and_writes_them_as_a_split(built_directory, tmp_path):
    rng = Random(0)
    originals = (
        read_statements(built_directory / "train.parquet")[:30] + read_statements(built_directory / "eval.parquet")[:15]
    )
    external_file = write_statements_only(
        tmp_path / "their-test.parquet", [shuffle_puzzle(each, rng) for each in originals]
    )
    out = tmp_path / "out"
    stats = build(out, BuildOptions((2, 3, 7), 60, 30, seed=3), exclude=[str(external_file)])

    kept = read_statements(out / "train.parquet") + read_statements(out / "eval.parquet")
    assert len(kept) == 3 * 90
    assert not any(statements in kept for statements in originals)
    assert sum(cell["isomorphic_to_excluded"] for cell in stats["cells"]) >= len(originals)
    assert stats["overlap_checks"]["train_isomorphic_to_their_test"] == 0
    theirs = read_rows(out / "their_test.parquet")
    assert {row.data_source for row in theirs} == {"knights_and_knaves_their_test"}
    assert [len(row.truth["names"]) for row in theirs] == list(map(len, originals))
    assert json.loads((out / "manifest.json").read_text())["splits"]["their_test"]["rows"] == 45
    build(out, BuildOptions((2, 3, 7), 60, 30, seed=3), overwrite=True)  # their_test stays, and is still excluded
    assert read_statements(out / "train.parquet") + read_statements(out / "eval.parquet") == kept


def test_an_excluded_file_of_ours_keeps_its_rows_and_never_takes_our_names(built_directory, tmp_path):
    source = built_directory / "eval.parquet"
    build(tmp_path, BuildOptions((3,), 5, 5), exclude=[str(source), f"old={source}"])
    for name in ("outside_eval", "old"):
        copies = read_rows(tmp_path / f"{name}.parquet")
        assert [(row.prompt, row.truth) for row in copies] == [(row.prompt, row.truth) for row in read_rows(source)]


def test_exclude_refuses_what_it_cannot_use_and_loses_nothing(built_directory, tmp_path):
    out = shutil.copytree(built_directory, tmp_path / "out")
    bad = write_statements_only(tmp_path / "bad.parquet", [[["telling-truth", 0], ["lying", 5]]])
    for exclude, message in [
        ([bad], r"bad.parquet, row 1: .* from 0 to 1"),
        ([tmp_path / "absent.parquet"], "missing"),
        ([bad, bad], "NAME="),
        ([out / "eval.parquet"], "would replace"),
    ]:
        with pytest.raises(UserError, match=message):
            build(out, BuildOptions((3,), 5, 5), exclude=list(map(str, exclude)), overwrite=True)
        assert read_files(out) == read_files(built_directory)


def test_the_overlap_checks_count_planted_leaks(tmp_path):
    cell = Cell(12, 3, 3)
    first, second, third = (generate_puzzle(cell, 0, index) for index in range(3))
    relabeled = shuffle_puzzle(first.statements, Random(0))
    isomorph = format_puzzle(relabeled, find_unique_solution(relabeled), cell, seed=1)
    splits = {"eval": [first, first, third], "train": [isomorph, first, second, second, second], "theirs": [second]}
    for split, puzzles in splits.items():
        write_split(tmp_path / split, map(create_record, puzzles), split)
    assert count_overlaps(tmp_path / "train", tmp_path / "eval", {"theirs": tmp_path / "theirs"}) == {
        "eval_duplicate_statements": 1,
        "eval_isomorphic_to_theirs": 0,
        "eval_prompts_in_theirs": 0,
        "train_duplicate_statements": 2,
        "train_isomorphic_to_eval": 2,
        "train_isomorphic_to_theirs": 3,
        "train_prompts_in_eval": 1,
        "train_prompts_in_theirs": 3,
    }


def test_a_cell_too_small_for_its_quota_is_refused_before_any_work(tmp_path, capsys):
    status, _, error = run_data(capsys, "knights-knaves", "--out", tmp_path / "out", "--n-people", "2-12")
    assert status == 2
    assert "2 people, depth 2, width 3 has only 975 distinct puzzles" in error
    assert "Traceback" not in error
    assert not (tmp_path / "out").exists()


def test_a_cell_emptied_by_the_evaluation_sets_isomorphs_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MAX_REJECTED_SAMPLES", 300)
    with pytest.raises(UserError, match="2 people, depth 2, width 3 is exhausted"):
        build(tmp_path / "out", BuildOptions((2,), train_per_n=2400, eval_per_n=300), workers=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("text", "sizes"), [("3,4,5", (3, 4, 5)), ("3-6", (3, 4, 5, 6)), ("9, 3 - 4,4", (3, 4, 9))])
def test_sizes_are_parsed(text, sizes):
    assert parse_sizes(text) == sizes


@pytest.mark.parametrize("text", ["", "3,", "5-3", "1", "21", "3-999999999", "3.5", "-3", "three"])
def test_invalid_sizes_are_rejected(text):
    with pytest.raises(UserError, match="--n-people"):
        parse_sizes(text)


def test_invalid_counts_are_rejected(tmp_path):
    with pytest.raises(UserError, match="--eval-per-n"):
        BuildOptions(eval_per_n=0)
    with pytest.raises(UserError, match="--workers"):
        build(tmp_path, BuildOptions(), workers=0)
