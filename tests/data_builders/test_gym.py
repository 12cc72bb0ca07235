"""`data reasoning-gym`, and the reward of its rows."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from data_builders.gym.build import REFUSED_TASKS
from data_builders.leaks import find_leaks
from data_builders.rows import read_rows
from data_builders.task import get_task
from reward_fns import compute_score
from reward_fns.worker_process import WorkerProcess
from tests.data_builders.tables import read_files, run_data

pytest.importorskip("reasoning_gym")
INTEGRAL = {"variable": "x", "integrand": "2*x + cos(x)"}
EXECUTING_TASKS = {
    "binary_matrix": {}, "spiral_matrix": {}, "string_insertion": {}, "n_queens": {"valid_answers": []},
    "countdown": {}, "puzzle24": {}, "polynomial_multiplication": {}, "simple_integration": INTEGRAL,
    "intermediate_integration": INTEGRAL,
}  # fmt: skip


def score_answer(task, answer, reference, metadata, **options):
    truth = {"task": task, "options": {}, "answer": reference, "metadata": metadata}
    return compute_score(f"reasoning_gym/{task}", f"<answer>{answer}</answer>", json.dumps(truth), **options)


def build_dataset(capsys, out, arguments):
    status, _, error = run_data(capsys, "reasoning-gym", *arguments.split(), "--out", out)
    assert status == 0, error
    return read_rows(out / "train.parquet"), read_rows(out / "eval.parquet")


def test_a_weighted_mix_is_disjoint_and_reproducible(tmp_path, capsys):
    arguments = "gcd:3 lcm --eval-size 20 --option max_value=6 --option lcm.max_value=7 --train-size"
    train, evaluation = build_dataset(capsys, tmp_path / "a", f"{arguments} 80")
    assert Counter(row.data_source for row in train) == {"reasoning_gym/gcd": 60, "reasoning_gym/lcm": 20}
    assert Counter(row.data_source for row in evaluation) == {"reasoning_gym/gcd": 10, "reasoning_gym/lcm": 10}
    assert {(row.truth["task"], row.truth["options"]["max_value"]) for row in train} == {("gcd", 6), ("lcm", 7)}
    assert len({row.prompt[0]["content"] for row in evaluation}) == 20
    assert not find_leaks([tmp_path / "a/train.parquet"], [tmp_path / "a/eval.parquet"])
    build_dataset(capsys, tmp_path / "b", f"{arguments} 80")
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")
    assert build_dataset(capsys, tmp_path / "c", f"{arguments} 40")[1] == evaluation
    assert build_dataset(capsys, tmp_path / "d", f"{arguments} 80 --seed 1")[1] != evaluation


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("leg_countin", "Choose one of leg_counting"),
        ("composite", "not supported"),
        ("gcd:0", "WEIGHT above 0"),
        ("gcd:nan", "WEIGHT above 0"),
        ("gcd gcd", "each task once"),
        ("gcd --option seed=1", "gcd has min_numbers"),
        ("gcd --option max_value=many", "Expected `int`"),
        ("gcd --option max_value=-1", "rejects the options"),
        ("gcd lcm --eval-size 1", "Give 2 or more"),
        ("lcm --option max_value=3", "Lower --eval-size"),
    ],
)
def test_invalid_arguments_give_the_cause(tmp_path, capsys, arguments, message):
    status, _, error = run_data(capsys, "reasoning-gym", *arguments.split(), "--out", tmp_path)
    assert (status, list(tmp_path.glob("*.parquet"))) == (2, [])
    assert message in error


def test_partial_credit_is_optional_and_never_accuracy():
    results = [score_answer("gcd", "12 ", "1", {}, **options) for options in ({}, {"credit": "partial"})]
    assert [(result["score"], result["acc"]) for result in results] == [(0, 0), (0.5, 0)]


@pytest.mark.parametrize(
    ("answer", "reason"),
    [("", "empty_answer"), ("2</answer><answer>1", "bad_tags"), ("1<think>", "unclosed_think"), ("2", "wrong_answer")],
)
def test_failure_reason(answer, reason):
    assert score_answer("gcd", answer, "1", {})["reason"] == reason


def test_an_unknown_task_in_a_row_raises():
    with pytest.raises(ValueError, match="cannot load its task"):
        score_answer("absent", "1", "1", {})


def test_a_response_without_an_answer_needs_no_worker():
    program = """
import sys, reward_fns
truth = {"task": "gcd", "options": {}, "answer": "1", "metadata": {}}
print(reward_fns.compute_score("reasoning_gym/gcd", "", truth)["reason"], "reward_fns.worker_process" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "no_answer False"


@pytest.mark.parametrize(
    ("task", "correct", "wrong", "metadata"),
    [
        ("coin_flip", "0.3125", "0", {}),
        ("complex_arithmetic", "1.0 + 2.0i", "nan", {"result": [1, 2]}),
        ("countdown", "900 + 1 - 500 / 500", "900 + 1 / 500 / 500", {"numbers": [900, 1, 500, 500], "target": 900}),
        ("advanced_geometry", "(1.0, 2.0)", "(1, 2), (3, 4)", {"task_type": "orthocenter", "ortho": ["1", "2"]}),
        ("figlet_font", "STRAWBERRY", "STRAWBERRYS", {}),
        ("fraction_simplification", "1/2", "1/2, 1/3", {"simplified_numerator": 1, "simplified_denominator": 2}),
        ("knights_knaves", "Ava is a knight.", "Ava is not a knight.", {}),
        ("letter_jumble", "a cat", "a cat sat", {}),
        ("game_of_life", "[[0,1]]", "[[0,1],[1,1]]", {}),
        ("game_of_life_halting", "False", "True", {}),
        ("gsm_symbolic", "28", "-28", {}),
        ("number_sorting", "['1.5', '2.0']", "['1.0', '1.0']", {"direction": "ascending"}),
        ("puzzle24", "1*2*3*4", "6+6+6+6", {"numbers": [1, 2, 3, 4]}),
        ("time_intervals", "5 days", "5 or 6 days", {"task_type": "date"}),
        ("word_sorting", "a, b", "a, b, c", {"sorted_words": ["a", "b"]}),
        ("simple_integration", "sin(x) + x**2 + C", "x**2", INTEGRAL),
        ("rush_hour", "A+4", "A+1", {"board_config": "o" * 12 + "AAoooo" + "o" * 18}),
        (
            "boxnet",
            '[{"Agent[0.5, 0.5]": "move(box_red, target_red)"}]',
            "[{}]",
            {"initial_state": {"0.5_0.5": ["box_red", "target_red"]}},
        ),
    ],
)
def test_only_the_correct_answer_has_full_credit(task, correct, wrong, metadata):
    assert [score_answer(task, answer, correct, metadata)["acc"] for answer in (correct, wrong)] == [1, 0]


@pytest.mark.parametrize(("task", "metadata"), EXECUTING_TASKS.items())
def test_an_answer_is_never_executed(tmp_path, task, metadata):
    call = f"open({str(tmp_path / 'executed')!r}, 'w')"
    for answer in (call, f"sin({call!r})"):
        assert score_answer(task, answer, "1", metadata)["acc"] == 0
    assert not list(tmp_path.iterdir())


def test_a_slow_verifier_times_out_and_the_worker_recovers():
    worker = WorkerProcess("gym_worker", "", timeout_seconds=0.5)
    entry = {"answer": "1 + 4", "metadata": {"numbers": [1, 4], "target": 5}}
    assert [worker.query("countdown", {}, entry, answer) for answer in ("9**9**9**9", "4 + 1")] == [None, 1]
    worker.close()


def list_task_names():
    from reasoning_gym.factory import DATASETS

    return sorted(DATASETS)


def test_the_docs_list_every_task():
    documented = re.findall(r"`(\w+)`", (Path(__file__).parents[2] / "docs/reasoning-gym.md").read_text())
    assert set(list_task_names()) <= set(documented)


@pytest.mark.full
@pytest.mark.parametrize("task", [name for name in list_task_names() if name not in REFUSED_TASKS])
def test_every_task(tmp_path, capsys, task):
    train, evaluation = build_dataset(capsys, tmp_path, f"{task} --train-size 3 --eval-size 2")
    for row in train + evaluation:
        reference = get_task(row.data_source).get_reference_completion(row.truth)
        assert (reference is None) == (task in ("boxnet", "rush_hour"))
        assert reference is None or compute_score(row.data_source, reference, row.ground_truth)["score"] == 1
        for answer in ("", "nan", "-987654", "zq zq", f"open({str(tmp_path / 'executed')!r}, 'w')"):
            result = compute_score(row.data_source, f"<answer>{answer}</answer>", row.ground_truth, credit="partial")
            assert result["acc"] == 0, answer
    assert not (tmp_path / "executed").exists()


@pytest.mark.full
def test_the_rows_do_not_depend_on_the_hash_seed(tmp_path):
    tasks = "isomorphic_strings knight_swap polynomial_multiplication ransom_note word_ladder"
    for seed in ("1", "2"):
        arguments = f"-m verl_puzzles data reasoning-gym {tasks} --train-size 10 --eval-size 5 --out".split()
        subprocess.run(
            [sys.executable, *arguments, tmp_path / seed], env=os.environ | {"PYTHONHASHSEED": seed}, check=True
        )
    assert read_files(tmp_path / "1") == read_files(tmp_path / "2")
