import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders import rows
from data_builders.errors import UserError
from tests.verl_puzzles.prm.samples import make_verl_row, write_parquet
from verl_puzzles.core.generation_config import GenerationConfig
from verl_puzzles.inference.engine import Completion
from verl_puzzles.inference.prompting import PromptTokenizer
from verl_puzzles.prm.few_shot import EXAMPLES, create_few_shot_prompt
from verl_puzzles.prm.grading import Grade, Grader
from verl_puzzles.prm.options import AnswerList, PrefixConfig, Split
from verl_puzzles.prm.problems import MAX_TEXT_CHARACTERS, Problem, get_statement, read_problems
from verl_puzzles.prm.rollouts import RolloutSampler


@pytest.fixture
def grader(checker):
    return Grader({}, checker)


def make_math_problem(answer):
    return Problem("id", "polaris", [], answer)


@pytest.mark.parametrize(
    ("reference", "response", "finish_reason", "grade"),
    [
        ("\\frac{1}{2}", "So \\boxed{0.5}.", "stop", Grade(True)),
        ("$2\\sqrt{2}$", "\\boxed{3}, no, \\boxed{\\sqrt{8}}", "stop", Grade(True)),
        ("7", "\\boxed{8}", "stop", Grade(False)),
        ("7", "The answer is 7.", "stop", Grade(True)),
        ("7", "Let us try 7", "length", Grade(False)),
        ("7", "\\boxed{7}</think>It is \\boxed{8}", "stop", Grade(False)),
        ("7", "It is \\boxed{seven}.", "stop", Grade(False, "\\boxed{seven}")),
        (["7", "-7"], "\\boxed{-7}", "stop", Grade(True)),
        # No answer, so nothing that a judge model could accept
        ("7", "It is seven.", "stop", Grade(False)),
        ("7", "<think>\\boxed{seven}", "length", Grade(False)),
        ("7", "", "stop", Grade(False)),
    ],
)
def test_math_grading(grader, reference, response, finish_reason, grade):
    assert grader.grade(make_math_problem(reference), response, finish_reason) == grade


@pytest.mark.parametrize(
    ("prompt", "prefix", "continuation", "expected"),
    [
        ("Q", "<think>So\n", "\\boxed{7}", 0),
        ("Q", "<think>So\n", "</think>\\boxed{7}", 1),
        ("Q<think>\n", "So\n", "\\boxed{7}", 0),
        ("Q<think>\n", "So\n", "</think>\\boxed{7}", 1),
        ("Use <think> tags. Q", "So\n", "\\boxed{7}", 1),
        ("Q", "\\boxed{7}\n", "That is wrong.", 0),
    ],
)
def test_a_continuation_is_graded_with_its_prefix_and_prompt(grader, tokenizer, prompt, prefix, continuation, expected):
    def make_completion(text):
        return Completion(text=text, token_ids=tokenizer(text)["input_ids"], finish_reason="stop", cached_tokens=0)

    prompt_tokenizer = PromptTokenizer(GenerationConfig("model", 99), tokenizer, None, None, "")
    prompts = {"id": tokenizer(prompt)["input_ids"]}
    sampler = RolloutSampler(
        None, prompt_tokenizer, prompts, grader, None, PrefixConfig(Split.LINES, 1, 1), False, False
    )
    problem = Problem("id", "polaris", [{"role": "user", "content": prompt}], "7")
    _, branch = sampler._create_branches(problem, [make_completion(prefix + continuation)])
    sampler._record_continuation(branch, make_completion(continuation))
    assert (branch.prefixes[0].successes, branch.result.attempts[0].correct) == (expected, expected)


def test_a_runs_custom_reward_grades_its_puzzles(tmp_path):
    reward_file = tmp_path / "reward.py"
    reward_file.write_text(
        "def score(data_source, solution_str, ground_truth, extra_info, suffix):\n"
        "    return {'score': 0.5, 'acc': solution_str == extra_info['word'] + suffix}\n"
    )
    grader = Grader.from_generation_config(
        GenerationConfig("m", 9, reward_options={"suffix": "!"}, reward_path=str(reward_file), reward_name="score")
    )
    row = make_verl_row("countdown", "Make 3", '{"numbers": [1, 2], "target": 3}') | {"extra_info": {"word": "yes"}}
    (problem,) = read_problems(write_parquet(tmp_path / "a.parquet", [row]))
    assert [grader.grade(problem, text).correct for text in ("yes!", "<answer>1+2</answer>")] == [True, False]


@pytest.mark.parametrize(
    ("ground_truth", "expected"),
    [
        (["31"], "31"),
        ([31, 31], "31"),
        ('["31"]', "31"),
        ("['31']", "31"),
        ({"answer": "31", "solution": "Add them."}, "31"),
        ({"target": ["31"]}, "31"),
        ("30 + 1 = 31\n#### 31", "31"),
        ("[1, 2]", "[1, 2]"),
        (31.0, "31"),
        (0.1 + 0.2, "0.3"),
        (4e-9, "4e-09"),
    ],
)
def test_ground_truth_formats(tmp_path, ground_truth, expected):
    (problem,) = read_problems(write_parquet(tmp_path / "a.parquet", [make_verl_row("math", "?", ground_truth)]))
    assert problem.ground_truth == expected


def test_a_list_of_several_answers_needs_answer_list(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [make_verl_row("math", "?", ["2", "3"])])
    with pytest.raises(UserError, match=r"row 1: .*--answer-list any"):
        read_problems(path)
    assert [read_problems(path, answer_list)[0].ground_truth for answer_list in AnswerList] == [["2", "3"], "2, 3"]


@pytest.mark.parametrize("answer", ["2,5", "1.234,5", "(3)", "3-"])
def test_an_ambiguous_spreadsheet_number_is_rejected(tmp_path, answer):
    (tmp_path / "a.csv").write_text(f"Problem;Answer\nA?;1,250\nB?;2, 5\nC?;{answer}\n")
    with pytest.raises(UserError, match=r"row 3 .* is ambiguous"):
        read_problems(tmp_path / "a.csv")


def test_a_float32_answer_keeps_its_decimal_value(tmp_path):
    pq.write_table(pa.table({"question": ["?"], "answer": pa.array([0.1], pa.float32())}), tmp_path / "a.parquet")
    assert read_problems(tmp_path / "a.parquet")[0].ground_truth == "0.1"


def test_puzzles_and_math_share_a_file_and_repeats_count_once(tmp_path, grader):
    truth = json.dumps({"id": "cd", "numbers": [1, 2], "target": 3})
    records = [make_verl_row("countdown", "Make 3", truth), *[make_verl_row("dapo", "1+1?", "2")] * 2]
    puzzle, question = read_problems(write_parquet(tmp_path / "a.parquet", records))
    assert (puzzle.id, len(question.id), get_statement(question.prompt)) == ("cd", 16, "1+1?")
    assert [grader.grade(puzzle, f"<answer>{text}</answer>").correct for text in ("1+2", "2-1")] == [True, False]
    assert grader.grade(question, "\\boxed{2.0}").correct


def test_a_table_of_problems_and_answers_reads_identically_in_both_formats(tmp_path):
    record = {"problem": "What is π?", "answer": "\\pi", "difficulty": "1/8"}
    (tmp_path / "polaris.jsonl").write_text(json.dumps(record) + "\r\n\r\n", encoding="utf-8-sig")
    (problem,) = read_problems(tmp_path / "polaris.jsonl")
    assert (problem.source, problem.ground_truth) == ("polaris", "\\pi")
    assert read_problems(write_parquet(tmp_path / "polaris.parquet", [record])) == [problem]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([make_verl_row("code", "Sort", '{"inputs": []}')], "row 1: .* not a math answer"),
        ([make_verl_row("m", "1+1?", "2"), make_verl_row("m", "1+1?", "3")], "row 2: .* another answer"),
        ([{"problem": "1+1?", "answer": None}], "needs a `problem` and an `answer`"),
        ([{"problem": "1+1?", "answer": float("nan")}], "row 1: .* not a math answer"),
        ([make_verl_row("logic", "Who?", {"answer": "Ann", "names": ["Ann"]})], "row 1: .* not a math answer"),
        ([{"problem": "1+1?", "answer": "9" * 4000}], "row 1: the answer has 4,000 characters"),
        ([{"problem": "?" * (MAX_TEXT_CHARACTERS + 1), "answer": "2"}], "row 1: the problem has more than"),
        ([{"text": "hello"}], "not a verl parquet"),
    ],
)
def test_bad_problems_are_rejected(tmp_path, records, message):
    with pytest.raises(UserError, match=message):
        read_problems(write_parquet(tmp_path / "a.parquet", records))


def test_few_shot_keeps_the_ground_truth_and_shows_answers_that_the_verifier_reads(tmp_path, run_prm, grader):
    terms = {"knight": "knight", "knave": "knave", "a_knight": "a sage", "a_knave": "a fool"}
    answers = [turn["content"] for turn in create_few_shot_prompt("", [], "", "") if turn["role"] == "assistant"]
    for (_, roles), answer in zip(EXAMPLES, answers, strict=True):
        truth = {
            "names": list(roles),
            "knight_knave_terms": terms,
            "answer": ", ".join(map(" is ".join, roles.items())),
        }
        assert grader.grade(Problem("id", "knights_and_knaves", [], truth), answer).correct

    truth["question"] = "An island. You meet 2 inhabitants: Kim, and Max. Kim said it. Max too. So who is a sage?"
    source = write_parquet(tmp_path / "in.parquet", [make_verl_row("knights_and_knaves", "long", json.dumps(truth))])
    run_prm("few-shot", source, "--out", tmp_path / "out.parquet")
    (row,) = rows.read_rows(tmp_path / "out.parquet")
    assert row.truth == truth
    assert get_statement(row.prompt) == "Puzzle: Kim said it. Max too.\nWho is a sage and who is a fool: Kim, Max?"

    command, output_file = ["few-shot", source, "--out", tmp_path / "out.parquet"], tmp_path / "out.parquet"
    pq.write_table(pq.read_table(output_file), output_file, compression="gzip")
    stored_bytes = output_file.read_bytes()
    run_prm(*command)
    assert output_file.read_bytes() == stored_bytes
    write_parquet(source, [make_verl_row("knights_and_knaves", "long", json.dumps(truth | {"id": "changed"}))])
    with pytest.raises(UserError, match="--overwrite"):
        run_prm(*command)
    run_prm(*command, "--overwrite")
    assert rows.read_rows(output_file)[0].id == "changed"
