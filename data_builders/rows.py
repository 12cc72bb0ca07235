"""The row format that verl reads: building it, writing it and reading it back."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_builders.errors import UserError
from data_builders.files import stage_file
from data_builders.task import get_task

FORMAT_VERSION = 1
VERSION_KEY = b"verl_puzzles.format_version"
PROMPT_TYPE = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
BATCH_ROWS = 2048  # the longest prompts are 10 kB, so a batch stays near 20 MB
_ROW_COLUMNS = ["data_source", "prompt", "reward_model.ground_truth"]

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Row:
    """One row of a verl parquet. `truth` is the decoded `ground_truth`."""

    id: str
    data_source: str
    prompt: Messages
    ground_truth: Any  # as stored: JSON text in our files; a struct, text or list in others
    truth: dict[str, Any]
    extra_info: dict[str, Any]


def make_table(
    *,
    data_source: str | Sequence[str] | pa.Array,
    prompts: Sequence[Sequence[Mapping[str, str]]] | pa.Array,
    ability: str,
    ground_truths: Sequence[str] | pa.Array,
    split: str,
    ids: Sequence[str] | pa.Array,
    extra: Mapping[str, pa.Array],
    first_index: int = 0,
) -> pa.Table:
    """Rows in verl's layout. `extra` holds the task's own `extra_info` fields.

    verl concatenates a run's files, so a field that two tasks share must have the same Arrow type in both.
    """
    row_count = len(ids)
    reward_model = {
        "style": _create_strings("rule", row_count),
        "ground_truth": _create_strings(ground_truths, row_count),
    }
    extra_info = {
        "split": _create_strings(split, row_count),
        "index": _create_indices(first_index, row_count),
        "id": _create_strings(ids, row_count),
        **extra,
    }
    columns = {
        "data_source": _create_strings(data_source, row_count),
        "prompt": pa.array(prompts, PROMPT_TYPE),
        "ability": _create_strings(ability, row_count),
        "reward_model": _create_struct(reward_model),
        "extra_info": _create_struct(extra_info),
    }
    return pa.table(columns, metadata={VERSION_KEY: str(FORMAT_VERSION)})


def renumber_rows(table: pa.Table, first_index: int, *, split: str | None = None) -> pa.Table:
    """Return `table` with `extra_info.index` counting from `first_index`, and `extra_info.split` set if given."""
    extra_info = table["extra_info"].combine_chunks()
    fields = dict(zip(extra_info.type.names, extra_info.flatten(), strict=True))
    fields["index"] = _create_indices(first_index, len(table))
    if split is not None:
        fields["split"] = _create_strings(split, len(table))
    return table.set_column(table.column_names.index("extra_info"), "extra_info", _create_struct(fields))


def _create_indices(first: int, row_count: int) -> pa.Array:
    return pa.array(np.arange(first, first + row_count, dtype=np.int64))


def _create_struct(fields: Mapping[str, pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(list(fields.values()), names=list(fields))


def _create_strings(values: str | Sequence[str] | pa.Array, row_count: int) -> pa.Array:
    return pa.repeat(values, row_count) if isinstance(values, str) else pa.array(values, pa.string())


@contextmanager
def open_table_writer(path: Path, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    """Stream tables into `path`, which appears only if the block succeeds. Each write starts a row group."""
    with stage_file(path) as scratch, pq.ParquetWriter(scratch, schema, compression="zstd") as writer:
        yield writer


def write_table(path: Path, table: pa.Table) -> None:
    """Write `table` to `path` atomically. Equal tables give equal bytes."""
    with open_table_writer(path, table.schema) as writer:
        # Page boundaries follow chunk boundaries, so equal tables give equal bytes only once their chunks are joined.
        writer.write_table(table.combine_chunks())


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """Open any parquet file. Corruption found inside the block is reported with the file's name."""
    if not path.is_file():
        raise UserError(f"{path} is {'a directory' if path.is_dir() else 'missing'}. Give the path of a parquet file.")
    try:
        with pq.ParquetFile(path, pre_buffer=False) as file:  # or a streamed read keeps every byte
            version = (file.schema_arrow.metadata or {}).get(VERSION_KEY, b"0")
            if int(version) > FORMAT_VERSION:
                raise UserError(f"{path} has format version {int(version)}. Upgrade verl-puzzles to read it.")
            yield file
    except (pa.ArrowInvalid, OSError) as error:
        raise UserError(
            f"{path} is damaged or is not a parquet file ({str(error).strip()}). "
            "Build it again; for CSV or JSON Lines, run `verl-puzzles data import`."
        ) from error


def count_rows(path: Path) -> int:
    """Return the row count of the parquet file at `path`."""
    with open_parquet(path) as file:
        return int(file.metadata.num_rows)


def concatenate_files(paths: Iterable[Path]) -> pa.Table:
    """Return the files at `paths` as one table. A field that a file lacks is null in its rows."""
    return pa.concat_tables(map(pq.read_table, paths), promote_options="permissive")


def read_rows(path: Path) -> list[Row]:
    """Return the rows of the verl parquet at `path`."""
    return list(iter_rows(path))


def iter_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of any verl parquet at `path`. Error messages count rows from 1."""
    records = (record for batch in _iter_batches(path, _ROW_COLUMNS, "extra_info") for record in batch.to_pylist())
    return (_parse_row(path, row_number, record) for row_number, record in enumerate(records, start=1))


def read_row(path: Path, row_number: int) -> Row:
    """Return row `row_number` of `path`, counting from 1."""
    offset = 0
    for batch in _iter_batches(path, _ROW_COLUMNS, "extra_info"):
        if offset < row_number <= offset + len(batch):
            return _parse_row(path, row_number, batch.slice(row_number - offset - 1, 1).to_pylist()[0])
        offset += len(batch)
    raise UserError(f"{path} has no row {row_number}: it has {offset:,} rows, counted from 1.")


def iter_prompts(path: Path) -> Iterator[Messages]:
    """Yield the messages of each row of `path`."""
    prompts = (prompt for batch in _iter_batches(path, ["prompt"]) for prompt in batch["prompt"].to_pylist())
    return (_check_prompt(path, row_number, prompt) for row_number, prompt in enumerate(prompts, start=1))


def iter_ground_truths(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the `data_source` and stored ground truth of each row of `path`, without reading the prompts."""
    row_count = 0
    for batch in _iter_batches(path, ["data_source", "reward_model.ground_truth"]):
        (ground_truths,) = batch["reward_model"].flatten()
        sources = batch["data_source"].to_pylist()
        for source in sources[:1] + [None] * (None in sources):  # a column's other values have the first one's type
            _check_source(path, row_count + sources.index(source) + 1, source)
        yield from zip(sources, ground_truths.to_pylist(), strict=True)
        row_count += len(batch)


def iter_truths(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the `data_source` and decoded ground truth of each row of `path`."""
    for row_number, (data_source, stored) in enumerate(iter_ground_truths(path), start=1):
        yield data_source, decode_task_truth(path, row_number, data_source, stored)


def decode_task_truth(path: Path, row_number: int, data_source: str, stored: Any) -> dict[str, Any]:
    """As `decode_truth`, but return any other `stored` value under the key `value` if the task accepts it."""
    if get_task(data_source).requires_object_truth:
        return decode_truth(path, row_number, stored)
    with suppress(UserError):
        return decode_truth(path, row_number, stored)
    return {"value": stored}


def decode_truth(path: Path, row_number: int, stored: Any) -> dict[str, Any]:
    """Return `stored`, JSON text or a struct, as a dict, or raise UserError that names `path` and `row_number`."""
    try:
        truth = json.loads(stored) if isinstance(stored, str) else stored
    except (ValueError, RecursionError) as error:
        raise create_row_error(path, row_number, f"`ground_truth` is not JSON ({error})") from error
    if not isinstance(truth, dict):
        raise create_row_error(path, row_number, "`ground_truth` is not a JSON object")
    return truth


def create_row_error(path: Path, row_number: int, cause: str) -> UserError:
    """Return the error for row `row_number` of `path`, which is invalid because of `cause`."""
    return UserError(
        f"{path}, row {row_number}: {cause}. Rebuild the file, or convert it with `verl-puzzles data import`."
    )


def _iter_batches(path: Path, required: list[str], *optional: str) -> Iterator[pa.RecordBatch]:
    with open_parquet(path) as file:
        present = {field.name for column in file.schema_arrow for field in (column, *column.flatten())}
        if missing := [name for name in required if name not in present]:
            raise UserError(
                f"{path} is not a verl parquet: it has no {', '.join(missing)}. "
                "Convert it with `verl-puzzles data import`."
            )
        yield from file.iter_batches(BATCH_ROWS, columns=required + [name for name in optional if name in present])


def _parse_row(path: Path, row_number: int, record: dict[str, Any]) -> Row:
    data_source = _check_source(path, row_number, record["data_source"])
    stored = (record["reward_model"] or {}).get("ground_truth")
    truth = decode_task_truth(path, row_number, data_source, stored)
    extra_info = record.get("extra_info") or {}
    if not isinstance(extra_info, dict):
        raise create_row_error(path, row_number, "`extra_info` is not a mapping")
    prompt = _check_prompt(path, row_number, record["prompt"])
    if get_task(data_source).requires_object_truth:  # stored evaluations of such files have these ids
        row_id = truth.get("id") or extra_info.get("id") or f"row-{row_number}"
    elif (row_id := truth.get("id")) in (None, "") and (row_id := extra_info.get("id")) in (None, ""):
        row_id = hashlib.sha256(json.dumps([prompt, stored], sort_keys=True, default=str).encode()).hexdigest()[:16]
    return Row(str(row_id), data_source, prompt, stored, truth, extra_info)


def _check_source(path: Path, row_number: int, data_source: Any) -> str:
    if not isinstance(data_source, str):
        raise create_row_error(path, row_number, "`data_source` is not text")
    return data_source


def _check_prompt(path: Path, row_number: int, prompt: Any) -> Messages:
    if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise create_row_error(path, row_number, "`prompt` is not a list of messages with a `role` and a `content`")
    return prompt


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
