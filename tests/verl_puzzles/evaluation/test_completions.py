import json
import tracemalloc

import pytest

from data_builders.errors import UserError
from data_builders.rows import make_table, read_rows, write_table
from tests.verl_puzzles.evaluation.runs import read_summary
from verl_puzzles.evaluation.completions import read_completions
from verl_puzzles.evaluation.problems import ProblemSet


@pytest.fixture
def parse_lines(tmp_path):
    def read_lines(data, lines):
        file = tmp_path / "completions.jsonl"
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return read_completions(file, ProblemSet.read(data))

    return read_lines


def write_rows(path, data_source, ids, truths):
    prompts = [[{"role": "user", "content": f"Solve {truth}"}] for truth in truths]
    columns = {"prompts": prompts, "ground_truths": list(map(json.dumps, truths)), "ids": ids}
    write_table(path, make_table(data_source=data_source, ability="", split="test", extra={}, **columns))
    return path


def make_knights_truth(first, second):
    return {
        "statements": [["and", ["lying", 0], ["lying", 1]], ["lying", 0]],
        "names": [first, second],
        "knight_knave_terms": {"knight": "knight", "knave": "knave"},
        "answer": f"{first} is a knave, and {second} is a knight.",
    }


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        *((reason, "length") for reason in ("max_tokens", "LENGTH", "FinishReason.MAX_TOKENS", {"type": "length"})),
        *((reason, "stop") for reason in ("end_turn", "STOP", "eos_token")),
        ("content_filter", "content_filter"),
        (None, None),
    ],
)
def test_finish_reasons_are_normalized(make_data, parse_lines, given, expected):
    data = make_data(count=1)
    (answer,) = parse_lines(
        data, [{"id": read_rows(data)[0].id, "completion": "", "finish_reason": given, "tokens": 12.0}]
    ).answers
    assert (answer.finish_reason, repr(answer.tokens)) == (expected, "12")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"completion": "\ud83d"}, "surrogates"),
        ({"finish_reason": "ran_out"}, "unknown finish_reason 'ran_out'"),
        *(({"tokens": tokens}, "`tokens` must be an integer") for tokens in (10**400, 1e300, 1.5, -1)),
        ({"numbers": [1, 2, 3], "target": 6}, "not that of the id"),
        ({"id": None, "numbers": [1, 2, 3], "target": 6}, "no `id`"),
    ],
)
def test_an_invalid_field_is_rejected_by_line(make_data, parse_lines, fields, message):
    data = make_data(count=1)
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        parse_lines(data, [{"id": read_rows(data)[0].id, "completion": ""} | fields])


def test_a_huge_line_is_rejected_without_reading_it(tmp_path, make_data):
    file, problems = tmp_path / "huge.jsonl", ProblemSet.read(make_data(count=1))
    with file.open("wb") as sparse:
        sparse.truncate(500 << 20)
    tracemalloc.start()
    with pytest.raises(UserError, match="line 1: longer than the limit of 16 MiB"):
        read_completions(file, problems)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50 << 20


@pytest.mark.parametrize(
    "identify",
    [
        lambda row: {"numbers": row.truth["numbers"][::-1], "target": row.truth["target"]},
        lambda row: {"id": 7, "nums": row.truth["numbers"], "target": float(row.truth["target"])},
        lambda row: {"ground_truth": row.truth},
        lambda row: {"reward_model": {"ground_truth": row.ground_truth}},
        lambda row: {"extra_info": {"id": row.id}},
        lambda row: {"prompt": row.prompt},
        lambda row: {"prompt": row.prompt[-1]["content"]},
    ],
)
def test_a_line_may_carry_its_puzzle_instead_of_an_id(make_data, parse_lines, identify):
    data = make_data(count=3)
    answers = parse_lines(data, [identify(row) | {"completion": row.id} for row in reversed(read_rows(data))]).answers
    assert [(answer.id, answer.completion) for answer in answers] == [(row.id, row.id) for row in read_rows(data)]


def test_a_verl_dump_may_cover_other_files_and_a_subset(make_data, parse_lines):
    data = make_data(count=5)
    rows = read_rows(data)[:3] + read_rows(make_data("other", count=2, start=90))
    completions = parse_lines(data, [{"input": "", "output": "", "gts": row.ground_truth, "step": 0} for row in rows])
    assert list(completions.problems.by_id) == [row.id for row in rows[:3]]
    assert [note.split(" ")[:3] for note in completions.notes] == [
        ["2", "completions", "answer"],
        ["verl", "sampled", "3"],
    ]
    with pytest.raises(UserError, match="no completion for some problems"):
        parse_lines(data, [{"completion": "", "gts": row.ground_truth} for row in rows[:3]])


def test_a_reordered_puzzle_is_one_problem(tmp_path, score_lines):
    truths = [{"numbers": numbers, "target": 26} for numbers in ([4, 5, 6], [6, 4, 5], [1, 2, 3])]
    data = write_rows(tmp_path / "a.parquet", "countdown", ["x", "x"], truths[:2])
    summary = read_summary(score_lines("out", data, [{"id": "x", "completion": "<answer>4 * 5 + 6</answer>"}]))
    assert (summary["problems"], summary["accuracy"]) == (1, 1)
    with pytest.raises(UserError, match="different puzzle also has the id 'x'"):
        ProblemSet.read(write_rows(data, "countdown", ["x", "x"], truths[1:]))


def test_completions_are_distributed_over_copies_with_different_ids(tmp_path, parse_lines):
    truth = {"numbers": [4, 5, 6], "target": 26}
    data = write_rows(tmp_path / "a.parquet", "countdown", ["x", "y"], [truth] * 2)
    assert [answer.id for answer in parse_lines(data, [truth | {"completion": ""}] * 4).answers] == list("xxyy")


def test_each_set_of_names_is_scored_against_its_own_row(tmp_path, cli, score_lines):
    truths = [make_knights_truth("Ann", "Bob"), make_knights_truth("Cy", "Di")]
    data = write_rows(tmp_path / "a.parquet", "knights_and_knaves", ["x", "x"], truths)
    answers = [truths[0]["answer"], truths[1]["answer"], make_knights_truth("Di", "Cy")["answer"]]
    summary = read_summary(
        score_lines("out", data, [{"id": "x", "completion": f"\\boxed{{{each}}}"} for each in answers])
    )
    assert summary["reasons"] == {"correct": 2 / 3, "wrong_roles": 1 / 3}


def test_swapped_names_need_the_prompt(tmp_path, cli, score_lines):
    truths = [make_knights_truth("Ann", "Bob"), make_knights_truth("Bob", "Ann")]
    data = write_rows(tmp_path / "a.parquet", "knights_and_knaves", ["x", "x"], truths)
    line = {"id": "x", "completion": f"\\boxed{{{truths[0]['answer']}}}"}
    output_directory = score_lines("out", data, [line | {"prompt": row.prompt} for row in read_rows(data)])
    records = [json.loads(text) for text in (output_directory / "records.jsonl").read_text().splitlines()]
    assert [record["acc"] for record in records] == [1, 0]
    assert read_summary(score_lines("again", data, records))["accuracy"] == 0.5
    (tmp_path / "bare.jsonl").write_text(json.dumps(line))
    command = ["score", "--data", data, "--completions", tmp_path / "bare.jsonl", "--out", tmp_path / "bare"]
    assert '"prompt"' in cli(*command, status=2)


def test_values_as_python_and_spreadsheets_write_them(make_data, parse_lines):
    data = make_data(count=1)
    line = {"id": read_rows(data)[0].id, "completion": "", "logprobs": [float("-inf")]}
    answers = parse_lines(data, [line | {"tokens": tokens} for tokens in ("12", float("nan"))]).answers
    assert [answer.tokens for answer in answers] == [12, None]
