import json
import random
import subprocess
import sys
from itertools import combinations

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders.rows import read_rows, write_table
from data_builders.task import get_task
from tests.verl_puzzles.evaluation.runs import read_summary
from verl_puzzles.evaluation.directory import EvaluationDirectory
from verl_puzzles.evaluation.metrics import compute_pass_at_k


def test_pass_at_k_is_the_fraction_of_subsets_with_a_correct_answer():
    for correct in range(7):
        for k in range(1, 7):
            subsets = list(combinations([True] * correct + [False] * (6 - correct), k))
            assert compute_pass_at_k(6, correct, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_metrics_of_known_answers(make_data, make_answers, score_lines):
    data = make_data()
    styles = ["right", "no idea", "right", "<answer>1 + 1</answer>"]
    directory = score_lines("out", data, make_answers(data, lambda _: styles), "--reward-option", "profile=shaped")
    summary = read_summary(directory)
    assert summary["accuracy"] == 0.5
    assert summary["mean_score"] == pytest.approx((2 * 2.85 + 0.35) / 4)
    assert summary["pass_at_k"] == pytest.approx({"1": 0.5, "2": 5 / 6, "3": 1, "4": 1})
    assert summary["accuracy_well_formed"] == pytest.approx(2 / 3)
    rates = {"format_ok": 0.75, "parsed": 0.75, "right_inputs": 0.5, "acc_reference": 0.5, "truncated": None}
    assert summary["rates"] == rates
    assert summary["reasons"] == {"correct": 0.5, "no_answer": 0.25, "wrong_numbers": 0.25}
    assert sum(group["problems"] for group in summary["by"]["difficulty"].values()) == 40
    last = EvaluationDirectory(directory).read().records[-1]
    assert (last.sample, last.value, last.reason, last.completion) == (3, "2", "wrong_numbers", styles[-1])


def test_order_does_not_matter_and_k_stops_at_the_fewest_samples(make_data, make_answers, score_lines):
    data, rng = make_data(), random.Random(0)
    lines = make_answers(data, lambda index: rng.choices(["right", "wrong", "sum", ""], k=2 + index % 5))
    summaries = [read_summary(score_lines(name, data, rng.sample(lines, len(lines)))) for name in "ab"]
    for summary in summaries:
        del summary["settings"]["completions"], summary["completions_file"], summary["records_sha256"]
    assert summaries[0] == summaries[1]
    assert list(summaries[0]["pass_at_k"]) == ["1", "2"]


def test_token_counts_and_truncation_are_kept_when_given(make_data, make_answers, score_lines):
    data = make_data()
    lines = make_answers(data, lambda _: ["right"])
    for index, line in enumerate(lines):
        line |= {"tokens": 16 if index < 10 else 8, "finish_reason": "length" if index < 10 else "stop"}
    summary = read_summary(score_lines("out", data, lines))
    assert (summary["rates"]["truncated"], summary["lengths"]["tokens"]["mean"]) == (0.25, 10)


def test_a_model_that_always_adds_equals_the_best_pattern_baseline(make_data, make_answers, score_lines):
    data = make_data(sums=30)
    summary = read_summary(score_lines("out", data, make_answers(data, lambda _: ["sum"])))
    assert summary["accuracy"] == summary["floors"]["best_template"] == 0.75
    assert summary["concentration"]["top_template_share"] == 1
    assert summary["concentration"]["top_templates"] == summary["floors"]["best_templates"]
    # Of the 192 well-formed expressions, 12 spell a + b + c and 2 spell c * b - a.
    assert summary["floors"]["random_guess"] == pytest.approx((30 * 12 + 10 * 2) / 192 / 40)


def test_knights_and_knaves_gets_a_baseline_for_each_size(tmp_path, cli, score_lines):
    pytest.importorskip("reasoning_gym")
    sizes = ["--n-people", "3,4", "--train-per-n", 1, "--eval-per-n", 20]
    cli("data", "knights-knaves", "--out", tmp_path, *sizes, "--workers", 1)
    rows = read_rows(tmp_path / "eval.parquet")
    lines = [
        {"id": row.id, "completion": get_task(row.data_source).get_reference_completion(row.truth)} for row in rows
    ]
    summary = read_summary(score_lines("out", tmp_path / "eval.parquet", lines))
    solutions = [tuple(row.truth["solution"]) for row in rows]
    best = [max(solutions.count(one) for one in solutions if len(one) == size) for size in (3, 4)]
    assert summary["accuracy"] == 1
    assert summary["floors"]["best_template"] == pytest.approx(sum(best) / 40)
    assert {size: group["floors"]["random_guess"] for size, group in summary["by"]["size"].items()} == {
        "3": 1 / 8,
        "4": 1 / 16,
    }


def test_a_repeated_row_counts_once(make_data, make_answers, score_lines):
    data = make_data()
    lines = make_answers(data, lambda _: ["right"])
    write_table(data, pa.concat_tables([pq.read_table(data)] * 2))
    assert read_summary(score_lines("out", data, lines))["problems"] == 40


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [*lines, '{"id": "\\u001b[2Jstranger", "completion": ""}'], r"'\x1b[2Jstranger'"),
        (lambda lines: lines[1:], "'cd3:3-11-72=86'"),
        (lambda lines: [], "and 35 more"),
        (
            lambda lines: [*lines[:2], '{"id": "x", "response": ""}'],
            "line 3: Object missing required field `completion`",
        ),
        (lambda lines: ['{"id": "x", "completion": null}'], "line 1: Expected `str`, got `null`"),
        (lambda lines: [*lines, lines[0][:30]], "line 41"),
    ],
)
def test_invalid_completions_are_rejected_by_name(tmp_path, cli, make_data, make_answers, change, message):
    data, completions = make_data(), tmp_path / "completions.jsonl"
    completions.write_text("\n".join(change(list(map(json.dumps, make_answers(data, lambda _: ["right"]))))))
    assert message in cli("score", "--data", data, "--completions", completions, "--out", tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()


def test_a_file_saved_on_windows_scores_the_same(tmp_path, cli, make_data, make_answers):
    data, completions = make_data(), tmp_path / "completions.jsonl"
    lines = [json.dumps(line, ensure_ascii=False) for line in make_answers(data, lambda _: ["right", "a\u2028b"])]
    completions.write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    cli("score", "--data", data, "--completions", completions, "--out", tmp_path / "out")
    assert read_summary(tmp_path / "out")["accuracy"] == 0.5


def test_a_finished_evaluation_is_replaced_only_on_request(tmp_path, cli, make_data, make_answers, score_lines):
    data = make_data()
    directory = score_lines("right", data, make_answers(data, lambda _: ["right"]))
    score_lines("wrong", data, make_answers(data, lambda _: ["wrong"]))
    command = ["score", "--data", data, "--out", directory, "--completions"]
    assert "Already evaluated" in cli(*command, tmp_path / "right.jsonl")
    assert "--overwrite" in cli(*command, tmp_path / "wrong.jsonl", status=2)
    with EvaluationDirectory(directory).lock():
        assert "Another evaluation" in cli(*command, tmp_path / "wrong.jsonl", "--overwrite", status=2)
    assert read_summary(directory)["accuracy"] == 1
    cli(*command, tmp_path / "wrong.jsonl", "--overwrite")
    assert read_summary(directory)["accuracy"] == 0


def test_score_imports_no_model_library(tmp_path, make_data, make_answers, score_lines):
    data = make_data()
    score_lines("first", data, make_answers(data, lambda _: ["right"]))
    options = ["--data", data, "--completions", tmp_path / "first.jsonl", "--out", tmp_path / "second"]
    command = [sys.executable, "-X", "importtime", "-m", "verl_puzzles", "score", *options]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "pyarrow" in imported
    assert not imported & {"torch", "transformers", "vllm", "matplotlib"}


@pytest.mark.parametrize("name", ["summary.json", "records.jsonl", "unfinished.json", "unfinished.jsonl"])
def test_a_users_file_is_replaced_only_on_request(tmp_path, cli, make_data, make_answers, score_lines, name):
    data, output_directory = make_data(count=2), tmp_path / "out"
    score_lines("first", data, make_answers(data, lambda _: ["right"]))
    output_directory.mkdir()
    (output_directory / name).write_text('{"mine": 1}')
    command = ["score", "--data", data, "--completions", tmp_path / "first.jsonl", "--out", output_directory]
    for rejected in (command, ["eval", "--model", "a/model", "--data", data, "--out", output_directory]):
        message = cli(*rejected, status=2)
        assert name in message
        assert "--overwrite" in message
    assert (output_directory / name).read_text() == '{"mine": 1}'
    cli(*command, "--overwrite")
    assert read_summary(output_directory)["accuracy"] == 1


def test_sampling_a_solved_problem_more_often_does_not_raise_accuracy(make_data, make_answers, score_lines):
    data = make_data(count=4)
    summary = read_summary(
        score_lines("out", data, make_answers(data, lambda index: ["wrong"] if index else ["right"] * 7))
    )
    assert summary["accuracy"] == summary["mean_score"] == summary["reasons"]["correct"] == 0.25


def test_lenient_accuracy_is_shown_when_it_differs(tmp_path, cli, make_data, make_answers, score_lines):
    data = make_data(count=4)
    lines = make_answers(data, lambda _: ["right", "right", "wrong", "wrong"])
    assert "accuracy, lenient" not in cli(
        "score",
        "--data",
        data,
        "--completions",
        score_lines("a", data, lines) / "records.jsonl",
        "--out",
        tmp_path / "b",
    )
    for line in lines[::2]:
        line["completion"] = line["completion"].replace("<answer>", "<answer>$").replace("</", "$</")
    summary = read_summary(score_lines("c", data, lines))
    assert (summary["accuracy"], summary["accuracy_lenient"]) == (0.25, 0.5)
    assert "accuracy, lenient" in cli(
        "score", "--data", data, "--completions", tmp_path / "c.jsonl", "--out", tmp_path / "c"
    )
