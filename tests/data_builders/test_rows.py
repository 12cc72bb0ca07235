import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_builders import rows
from data_builders.errors import UserError
from tests.data_builders.tables import write_external_file


def create_table(count, first_index=0):
    ids = [f"p{number}" for number in range(first_index, first_index + count)]
    return rows.make_table(
        data_source="countdown",
        prompts=[[{"role": "user", "content": f"Solve {name}"}] for name in ids],
        ability="math",
        ground_truths=[json.dumps({"id": name}) for name in ids],
        split="dev",
        ids=ids,
        extra={"size": pa.array([3] * count, pa.int64())},
        first_index=first_index,
    )


def test_every_reader_returns_what_was_written(tmp_path):
    path, count = tmp_path / "dev.parquet", rows.BATCH_ROWS + 2
    rows.write_table(path, create_table(count))
    read = rows.read_rows(path)
    extra_info = {"split": "dev", "index": 1, "id": "p1", "size": 3}
    prompt = [{"role": "user", "content": "Solve p1"}]
    assert read[1] == rows.Row("p1", "countdown", prompt, '{"id": "p1"}', {"id": "p1"}, extra_info)
    assert len(read) == rows.count_rows(path) == count
    assert list(rows.iter_prompts(path)) == [row.prompt for row in read]
    assert list(rows.iter_truths(path)) == [(row.data_source, row.truth) for row in read]
    for number in (1, rows.BATCH_ROWS, rows.BATCH_ROWS + 1, count):
        assert rows.read_row(path, number) == read[number - 1]
    assert b"huggingface" not in pq.read_schema(path).metadata


def test_bytes_do_not_depend_on_chunks(tmp_path):
    rows.write_table(tmp_path / "single.parquet", create_table(5000))
    parts = [create_table(1234), create_table(5000 - 1234, first_index=1234)]
    rows.write_table(tmp_path / "parts.parquet", pa.concat_tables(parts))
    assert (tmp_path / "single.parquet").read_bytes() == (tmp_path / "parts.parquet").read_bytes()


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "dev.parquet"
    rows.write_table(path, create_table(2))
    with pytest.raises(KeyboardInterrupt), rows.open_table_writer(path, create_table(0).schema) as writer:
        writer.write_table(create_table(5))
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert rows.count_rows(path) == 2


def test_a_struct_ground_truth_is_read_and_gets_an_id(tmp_path):
    truth = {"numbers": [1, 2], "target": 3}
    (row,) = rows.read_rows(write_external_file(tmp_path / "a.parquet", "countdown", [truth]))
    assert (row.id, row.ground_truth, row.truth, row.extra_info) == ("row-1", truth, truth, {})


@pytest.mark.parametrize(
    ("ground_truths", "columns", "message"),
    [
        (["{}", "{"], {}, "row 2: `ground_truth` is not JSON"),
        (["{}", "{}", "42"], {}, "row 3: `ground_truth` is not a JSON object"),
        (["{}", None], {}, "row 2: `ground_truth` is not a JSON object"),
        (["{}"], {"prompt": "Solve it."}, "row 1: `prompt` is not a list of messages"),
        (["{}"], {"extra_info": "{}"}, "row 1: `extra_info` is not a mapping"),
        (["{}"], {"reward_model": "rule"}, "it has no reward_model.ground_truth"),
    ],
)
def test_a_invalid_row_is_named(tmp_path, ground_truths, columns, message):
    with pytest.raises(UserError, match=rf"a\.parquet.*{message}"):
        rows.read_rows(write_external_file(tmp_path / "a.parquet", "countdown", ground_truths, **columns))


def test_unreadable_files_are_refused(tmp_path):
    later = create_table(1).replace_schema_metadata({rows.VERSION_KEY: "2"})
    rows.write_table(tmp_path / "later.parquet", later)
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "later.parquet").read_bytes()[:-9])
    for name, message in {"later": "Upgrade", "cut": "damaged", "absent": "missing"}.items():
        with pytest.raises(UserError, match=message):
            rows.read_rows(tmp_path / f"{name}.parquet")
