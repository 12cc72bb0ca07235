"""The rewards of `math` and `exact_match`, and the result keys of mixed tasks."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import reward_fns
from reward_fns import compute_score, find_task_spec


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ("<answer>New York</answer>", "correct"),
        ("<think>Boston? No.</think>It is a big city.\n<answer> new\n york. </answer>.", "correct"),
        ("<answer>**NYC**</answer><|im_end|>", "correct"),
        (r"\boxed{\text{New York}}", "correct"),
        ("The answer is New York.", "correct"),
        ("New York", "correct"),
        ("<answer>York</answer>", "wrong_answer"),
        ("<answer>New York or Boston</answer>", "wrong_answer"),
        ("<answer>New York?</answer>", "wrong_answer"),
        ("not New York", "wrong_answer"),
        ("<answer>Boston</answer><answer>New York</answer>", "several_answers"),
        ("Maybe <answer>New York</answer>", "hedged"),
        ("Boston or <answer>New York</answer>", "hedged"),
        ("The answer is Boston, or the answer is New York", "hedged"),
        ("<answer>New York</answer> or Boston", "text_after_answer"),
        ("<answer>New York</answer>?", "text_after_answer"),
        ("<think><answer>New York</answer>", "unclosed_think"),
        ("<think><answer>New York</answer></think>", "no_answer"),
        ("<answer>New York", "no_answer"),
        ("", "no_answer"),
    ],
)
def test_exact_match_reason(response, reason):
    result = compute_score("exact_match_dev", response, json.dumps({"id": "a", "answer": ["New York", "NYC"]}))
    assert (result["reason"], result["acc"], result["score"]) == (reason, *[reason == "correct"] * 2)


@pytest.mark.parametrize(("expected", "answer"), [("102", "10²"), ("5", "-5"), ("5", ".5"), ("C", "C++"), ("7", "07")])
def test_exact_match_keeps_symbols(expected, answer):
    scores = [compute_score("exact_match", f"<answer>{text}</answer>", expected)["acc"] for text in (expected, answer)]
    assert scores == [1, 0]


def test_exact_match_options():
    assert compute_score("exact_match", "CO", "Co")["acc"] == 1
    assert compute_score("exact_match", "CO", "Co", letter_case="match")["acc"] == 0
    assert compute_score("exact_match", "Co", "Co", think_tag="prompt")["reason"] == "unclosed_think"


@pytest.mark.parametrize(
    ("data_source", "response", "ground_truth", "reason"),
    [
        ("openai/gsm8k", "600 + 600 = 1200\n#### 1,200", "1200", "correct"),
        ("math_dapo", "So it is small.\nAnswer: 34", 34, "correct"),
        ("aime2024", r"\boxed{25}", "025", "correct"),
        ("DigitalLearningGmbH/MATH-lighteval", r"\boxed{0.5}", [r"\frac{1}{2}"], "correct"),
        ("math/dev", r"\boxed{3}", '{"id": "a", "answer": ["2", "3"], "answer_list": "any"}', "correct"),
        ("math", r"\boxed{3}", {"answer": "4", "source": "a"}, "wrong_answer"),
        ("math", r"\boxed{3} or \boxed{4}", "4", "wrong_answer"),
        ("math", r"\boxed{\text{blue}}", "red", "undecided"),
        ("math", r"<think>\boxed{4}", "4", "unclosed_think"),
        ("math", "", "4", "no_answer"),
    ],
)
def test_math_reason(data_source, response, ground_truth, reason):
    result = compute_score(data_source, response, ground_truth)
    assert (result["reason"], result["acc"]) == (reason, reason == "correct")


@pytest.mark.parametrize("data_source", ["math_proofs", "mathlib", "maths_a", "aimed", "reasoning_gym", "my/gsm8k"])
def test_an_unrelated_data_source_has_no_task(data_source):
    assert find_task_spec(data_source) is None


@pytest.mark.parametrize(
    ("data_source", "ground_truth"),
    [("math", ["2", "3"]), ("math", {"inputs": ["1"]}), ("math", None), ("exact_match", ""), ("reasoning_gym/a", "1")],
)
def test_an_invalid_ground_truth_raises_for_an_empty_response(data_source, ground_truth):
    with pytest.raises(ValueError, match=r"ground.truth"):
        compute_score(data_source, "", ground_truth)


def score_square_root(number):
    return compute_score("math", f"\\boxed{{\\sqrt{{{number**2}}}}}", str(number - number % 2))["acc"]


def test_math_is_scored_from_threads_and_forked_processes():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(score_square_root, range(2, 22))) == [1, 0] * 10
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        assert list(pool.map(score_square_root, range(22, 62))) == [1, 0] * 20


def test_the_worker_starts_when_the_package_is_loaded_by_file_path(tmp_path):
    program = f"""
import importlib.util
spec = importlib.util.spec_from_file_location("custom_module_1", {reward_fns.__file__!r})
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
print(module.compute_score("math", "\\\\boxed{{1 + x}}", "x + 1")["acc"])
"""
    result = subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.strip() == "1.0", result.stderr


def test_every_task_has_the_same_result_keys_and_types():
    ground_truths = {
        "countdown": {"numbers": [3, 1], "target": 4},
        "math": "4",
        "exact_match": "4",
        "reasoning_gym/gcd": {"task": "gcd", "options": {}, "answer": "4", "metadata": {}},
    }
    results = [
        compute_score(data_source, response, ground_truth)
        for data_source, ground_truth in ground_truths.items()
        for response in ("", "<think>", "4", r"\boxed{5}", "<answer> </answer>")
    ]
    assert len({tuple((key, type(value)) for key, value in result.items()) for result in results}) == 1
