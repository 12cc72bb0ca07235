import json
import re
import shutil

import pyarrow.parquet as pq
import pytest

from data_builders.errors import UserError
from tests.verl_puzzles.prm.samples import TRIALS, make_rollouts, make_value_row, write_parquet, write_rollouts
from verl_puzzles.core.generation_config import GenerationConfig
from verl_puzzles.prm.options import Mode, Split
from verl_puzzles.prm.prompts import CONTEXT_HEADING, OMITTED, Mementos, PromptBuilder, Query, compute_length_cap
from verl_puzzles.prm.store import append_line
from verl_puzzles.training.value_rows import read_examples, read_notes

PROBLEMS = [make_rollouts(index) for index in range(8)]
FILES = ("train", "validation", "validation_unfiltered")
COLUMNS = (
    "messages: list<element: struct<role: string, content: string>>; enable_thinking: bool; id: string; "
    "source: string; sample_index: int64; step_idx: int64; num_steps: int64; label: string; correct: bool; "
    "loss_weight: double; reward: double"
)


@pytest.fixture
def rollouts(tmp_path, tiny_qwen3):
    """With the summaries that an earlier build would have left, so that no model starts."""
    directory = write_rollouts(tmp_path / "rollouts", PROBLEMS, tiny_qwen3)
    texts = [attempt.text for stored in PROBLEMS for attempt in stored.attempts]
    shard = directory.get_next_shard_path("mementos")
    for key, block in Mementos(texts, Split.LINES, GenerationConfig(str(tiny_qwen3), 48), {}).find_missing().items():
        append_line(shard, (key, f"about {block[:6]}"))
    return directory.root


def read_table(directory, mode, name):
    return pq.read_table(directory / mode / f"{name}.parquet")


def split_prompt(row):
    text, partial = row["messages"][0]["content"].split("\n\n# Partial solution\n")
    return text.partition(CONTEXT_HEADING)[2], partial.partition("\n\n# Verdict")[0]


def test_modes_differ_only_in_a_context_that_excludes_the_prefixs_attempt(tmp_path, run_prm, rollouts):
    out = tmp_path / "data"
    run_prm("build", rollouts, "--out", out, "--validation-share", 0.25)
    train, validation, unfiltered = (read_table(out, "none", name).to_pylist() for name in FILES)
    validation_ids = {row["id"] for row in unfiltered}
    assert (len(validation_ids), len(unfiltered)) == (2, 2 * 6 * 4)
    assert not validation_ids & {row["id"] for row in train}
    assert validation == [row for row in unfiltered if row["reward"] not in (0, 1)]
    assert {(row["id"], row["sample_index"], row["step_idx"]): row["reward"] for row in train + validation} == {
        (stored.id, index, prefix.step_idx): prefix.successes / TRIALS
        for stored in PROBLEMS
        for index, attempt in enumerate(stored.attempts)
        for prefix in attempt.prefixes
        if 1 <= prefix.successes <= 9
    }

    for mode in Mode:
        for name in FILES:
            mode_table = read_table(out, mode, name)
            assert "; ".join(f"{field.name}: {field.type}" for field in mode_table.schema) == COLUMNS
            assert mode_table.drop_columns("messages") == read_table(out, "none", name).drop_columns("messages")
        for row in read_table(out, mode, "train").to_pylist():
            context, partial = split_prompt(row)
            attempt = PROBLEMS[int(row["id"][-1])].attempts[row["sample_index"]]
            assert partial == ("\n".join(attempt.text.split("\n")[: row["step_idx"]]) or "(nothing yet)")
            assert (row["messages"][1], row["correct"]) == (
                {"role": "assistant", "content": "yes"},
                row["reward"] >= 0.5,
            )
            shown = set(map(int, re.findall(r"p\da(\d)", context)))
            assert len(shown) == (0 if mode == "none" else 4)
            assert row["sample_index"] not in shown
            steps = {"none": "", "full_cot": "0123", "memento": "0"}.get(mode, "3")
            assert set(re.findall(r"a\ds(\d)", context)) == set(steps)
            marks = re.findall(r"\((\w*correct)\)\np\da(\d)", context)
            assert len(marks) == (4 if mode == "solution_label" else 0)
            assert all((mark == "correct") == (int(index) % 2 == 0) for mark, index in marks)

    manifest = json.loads((out / "manifest.json").read_text())
    assert sum(entry["prefixes"] for entry in manifest["histogram"]) == 8 * 6 * 4
    assert f"| `train.parquet` | 6 | {len(train)} |" in (out / "README.md").read_text()
    assert read_notes(out / "none" / "validation.parquet")["pass_rates"] == dict.fromkeys(validation_ids, [0.5] * 6)


def test_a_second_build_changes_nothing_without_overwrite(tmp_path, run_prm, rollouts):
    command = ["build", rollouts, "--out", tmp_path / "data", "--mode", "none"]
    run_prm(*command)
    first = (tmp_path / "data" / "manifest.json").read_bytes()
    assert "already contains" in run_prm(*command)
    with pytest.raises(UserError, match=r"seed \(0 against 1\)"):
        run_prm(*command, "--seed", 1)
    with pytest.raises(UserError, match="a prefix is never truncated"):
        run_prm(*command, "--max-length", 100, "--overwrite")
    run_prm(*command, "--overwrite")
    assert (tmp_path / "data" / "manifest.json").read_bytes() == first
    (tmp_path / "data" / "mine.txt").touch()
    with pytest.raises(UserError, match=r"would delete .*mine\.txt"):
        run_prm(*command, "--overwrite")
    with pytest.raises(UserError, match="something other than value data"):
        run_prm("build", rollouts, "--out", tmp_path, "--overwrite")


def test_a_model_changed_in_place_invalidates_the_datasets_and_the_summaries(tmp_path, run_prm, tiny_qwen3):
    model = shutil.copytree(tiny_qwen3, tmp_path / "model")
    command = [
        "build",
        write_rollouts(tmp_path / "r", PROBLEMS, model).root,
        "--out",
        tmp_path / "data",
        "--mode",
        "none",
    ]
    run_prm(*command)
    summaries = Mementos(["text"], Split.LINES, GenerationConfig(str(model), 48), {}).find_missing()
    assert not Mementos(["text"], Split.LINES, GenerationConfig(str(model), 48), summaries).find_missing()
    with (model / "tokenizer.json").open("a") as file:
        file.write("\n")
    with pytest.raises(UserError, match="tokenizer_identity"):
        run_prm(*command)
    assert Mementos(["text"], Split.LINES, GenerationConfig(str(model), 48), summaries).find_missing()


def test_values_that_are_all_0_or_1_are_rejected(tmp_path, run_prm, tiny_qwen3):
    certain = [make_rollouts(index) for index in range(3)]
    for prefix in (prefix for stored in certain for attempt in stored.attempts for prefix in attempt.prefixes):
        prefix.successes = 0
    with pytest.raises(UserError, match="solves only sometimes"):
        run_prm("build", write_rollouts(tmp_path / "r", certain, tiny_qwen3).root, "--out", tmp_path / "data")


def test_every_budget_keeps_the_prefix_and_is_nearly_used(tokenizer):
    long_problem = make_rollouts(0, words=60)
    long_problem.attempts[2].text = "short ñ"
    long_problem.attempts[3].text = "数学" * 400
    query = Query(0, long_problem.attempts[0].prefixes[1].characters)
    for budget in range(850, 3000, 43):
        (prompt,) = PromptBuilder(tokenizer, budget, Split.LINES, {}).build_prompts(
            long_problem, [query], Mode.FULL_COT
        )
        rendered = tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": "yes"}], tokenize=False)
        length, (context, partial) = len(tokenizer(rendered)["input_ids"]), split_prompt({"messages": prompt})
        assert length <= budget
        assert partial == long_problem.attempts[0].text.split("\n")[0]
        assert budget < 1400 or (length > budget - 30 and "short ñ" in context and "�" not in context)
    head, middle, tail = context.split("## Attempt ")[1].split(OMITTED)
    assert (head.startswith("1\np0a1s0"), "p0a1s2" in middle, tail.strip().endswith("end3")) == (True, True, True)


def test_length_cap_redistributes_the_unused_budget():
    assert [compute_length_cap([10, 500, 80], room) for room in (15, 110, 300, 999)] == [5, 50, 210, 500]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": 1.5}, r"row 2: .*reward"),
        ({"reward": float("nan")}, r"row 2: .*reward"),
        ({"reward": None}, r"row 2: .*reward"),
        ({"loss_weight": -1.0}, r"row 2: .*loss_weight"),
        ({"messages": [{"role": "user", "content": "?"}] * 2}, "row 2: the last message"),
        (make_value_row("b", "x" * 100, 0.5), "row 2, has 120 tokens"),
    ],
)
def test_bad_value_rows_are_rejected(tmp_path, tokenizer, change, message):
    row = make_value_row("a", "Right?", 0.5)
    with pytest.raises(UserError, match=message):
        read_examples(write_parquet(tmp_path / "a.parquet", [row, row | change]), tokenizer, 100)
