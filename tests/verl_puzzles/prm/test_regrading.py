"""Rollouts, verdicts and datasets that another version of the grader left."""

import json

import pytest

from data_builders.errors import UserError
from data_builders.files import write_json
from tests.verl_puzzles.prm.samples import make_rollouts, write_rollouts
from verl_puzzles.prm.grading import hash_grader
from verl_puzzles.prm.regrading import read_regraded
from verl_puzzles.prm.store import Attempt, Prefix, Rollouts, append_line
from verl_puzzles.training.value_rows import read_ids


def make_stored(id, reference, text, correct, undecided=()):
    """A problem without a grader hash or leak keys."""
    attempt = Attempt(text, correct, 1, [Prefix(0, 0, 2, 10, list(undecided))])
    return Rollouts(id, "math", f"Question {id}", [attempt], reference)


def test_stored_text_is_graded_again_and_a_disagreement_outdates_the_counts(tmp_path):
    undecided = [r"\boxed{40\%}", r"\boxed{41\%}", r"\boxed{forty}", "I gave up at forty"]
    problems = [
        make_stored("agrees", "0.4", r"\boxed{0.4}", True, undecided),
        make_stored("no answer", "4", "I gave up after step 4", True),
        make_stored("rounded", "1e-9", r"\boxed{2e-9}", True),
        make_stored("unfinished", "4", r"<think>\boxed{5}", False),
    ]
    directory = write_rollouts(tmp_path, problems, "model")
    write_json(directory.verdicts_file, {"format_version": 1, "verdicts": {"agrees": dict.fromkeys(undecided, True)}})
    (current,), outdated = read_regraded(directory, dict)
    assert [stored.id for stored in outdated] == ["no answer", "rounded", "unfinished"]
    assert current.attempts[0].prefixes == [Prefix(0, 0, 3, 10, [r"\boxed{forty}"])]
    directory.apply_verdicts([current])
    assert current.attempts[0].prefixes[0].successes == 4
    assert directory.read(judged=False) == problems


def test_a_closing_tag_alone_shows_that_the_prompts_opened_the_reasoning(tmp_path):
    problems = [make_stored("a", "4", r"So</think>\boxed{4}", True), make_stored("b", "4", r"So \boxed{4}", True)]
    current, outdated = read_regraded(write_rollouts(tmp_path, problems, "model"), dict)
    assert ([stored.id for stored in current], [stored.id for stored in outdated]) == (["a"], ["b"])


def test_outdated_values_never_reach_a_dataset(tmp_path, run_prm, tiny_qwen3):
    problems = [make_stored(id, "4", r"\boxed{4}", True) for id in "abc"] + [make_stored("d", "4", "At step 4", True)]
    directory = write_rollouts(tmp_path / "rollouts", problems, tiny_qwen3)
    command = ["build", directory.root, "--out", tmp_path / "data", "--mode", "none"]
    with pytest.raises(UserError, match=r"1 have values that the current grader disagrees with.*--partial"):
        run_prm(*command)
    assert "continuations of 3 problems" in run_prm(*command, "--partial")
    assert "continuations of 3 problems" in (tmp_path / "data" / "README.md").read_text()
    assert {id for file in (tmp_path / "data" / "none").iterdir() for id in read_ids(file)} == set("abc")

    sampled_again = make_stored("d", "4", "At step 4", False)
    sampled_again.grader = hash_grader()
    append_line(directory.get_next_shard_path(), sampled_again)
    run_prm(*command, "--overwrite")
    assert {id for file in (tmp_path / "data" / "none").iterdir() for id in read_ids(file)} == set("abcd")


def test_datasets_without_the_identity_settings_are_reused_only_if_still_valid(tmp_path, run_prm, tiny_qwen3):
    directory = write_rollouts(tmp_path / "rollouts", [make_rollouts(index) for index in range(4)], tiny_qwen3)
    command = ["build", directory.root, "--out", tmp_path / "data", "--mode", "none"]
    run_prm(*command)
    manifest = json.loads((tmp_path / "data" / "manifest.json").read_text())
    manifest["settings"] = {name: value for name, value in manifest["settings"].items() if "identity" not in name}
    write_json(tmp_path / "data" / "manifest.json", manifest)
    assert "already contains" in run_prm(*command)
    write_json(tmp_path / "data" / "manifest.json", manifest | {"histogram": manifest["histogram"][1:]})
    with pytest.raises(UserError, match="other values"):
        run_prm(*command)


def test_the_same_judge_is_reused_and_another_is_rejected(tmp_path, run_prm, tiny_qwen3):
    directory = write_rollouts(tmp_path, [make_stored("a", "4", r"\boxed{4}", True, [r"\boxed{four}"])], "model")
    verdicts = {"format_version": 1, "verdicts": {"a": {r"\boxed{four}": True}}}
    write_json(directory.verdicts_file, verdicts | {"model": str(tiny_qwen3)})
    assert "accepted 1 of 1" in run_prm("judge", directory.root, "--model", tiny_qwen3)
    write_json(directory.verdicts_file, verdicts | {"model": "another"})
    with pytest.raises(UserError, match="another judge's verdicts"):
        run_prm("judge", directory.root, "--model", tiny_qwen3)
