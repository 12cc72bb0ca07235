import pytest

from data_builders.rows import read_rows
from reward_fns import compute_score
from tests.data_builders.tables import run_data, save_word_tokenizer, write_countdown_file, write_external_file
from verl_puzzles.cli import show

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} {% endfor %}<assistant>"
    "{% if enable_thinking is false %} <no-thought>{% endif %}"
)
PUZZLES = [([3, 4, 8], 20), ([96, 7, 37, 74], 55), ([1, 1], 99)]


@pytest.fixture
def file(tmp_path):
    return write_countdown_file(tmp_path / "dev.parquet", PUZZLES, "plain")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_word_tokenizer(tmp_path_factory.mktemp("model"), TEMPLATE)


def test_a_row_is_shown_with_an_answer_that_scores(file, capsys):
    row = read_rows(file)[1]
    status, output, _ = run_data(capsys, "show", file, "--row", 2)
    before, answer = output.split("--- answer ---")
    assert status == 0
    assert f"--- user ---\n{row.prompt[0]['content']}\n" in before
    assert compute_score(row.data_source, answer, row.ground_truth)["acc"] == 1.0
    assert "no solution" in run_data(capsys, "show", file, "--row", 3)[1]


@pytest.mark.parametrize(
    ("options", "frame"),
    [([], "<user> {} <assistant>"), (["--no-thinking"], "<user> {} <assistant> <no-thought>"), (["--raw"], "{}")],
)
def test_a_model_gives_the_rendered_text_and_the_lengths(file, model, capsys, options, frame):
    rendered = [frame.format(row.prompt[0]["content"]) for row in read_rows(file)]
    own, longest, shortest = (len(text.split()) for text in rendered)
    _, output, _ = run_data(capsys, "show", file, "--model", model, *options)
    assert f"---\n{rendered[0]}<the response starts here>\n" in output
    assert f"this prompt: {own}\n" in output
    assert f"all 3 prompts: shortest {shortest}, median {own}, longest {longest}\n" in output


def test_a_large_file_says_that_only_part_was_measured(file, model, capsys, monkeypatch):
    monkeypatch.setattr(show, "MEASURED_ROWS", 1)
    longest = len(read_rows(file)[1].prompt[0]["content"].split())
    assert f"the most characters: {longest}\n" in run_data(capsys, "show", file, "--model", model, "--raw")[1]
    assert f"at least {longest}\n" in run_data(capsys, "show", file, "--model", model, "--raw", "--all-rows")[1]


def test_a_files_text_is_escaped_for_the_terminal(tmp_path, capsys):
    prompt = [{"role": "user\x07", "content": "[bold]one[/bold]\x1b[2J\r\ntwo"}]
    file = write_external_file(tmp_path / "a.parquet", "countdown", [{"numbers": [1, 2], "target": 3}], prompt=prompt)
    assert "--- user\\x07 ---\n[bold]one[/bold]\\x1b[2J\\r\ntwo\n" in run_data(capsys, "show", file)[1]


def test_mistakes_get_one_message(file, tmp_path, capsys):
    base_model = save_word_tokenizer(tmp_path / "base", None)
    for options, message in [
        (["--row", 0], "counted from 1"),
        (["--row", 4], "it has 3 rows"),
        (["--raw"], "Add --model"),
        (["--model", base_model], "Add --raw"),
    ]:
        status, _, error = run_data(capsys, "show", file, *options)
        assert status == 2
        assert message in error
