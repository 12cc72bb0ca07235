"""`inspect`, and the report's table of completions."""

import json
import os
import re
import shutil
import subprocess

import pytest

from data_builders.rows import read_rows
from tests.verl_puzzles.evaluation.runs import write_dump
from verl_puzzles.evaluation.report import MAX_TABLE_ROWS

MARKUP = '</pre></td><img src=x onerror="document.title=1"><script>document.title=1</script>'
# Selects each list of option labels in turn, and prints the number of visible rows.
FILTER_SCRIPT = """<script>
const counts = [[], ["correct"], ["wrong"], ["no_answer"], ["wrong", "wrong_value"]].map(labels => {
  for (const select of document.querySelectorAll("select"))
    select.value = [...select.options].map(option => option.value).findLast(value => labels.includes(value)) ?? "all";
  return [...document.querySelectorAll("#completions tbody tr")].filter(row => row.checkVisibility()).length;
});
document.body.textContent = JSON.stringify([counts, document.title, document.querySelectorAll("td img").length]);
</script>"""


def test_an_evaluation_is_filtered_paged_and_escaped(cli, make_data, make_answers, score_lines):
    data = make_data(count=4)
    directory = score_lines("out", data, make_answers(data, lambda _: ["right", "wrong", "\x1b[2J\r\n=== x"]))
    printed = cli("inspect", directory, "--reason", "no_answer", "--page-size", 3)
    assert printed.count("  \\x1b[2J\\r\n  === x\n") == 3
    assert printed.endswith("4 of 12 completions match. Page 1 of 2. Next: --page 2\n")
    last_page = cli("inspect", directory, "--outcome", "wrong", "--page", 2)
    assert re.findall("^=== (.*): ", last_page, re.MULTILINE) == [read_rows(data)[index].id for index in (2, 3, 3)]
    assert "last page, 3" in cli("inspect", directory, "--page", 4, status=2)
    assert "no steps" in cli("inspect", directory, "--step", 1, status=2)


def test_rollouts_get_their_reasons_from_the_training_rows(tmp_path, cli, run, make_answers):
    train = tmp_path / "train.parquet"
    assert "no completions yet" in cli("inspect", run.root, status=2)
    for step, style in ((2, "wrong"), (10, "right")):
        texts = [line["completion"] for line in make_answers(train, lambda _, style=style: [style])]
        write_dump(run.rollouts / f"{step}.jsonl", list(zip(read_rows(train), texts, strict=True))[:3])
    write_dump(run.validation / "0.jsonl", [(read_rows(train)[0], "")])
    assert "rollouts at step 10: correct 3" in cli("inspect", run.root)
    assert "3 of 3 completions match" in cli("inspect", run.root, "--step", 2, "--reason", "wrong_value")
    assert "validation at step 0" in cli("inspect", run.root, "--step", 0)
    assert "Choose from 0, 2, 10" in cli("inspect", run.root, "--step", 3, status=2)
    train.unlink()
    assert "without reasons" in cli("inspect", run.root)


def test_the_table_is_bounded_and_keeps_a_rare_outcome(cli, make_data, make_answers, score_lines):
    data = make_data(count=4)
    directory = score_lines(
        "out", data, make_answers(data, lambda index: ["x" * 9000] * 100 + ["right"] * (index == 3))
    )
    assert "Not beyond guessing: out (4 problems" in cli("report", directory)
    page = (directory / "report" / "index.html").read_text()
    assert (page.count('<tr class="'), page.count("<td>correct</td>")) == (MAX_TABLE_ROWS, 1)
    assert len(page) < 2_000_000


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_table_filters_in_chromium(tmp_path, cli, make_data, make_answers, score_lines):
    data = make_data(count=3)
    directory = score_lines("out", data, make_answers(data, lambda _: ["right", "wrong", "wrong", MARKUP]))
    cli("report", directory)
    # Without its security policy, so that the script can run and only escaping keeps MARKUP as text.
    page = re.sub("<meta http-equiv.*", "", (directory / "report" / "index.html").read_text())
    (tmp_path / "page.html").write_text(page + FILTER_SCRIPT)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert json.loads(re.search("<body>(.*)</body>", dom)[1]) == [[12, 3, 9, 3, 6], "Did it learn? out", 0]
