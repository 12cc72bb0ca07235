import json
import os
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders import importer, sources
from data_builders.files import hash_file
from data_builders.manifest import read_manifest
from data_builders.rows import read_rows
from data_builders.task import get_task
from reward_fns import compute_score
from tests.data_builders.tables import (
    TWO_PEOPLE,
    VERSION_0_1,
    run_data,
    write_countdown_file,
    write_external_file,
    write_json_lines,
)

PUZZLES = [([8, 3, 4], 20), ([96, 7, 37, 74], 55)]
RECORDS = [{"nums": numbers, "target": target} for numbers, target in PUZZLES]


def read_puzzles(path):
    return [(row.truth["numbers"], row.truth["target"]) for row in read_rows(path)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'nums,target\n"[8, 3, 4]",20\n"[96, 7, 37, 74]",55\n'),
        ("a.CSV", "\ufeff Numbers ;TARGET;\r\n\r\n[8, 3, 4];20;\r\n;;\r\n96 7 37 74;55.0;"),
        ("a.csv", 'sep=;\nMy puzzles, v2\ntarget;nums;note\n20;8 3 4;"two\nlines"\n55;96 7 37 74;\n'),
        ("a.csv", ",nums,target\n0,[8 3 4],20\n1,[96  7 37 74],55\n"),
        ("a.tsv", "nums\ttarget\r8 3 4\t20\r96 7 37 74\t55\r"),
        ("a.jsonl", '\ufeff{"Nums": [8, 3, 4], "Target": 20}\r\n\r\n{"numbers": "96 7 37 74", "target": "55"}'),
        ("a.json", "\n".join(map(json.dumps, RECORDS))),
        ("a.json", json.dumps(RECORDS, indent=2)),
    ],
)
def test_each_file_dialect_is_parsed(tmp_path, capsys, name, text):
    (tmp_path / name).write_bytes(text.encode())
    status, output, _ = run_data(capsys, "import", tmp_path / name, "--out", tmp_path / "out")
    assert status == 0
    assert read_puzzles(tmp_path / "out/a.parquet") == PUZZLES
    assert ("The header is on line 3" in output) == text.startswith("sep=")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"nums,target\n1 2 3,6\n\n1 2 x,6\n", "row 2 (line 4): one of the numbers is 'x'"),
        ("a.csv", b"nums,target\n1 2 3,6\n1 2 3,x\n", "such as 1200. Or add --skip-invalid"),
        ("a.csv", b"nums,target\n[1, 2, 3],6\n", "row 1 (line 2): the header has 2 cells and this row has 4"),
        ("a.csv", b"nums,target,\n1 2 3,6,5\n", "row 1 (line 2): the header has 2 cells and this row has 3"),
        ("a.csv", b"nums,target\n1 2 3\n", "row 1 (line 2): the header has 2 cells and this row has 1"),
        ("a.csv", b'nums,target\n1 2 3,6\n"1 2 4,7\n1 2 5,8\n', "line 3: not valid CSV"),
        ("a.csv", b"nums,target,Target\n1 2 3,6,7\n", "two columns are named 'target'"),
        ("a.csv", b"digits,\x1b[2Jgoal\n1 2 3,6\n", "columns 'digits', '\\x1b[2jgoal'"),
        ("a.csv", "nums,target\n1 2 3,6\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"nums,target\n", "no puzzles"),
        ("a.jsonl", b"", "no puzzles"),
        ("a.jsonl", b'{"nums": [1, 2], "target": 3}\n\n{"nums": [1,\n', "row 2 (line 3): not valid JSON"),
        ("a.jsonl", b'{"nums": [1, 2], "target": 3}\n[1, 2]\n', "row 2 (line 2): each puzzle must be a JSON object"),
        ("a.jsonl", b'{"nums": [1, 2], "target": 3}\n{"statements": []}\n', "row 2 (line 2): it is not a countdown"),
        ("a.json", b'[{"nums": [1, 2], "target": 3},\n{"nums": [1,]}]', "line 2: cannot read the JSON array"),
        ("a.json", b'[{"nums": [1, 2], "target": 3}]\n[]', "line 2: cannot read the JSON array (text follows"),
        ("a.json", b'[{"nums": [1, 2], "target": 3, "note": "\xe9"}]', "not UTF-8"),
        ("a.jsonl", b'{"nums": [1, 2], "target": %b}' % (b"9" * 4000), "the target exceeds"),
        ("a.parquet", b"nums,target\n", "not a parquet file"),
        ("a.xlsx", b"PK", "Save it as"),
        ("a.csv", None, "does not exist"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_input_is_named_and_nothing_is_written(tmp_path, capsys, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    status, _, error = run_data(capsys, "import", tmp_path / name, "--out", tmp_path / "out")
    assert status == 2
    assert message in error
    assert not (tmp_path / "out").exists()


def test_duplicates_and_unsolvable_rows_are_kept_and_reported_across_batches(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(importer, "_BATCH_ROWS", 3)
    puzzles = [*PUZZLES, ([1, 2], 3), ([1, 2], 2), ([3, 4, 8], 20), ([1, 1], 99), ([1, 1], 99)]
    pq.write_table(pa.Table.from_pylist([{"nums": n, "target": t} for n, t in puzzles]), tmp_path / "a.parquet")
    _, output, _ = run_data(capsys, "import", tmp_path / "a.parquet", "--out", tmp_path / "out")
    assert read_puzzles(tmp_path / "out/a.parquet") == puzzles
    assert [row.extra_info["index"] for row in read_rows(tmp_path / "out/a.parquet")] == list(range(7))
    assert "Duplicate rows: 2 (kept; the first is row 5, which repeats row 1)" in output
    assert "Unsolvable rows: 2 (kept; the first is row 6)" in output


def test_tinyzero_and_logic_rl_files_share_a_directory(tmp_path, capsys):
    out = tmp_path / "out"
    truths = [{"numbers": numbers, "target": target} for numbers, target in PUZZLES]
    tinyzero = write_external_file(tmp_path / "train.parquet", "countdown", truths)
    truth = {"solution_text_format": "(1) Ann is a knave\n(2) Bo is a knight", "statements": repr(TWO_PEOPLE)}
    quiz = 'Ann says, "Ann is a knave and Bo is a knave". Bo says, "Ann is a knave". Who is a knight?'
    logic_rl = write_external_file(tmp_path / "test.parquet", "kk_logic", [truth], quiz=quiz, names=["Ann", "Bo"])
    for source in (tinyzero, logic_rl):
        assert run_data(capsys, "import", source, "--out", out)[0] == 0

    assert read_rows(out / "train.parquet") == read_rows(write_countdown_file(tmp_path / "own/train.parquet", PUZZLES))
    assert read_rows(out / "test.parquet")[0].truth["answer"] == "Ann is a knave, and Bo is a knight."
    manifest = read_manifest(out)
    for name, count, source in (("train", 2, tinyzero), ("test", 1, logic_rl)):
        split = manifest["splits"][name]
        assert (split["rows"], split["sha256"]) == (count, hash_file(out / f"{name}.parquet"))
        assert split["options"]["source_sha256"] == hash_file(source)
    assert (manifest["verl"]["train_files"], manifest["verl"]["val_files"]) == (["train.parquet"], ["test.parquet"])


def test_accents_saved_as_two_characters_survive_in_names(tmp_path, capsys):
    cells = ["Zoe\u0308 Bo", "Is Zoe\u0308 or Bo a knight or a knave?", repr(TWO_PEOPLE)]
    (tmp_path / "a.csv").write_bytes(f"names;quiz;statements\n{';'.join(cells)}\n".encode())
    run_data(capsys, "import", tmp_path / "a.csv", "--out", tmp_path)
    assert read_rows(tmp_path / "a.parquet")[0].truth["names"] == ["Zo\u00eb", "Bo"]


def test_another_source_of_the_same_name_needs_a_choice(tmp_path, capsys):
    out, source = tmp_path / "out", write_json_lines(tmp_path / "a.jsonl", RECORDS)
    assert run_data(capsys, "import", source, "--out", out)[0] == 0
    assert run_data(capsys, "import", source, "--out", out, "--prompt-style", "few_shot", "--overwrite")[0] == 0
    assert "custom_chat_template" in (out / "README.md").read_text()
    assert read_rows(out / "a.parquet")[0].prompt[0]["content"].endswith("Make 20 from 8, 4, 3:")

    write_json_lines(source, RECORDS[:1])
    status, _, error = run_data(capsys, "import", source, "--out", out)
    assert (status, read_puzzles(out / "a.parquet")) == (2, PUZZLES)
    assert "--overwrite" in error
    run_data(capsys, "import", source, "--out", out, "--name", "b", "--allow-overlap")
    assert (read_puzzles(out / "a.parquet"), read_puzzles(out / "b.parquet")) == (PUZZLES, PUZZLES[:1])
    run_data(capsys, "import", source, "--out", out, "--overwrite", "--allow-overlap")
    assert read_puzzles(out / "a.parquet") == PUZZLES[:1]


def test_the_source_itself_is_never_replaced(tmp_path, capsys):
    source = write_external_file(tmp_path / "a.parquet", "countdown", [{"numbers": [1, 2], "target": 3}])
    before = source.read_bytes()
    assert run_data(capsys, "import", source, "--out", tmp_path, "--overwrite")[0] == 2
    assert source.read_bytes() == before


def test_a_dataset_directory_is_read_through_datasets(tmp_path, capsys):
    directory, out = tmp_path / "Countdown-3to4", tmp_path / "out"
    directory.mkdir()
    write_json_lines(directory / "train.jsonl", RECORDS)
    assert run_data(capsys, "import", directory, "--out", out)[0] == 0
    assert read_puzzles(out / "Countdown-3to4.parquet") == PUZZLES

    write_json_lines(directory / "test.jsonl", RECORDS[1:])
    assert "--split: train, test" in run_data(capsys, "import", directory, "--out", out)[2]
    assert run_data(capsys, "import", directory, "--out", out, "--split", "test", "--allow-overlap")[0] == 0
    assert read_puzzles(out / "Countdown-3to4_test.parquet") == PUZZLES[1:]


def test_a_hub_name_without_the_hub_is_one_clear_message(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # a refused connection ends the same way, after 25 s of retries
    command = [sys.executable, "-m", "verl_puzzles", "data", "import", "someone/puzzles", "--out", tmp_path / "out"]
    done = subprocess.run(command, env=offline, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "the Hugging Face hub did not serve it" in done.stderr
    assert "Traceback" not in done.stderr


def test_save_to_disk_directories_are_read(tmp_path, capsys):
    from datasets import Dataset, DatasetDict

    Dataset.from_list(RECORDS).save_to_disk(tmp_path / "one", num_shards=2)
    assert run_data(capsys, "import", tmp_path / "one", "--out", tmp_path / "a")[0] == 0
    assert read_puzzles(tmp_path / "a/one.parquet") == PUZZLES

    splits = {"train": Dataset.from_list(RECORDS[:1]), "test": Dataset.from_list(RECORDS[1:])}
    DatasetDict(splits).save_to_disk(tmp_path / "two")
    assert "--split: train, test" in run_data(capsys, "import", tmp_path / "two", "--out", tmp_path / "b")[2]
    assert run_data(capsys, "import", tmp_path / "two", "--out", tmp_path / "b", "--split", "test")[0] == 0
    assert read_puzzles(tmp_path / "b/two_test.parquet") == PUZZLES[1:]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.jsonl", '{"given": "8,3,4", "Goal": "20"}', "--column nums=given --column Target=goal"),
        ("a.jsonl", '{"numbers": 20, "target": [8, 3, 4]}', "--column nums=target --column target=numbers"),
        ("a.jsonl", '{"task": {"Cards": [8, 3, 4]}, "target": 20}', "--column nums=task.Cards"),
        ("a.csv", "My cards\nRank;Cards\n1;8 3 4\n", "--column nums=Cards --constant target=20"),
    ],
)
def test_fields_come_from_mapped_columns_and_constants(tmp_path, capsys, name, text, options):
    (tmp_path / name).write_text(text)
    assert run_data(capsys, "import", tmp_path / name, "--out", tmp_path / "out")[0] == 2
    assert run_data(capsys, "import", tmp_path / name, "--out", tmp_path / "out", *options.split())[0] == 0
    assert read_puzzles(tmp_path / "out/a.parquet") == PUZZLES[:1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--column target=goal", "--column names 'goal', but the columns are 'nums', 'target'"),
        ("--column target=nums.goal", "`nums` has no key 'goal'"),
        ("--constant taget=24", "FIELD is one of nums, numbers, target"),
        ("--column target", "--column takes FIELD=COLUMN"),
        ("--column target=nums --constant target=24", "set `target` twice"),
        ("--constant target=x --skip-invalid", "the target is 'x'"),
    ],
)
def test_an_invalid_mapping_is_named(tmp_path, capsys, options, message):
    source = write_json_lines(tmp_path / "a.jsonl", RECORDS)
    status, _, error = run_data(capsys, "import", source, "--out", tmp_path / "out", *options.split())
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert message in error


def test_another_constant_is_another_build(tmp_path, capsys):
    command = "import", write_json_lines(tmp_path / "a.jsonl", RECORDS), "--out", tmp_path / "out", "--constant"
    assert [run_data(capsys, *command, f"target={target}")[0] for target in (24, 24, 25)] == [0, 0, 2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "nums,target\n1 2\n8 3 4,20\n\n1 2,1.5\n1 2,3,4\n96 7 37 74,55\n8 3 4,20\n"),
        ("a.jsonl", '\n{"by": "me"}\n#0\n\n{"nums": [1, 2], "target": 1.5}\n{"nums": [\n#1\n#0\n'),
    ],
)
def test_invalid_rows_are_skipped_counted_and_listed(tmp_path, capsys, name, text):
    (tmp_path / name).write_text(text.replace("#0", json.dumps(RECORDS[0])).replace("#1", json.dumps(RECORDS[1])))
    command = "import", tmp_path / name, "--out", tmp_path / "out", "--skip-invalid"
    status, output, _ = run_data(capsys, *command)
    assert (status, read_puzzles(tmp_path / "out/a.parquet")) == (0, [*PUZZLES, PUZZLES[0]])
    assert "Invalid rows: 3" in output and "row 3: the target is" in output
    assert "the first is row 6, which repeats row 2" in output
    listed = map(json.loads, (tmp_path / "out/a.skipped.jsonl").read_text().splitlines())
    assert [(entry["row"], entry["line"]) for entry in listed] == [(1, 2), (3, 5), (4, 6)]
    assert run_data(capsys, *command)[:2] == (0, output)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [("a.csv", "nums,target\n", "1 "), ("a.jsonl", '{"nums": [', "1,"), ("a.json", "[[", "1,"), ("a.json", '["', "ab")],
)
def test_an_oversized_row_is_refused_without_being_loaded(tmp_path, capsys, monkeypatch, name, start, filler):
    monkeypatch.setattr(sources, "MAX_ROW_CHARACTERS", 1000)
    (tmp_path / name).write_text(start + filler * 2_000_000)
    importer.load_importers()
    tracemalloc.start()
    status, _, error = run_data(capsys, "import", tmp_path / name, "--out", tmp_path / "out", "--skip-invalid")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, "exceeds the limit of 1,000 characters" in error) == (2, True)
    assert peak_bytes < 3_000_000


def test_the_row_limit_applies_to_each_item_of_a_one_line_array_and_to_parquet(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sources, "MAX_ROW_CHARACTERS", 50)
    (tmp_path / "a.json").write_text(json.dumps(RECORDS * 40))
    assert run_data(capsys, "import", tmp_path / "a.json", "--out", tmp_path / "out")[0] == 0
    assert read_puzzles(tmp_path / "out/a.parquet") == PUZZLES * 40

    monkeypatch.setattr(sources, "MAX_ROW_CHARACTERS", 1000)
    pq.write_table(pa.table({"nums": ["1 " * 5000], "target": [3]}), tmp_path / "b.parquet")
    assert "limit of 1,000 bytes" in run_data(capsys, "import", tmp_path / "b.parquet", "--out", tmp_path / "b")[2]


@pytest.mark.parametrize("command", ["import", "knights-knaves --n-people 3 --train-per-n 1 --eval-per-n 1 --exclude"])
def test_rows_share_an_id_only_if_they_accept_the_same_response(tmp_path, capsys, command):
    assert run_data(capsys, *command.split(), VERSION_0_1 / "renamed.jsonl", "--out", tmp_path)[0] == 0
    rows = read_rows(tmp_path / "renamed.parquet")
    assert rows[0].id == rows[2].id == read_rows(VERSION_0_1 / "imported/renamed.parquet")[0].id != rows[1].id
    for row in rows:
        response = get_task(row.data_source).get_reference_completion(row.truth)
        for other in rows:
            assert compute_score(other.data_source, response, other.ground_truth)["acc"] == (other.id == row.id)
