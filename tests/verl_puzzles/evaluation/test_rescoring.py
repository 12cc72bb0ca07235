"""Custom rewards, and stored evaluations whose inputs have changed."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders.rows import read_rows, write_table
from tests.verl_puzzles.evaluation.runs import downgrade_evaluation, read_summary, update_generation_config
from verl_puzzles.core.models import hash_model
from verl_puzzles.core.reward import hash_reward
from verl_puzzles.evaluation.commands import compare_evaluations, evaluate_run, score_completions
from verl_puzzles.evaluation.report import write_report
from verl_puzzles.evaluation.verdict import Findings

PASSWORD_REWARD = """
async def grade(solution_str, extra_info, password, **_):
    return {"score": extra_info["n_numbers"], "acc": solution_str == password}
"""


@pytest.fixture
def use_custom_reward(tmp_path, run):
    def use():
        file = tmp_path / "my_reward.py"
        file.write_text(PASSWORD_REWARD)
        fields = {"reward_name": "grade", "reward_options": {"password": "open"}}
        update_generation_config(run, reward_path=str(file), reward_sha256=hash_reward(str(file)), **fields)
        return file

    return use


def test_score_uses_the_runs_reward(run, use_custom_reward, make_data, make_answers, score_lines):
    use_custom_reward()
    data = make_data(count=3)
    summary = read_summary(
        score_lines("out", data, make_answers(data, lambda _: ["open", "right", "", ""]), "--run", run.root)
    )
    assert (summary["accuracy"], summary["mean_score"]) == (0.25, 3)
    assert summary["reasons"] == {"correct": 0.25, "no_answer": 0.5, "rejected_by_reward": 0.25}


def test_a_shaped_score_is_not_accuracy(tmp_path, cli, make_data, make_answers, score_lines):
    data, file = make_data(count=3), tmp_path / "shaped.py"
    file.write_text("def compute_score(**_):\n    return -0.12\n")
    lines = make_answers(data, lambda _: ["right", "wrong"])
    output_directory = score_lines("out", data, lines, "--reward-file", file)
    assert (read_summary(output_directory)["accuracy"], read_summary(output_directory)["mean_score"]) == (
        0.5,
        pytest.approx(-0.12),
    )
    assert "differ in scoring" in cli("compare", output_directory, score_lines("built-in", data, lines), status=2)

    command = [
        "score",
        "--data",
        data,
        "--completions",
        tmp_path / "out.jsonl",
        "--out",
        output_directory,
        "--reward-file",
        file,
    ]
    file.write_text("def compute_score(**_):\n    return 1 / 0\n")
    assert "shaped.py:compute_score: ZeroDivisionError" in cli(*command, status=2)
    file.write_text("def compute_score(**_):\n    return {'score': 1, 'acc': 0.5}\n")
    assert "`acc` is 0.5" in cli(*command, status=2)
    file.write_text("def compute_score(**_):\n    return 2\n")
    assert "another reward than shaped.py" in cli(*command, status=2)


def test_a_changed_reward_file_is_rejected_by_name(tmp_path, cli, run, use_custom_reward, store_answers):
    file = use_custom_reward()
    store_answers(run, tmp_path / "dev.parquet", ["wrong"], ["open"])
    assert "Already evaluated" in cli("eval", run.root)
    file.write_text(PASSWORD_REWARD.replace("==", "!="))
    assert f"{file} has changed" in cli("eval", run.root, status=2)
    assert f"{file} has changed" in Findings.read(run).notes[0]
    assert "--overwrite" in cli("eval", run.root, "--reward-file", file, status=2)
    assert "from 100.0% to 0.0%" in cli("eval", run.root, "--reward-file", file, "--overwrite")


def test_validation_dumps_are_scored_with_the_runs_reward(tmp_path, cli, run, use_custom_reward):
    use_custom_reward()
    run.validation.mkdir()
    for step, output in ((0, ""), (5, "open")):
        lines = [
            {"output": output, "gts": row.ground_truth, "step": step} for row in read_rows(tmp_path / "dev.parquet")
        ]
        (run.validation / f"{step}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert "from 0.0% to 100.0%" in Findings.read(run).verdict
    cli(
        "score",
        "--data",
        tmp_path / "dev.parquet",
        "--completions",
        run.validation / "5.jsonl",
        "--out",
        tmp_path / "out",
    )
    assert read_summary(tmp_path / "out")["accuracy"] == 1


def test_a_stored_evaluation_gets_the_current_verdict_while_its_data_exists(cli, run, make_data, store_answers):
    data = make_data("test", random_signs=True)
    store_answers(run, data, ["wrong"], ["right"])
    expected = Findings.read(run).verdict
    sides = [run.evaluations / "test" / side for side in ("base", "adapter")]
    for side in sides:
        downgrade_evaluation(side)
    assert Findings.read(run).verdict == expected
    assert expected.startswith("Improved beyond guessing")

    data.unlink()
    *_, note, verdict = cli("report", run.root).splitlines()
    assert "test.parquet is missing" in note
    assert verdict.startswith("Improved, but the baseline is unavailable")
    assert "surface heuristic unavailable" in cli("compare", *sides)


def test_a_stored_evaluation_without_a_reward_setting_is_scored_again(
    tmp_path, cli, run, use_custom_reward, store_answers
):
    store_answers(run, tmp_path / "dev.parquet", ["wrong"], ["open"])
    use_custom_reward()
    for side in (run.evaluations / "dev").iterdir():
        summary = read_summary(side)
        summary["settings"]["reward_options"] = {"password": "open"}
        (side / "summary.json").write_text(json.dumps(summary))
        downgrade_evaluation(side)
    assert "from 0.0% to 100.0%" in Findings.read(run).verdict
    assert "scored again" in cli("eval", run.root)
    summary = read_summary(run.evaluations / "dev" / "adapter")
    assert (summary["accuracy"], summary["settings"]["reward"]) == (1, "my_reward.py:grade")
    assert "Already evaluated" in cli("eval", run.root)


def test_changed_metadata_or_training_data_is_scored_again(tmp_path, cli, score_lines):
    cli("data", "generate", "--out", tmp_path / "data", "--name", "test", "--count", 20)
    data = tmp_path / "data" / "test.parquet"
    output_directory = score_lines("out", data, [{"id": row.id, "completion": ""} for row in read_rows(data)])
    command = ["score", "--data", data, "--completions", tmp_path / "out.jsonl", "--out", output_directory]
    cli("data", "generate", "--out", tmp_path / "data", "--name", "train", "--count", 200, "--seed", 1)
    assert "scored again" in cli(*command)
    assert read_summary(output_directory)["floors"]["heuristic_fit"] == ["training"]
    write_table(data, pq.read_table(data).drop_columns("extra_info"))
    assert "scored again" in cli(*command)
    assert "Already evaluated" in cli(*command)


def test_an_evaluation_is_not_reused_for_a_changed_local_model(tmp_path, cli, run, store_answers):
    model = tmp_path / "model"
    model.mkdir()
    (model / "merges.txt").write_text("a b")
    update_generation_config(run, model=str(model))
    store_answers(run, tmp_path / "dev.parquet", ["wrong"], ["right"], model_sha256=hash_model(str(model)))
    assert "Already evaluated" in cli("eval", run.root)
    (model / "merges.txt").write_text("b a")
    assert "model_sha256" in cli("eval", run.root, status=2)


def test_an_evaluation_is_not_reused_for_another_hub_revision(tmp_path, cli, run, store_answers, hub_snapshot):
    store_answers(run, tmp_path / "dev.parquet", ["wrong"], ["right"], model_revision="a" * 40)
    (hub_snapshot / "config.json").write_text("{}")
    assert "model_revision" in cli("eval", run.root, status=2)


def test_a_template_that_opens_think_makes_an_untagged_response_reasoning(tmp_path, cli, run, store_answers):
    store_answers(run, tmp_path / "dev.parquet", ["wrong"], ["right"], rendered_template="{prompt}\n<think>\n")
    downgrade_evaluation(run.evaluations / "dev" / "adapter")
    assert "from 0.0% to 0.0%" in Findings.read(run).verdict
    cli("eval", run.root)
    summary = read_summary(run.evaluations / "dev" / "adapter")
    assert (summary["accuracy"], summary["accuracy_lenient"]) == (0, 0)


def append_think_tag(data, row_count):
    """End the first `row_count` prompts of `data` in `<think>`."""
    table = pq.read_table(data)
    rows = table.to_pylist()
    for row in rows[:row_count]:
        row["prompt"][-1]["content"] += "\n<think>"
    write_table(data, pa.Table.from_pylist(rows, table.schema))
    return data


@pytest.mark.parametrize("has_custom_reward", [False, True])
def test_score_reads_an_open_think_tag_from_each_prompt(
    tmp_path, make_data, make_answers, score_lines, has_custom_reward
):
    data, file = append_think_tag(make_data(count=4), 1), tmp_path / "constant.py"
    file.write_text("def compute_score(**_):\n    return 1\n")
    options = ["--reward-file", file] if has_custom_reward else []
    lines = make_answers(data, lambda _: ["right"])
    summary = read_summary(score_lines("open", data, lines, *options))
    assert (summary["accuracy"], summary["accuracy_lenient"]) == (0.75, 0.75)
    lines[0]["completion"] = "</think>" + lines[0]["completion"]
    assert read_summary(score_lines("closed", data, lines, *options))["accuracy"] == 1


@pytest.mark.parametrize(("rendered", "expected"), [("{prompt}", 0.75), ("User: {prompt}\nAssistant:", 1)])
def test_rescoring_reads_the_think_tag_from_the_rendered_prompt(cli, run, make_data, store_answers, rendered, expected):
    data = append_think_tag(make_data("test", count=4), 1)
    store_answers(run, data, ["wrong"], ["right"], rendered_template=rendered)
    downgrade_evaluation(run.evaluations / "test" / "adapter")
    assert f"from 0.0% to {expected:.1%}" in Findings.read(run).verdict
    cli("eval", run.root, "--data", data)
    assert read_summary(run.evaluations / "test" / "adapter")["accuracy"] == expected


@pytest.mark.parametrize(("prompt", "expected"), [("assistant\n<think>\n", 0), ("assistant\n", 1)])
def test_a_verl_dump_supplies_its_rendered_prompt(tmp_path, run, make_answers, prompt, expected):
    data = tmp_path / "dev.parquet"
    pairs = zip(read_rows(data), make_answers(data, lambda _: ["right"]), strict=True)
    lines = [{"input": prompt, "output": line["completion"], "gts": row.ground_truth, "step": 0} for row, line in pairs]
    run.validation.mkdir()
    for step in (0, 5):
        (run.validation / f"{step}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert f"to {expected:.1%}" in Findings.read(run).verdict
    assert score_completions(data, run.validation / "5.jsonl", tmp_path / "out")["accuracy"] == expected


def test_the_operations_return_values_and_print_nothing(tmp_path, capfd, run, store_answers):
    data = tmp_path / "dev.parquet"
    store_answers(run, data, ["wrong"], ["right"])
    (result,) = evaluate_run(run.root)
    base, adapter = result.directory / "base", result.directory / "adapter"
    assert result.summaries == {"base": read_summary(base), "adapter": read_summary(adapter)}
    assert score_completions(data, adapter / "records.jsonl", tmp_path / "out")["accuracy"] == 1
    assert compare_evaluations([base], [adapter]).difference.estimate == 1
    report = write_report([run.root])
    assert (report.path, report.verdict) == (run.root / "report" / "index.html", result.verdict)
    assert capfd.readouterr() == ("", "")
