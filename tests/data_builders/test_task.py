"""Loading tasks, and rows whose `data_source` has no registered task, or a task without a builder."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders.errors import UserError
from data_builders.leaks import find_leaks
from data_builders.rows import read_rows
from data_builders.task import DEFAULT_TASK, get_task, load_task
from reward_fns import TaskSpec
from tests.data_builders.tables import run_data, write_countdown_file, write_external_file


def write_questions(path, questions, data_source="riddles", system=None):
    prefix = [{"role": "system", "content": system}] if system else []
    records = [
        {
            "data_source": data_source,
            "prompt": [*prefix, {"role": "user", "content": question}],
            "reward_model": {"ground_truth": "yes"},
        }
        for question in questions
    ]
    pq.write_table(pa.Table.from_pylist(records), path)
    return path


def read_questions(path):
    return [row.prompt[-1]["content"] for row in read_rows(path)]


def test_a_spec_without_a_builder_and_an_unregistered_source_get_the_default_task():
    assert load_task(TaskSpec("sums", "sums", print)) is get_task("riddles") is DEFAULT_TASK
    assert DEFAULT_TASK.get_reference_completion({}) is DEFAULT_TASK.get_importer() is None
    assert DEFAULT_TASK.get_groups({"value": 1}, {}) == {"size": "all", "difficulty": "all"}


@pytest.mark.parametrize("builder", ["absent_module:TASK", "json:TASK", "json:loads", "not a name"])
def test_an_invalid_builder_is_named(builder):
    with pytest.raises(UserError, match=builder):
        load_task(TaskSpec("sums", "sums", print, builder=builder))


@pytest.mark.parametrize(
    ("stored", "truth"),
    [
        ("Paris", {"value": "Paris"}),
        ("42", {"value": "42"}),
        (["a", "b"], {"value": ["a", "b"]}),
        ({"city": "Paris"}, {"city": "Paris"}),
        ('{"city": "Paris"}', {"city": "Paris"}),
    ],
)
def test_any_ground_truth_is_read_and_shown(tmp_path, capsys, stored, truth):
    file = write_external_file(tmp_path / "a.parquet", "riddles", [stored])
    (row,) = read_rows(file)
    assert (row.ground_truth, row.truth) == (stored, truth)
    status, output, _ = run_data(capsys, "show", file)
    assert status == 0
    assert output.split("--- answer ---")[1].strip() in (str(stored), str(stored).replace("'", '"'))


def test_the_id_is_extra_infos_or_depends_only_on_the_prompt_and_the_ground_truth(tmp_path):
    first, second, third = read_rows(write_external_file(tmp_path / "a.parquet", "riddles", ["a", "b", "a"]))
    assert first.id == third.id != second.id
    assert len({row.id for row in read_rows(write_questions(tmp_path / "b.parquet", ["One?", "Two?"]))}) == 2
    assert read_rows(write_external_file(tmp_path / "c.parquet", "riddles", ["a"], extra_info={"id": 0}))[0].id == "0"


def test_normalized_prompts_leak_across_sources_and_equal_answers_do_not(tmp_path, capsys):
    train = write_questions(tmp_path / "train.parquet", ["One?", "Is Zo\u00eb here?"], system="Be brief.")
    test = write_questions(tmp_path / "test.parquet", [" is  zoe\u0308\nhere?", "Two?"], "quiz")
    (leak,) = find_leaks([train], [test])
    assert (leak.kind, leak.rows_a, leak.rows_b) == ("prompt", (2,), (1,))
    status, output, _ = run_data(capsys, "check", train, test)
    assert status == 1
    assert "share 1 prompt," in output and "by prompt only, because the data_source 'quiz'" in output
    assert run_data(capsys, "dedupe", train, "--against", test, "--out", tmp_path / "out")[0] == 0
    assert read_questions(tmp_path / "out/train.parquet") == ["One?"]


def test_a_registered_tasks_prompt_leaks_into_an_unregistered_source(tmp_path):
    train = write_countdown_file(tmp_path / "train.parquet", [([1, 2], 3), ([3, 4], 7)])
    (leak,) = find_leaks([train], [write_questions(tmp_path / "test.parquet", read_questions(train)[1:])])
    assert leak.example == (2, 1)


def test_split_groups_equal_prompts_and_keeps_the_source_and_rows_with_equal_answers(tmp_path, capsys):
    questions = [f"Is {number} prime?" for number in range(40)]
    file = write_questions(tmp_path / "a.parquet", questions + [question.upper() for question in questions])
    assert run_data(capsys, "split", file, "--out", tmp_path / "out", "--validation-percent", 50)[0] == 0
    train, validation = (tmp_path / f"out/{split}.parquet" for split in ("train", "validation"))
    assert find_leaks([train], [validation]) == []
    assert sorted(read_questions(train) + read_questions(validation)) == sorted(read_questions(file))
    assert {row.data_source for row in read_rows(validation)} == {"riddles"}


def test_registering_every_tasks_commands_imports_no_slow_library():
    code = "import sys, verl_puzzles.cli; print(sorted({'numpy', 'pyarrow', 'reasoning_gym'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
