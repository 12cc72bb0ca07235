"""`data import`: converting external puzzles to verl rows, in their order."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import batched, chain
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from data_builders import dataset_directory, rows
from data_builders.errors import UserError
from data_builders.files import hash_file
from data_builders.questions import QuestionImporter
from data_builders.sources import InvalidRow, Record, Source, format_columns
from data_builders.task import PromptStyle, Task, TaskImporter, load_task
from reward_fns import list_task_specs

_BATCH_ROWS = 10_000


@dataclass
class ImportResult:
    """Row numbers count from 1, and are the source's."""

    path: Path
    skipped_path: Path
    rows: int = 0
    duplicates: int = 0
    first_duplicate: tuple[int, int] | None = None  # a row, and the earlier row that it repeats
    unsolvable: int = 0
    first_unsolvable: int | None = None
    skipped: list[InvalidRow] = field(default_factory=list)


def load_importers(task_name: str | None = None) -> dict[str, tuple[Task, TaskImporter]]:
    """Return, by name, the task `task_name` with its importer; by default, every task that has an importer."""
    specs = {spec.name: spec for spec in list_task_specs()}
    if task_name is None:
        tasks = {name: load_task(spec) for name, spec in specs.items()}
        return {name: (task, importer) for name, task in tasks.items() if (importer := task.get_importer())}
    if task_name not in specs:
        raise UserError(f"Unknown --task {task_name!r}. Choose one of {', '.join(specs)}.")
    task = load_task(specs[task_name])
    if task.requires_object_truth and not task.get_importer():
        raise UserError(f"The task {task_name} has no importer. Build its files with its `verl-puzzles data` command.")
    return {task_name: (task, task.get_importer() or QuestionImporter(specs[task_name].data_source_prefix))}


def list_fields(task_name: str | None = None) -> list[str]:
    """Return the field names that `--column` and `--constant` may set for `task_name`; by default, for any task."""
    return list(dict.fromkeys(name for _, importer in load_importers(task_name).values() for name in importer.FIELDS))


def import_puzzles(
    source: Source,
    out: Path,
    *,
    task_name: str | None = None,
    prompt_style: str = PromptStyle.CHAT,
    name: str | None = None,
    overwrite: bool = False,
    allow_overlap: bool = False,
    on_rows: Callable[[int], object] = lambda _: None,
) -> ImportResult:
    """Write `source` to `out/<name>.parquet` and return its counts. `name` defaults to the source's stem.

    Without `task_name`, the first record decides the task.
    """
    name = source.stem if name is None else name
    file, skipped_file = dataset_directory.get_split_file(name), f"{name}.skipped.jsonl"
    split = dataset_directory.normalize_split_name(name)
    task, importer, puzzles = _read_puzzles(source, task_name)
    options = {**_describe_source(source), "task": task, "prompt_style": prompt_style}
    result = ImportResult(out / file, out / skipped_file)
    with dataset_directory.open_build(
        out, overwrite=overwrite, allow_overlap=allow_overlap, inputs=[source.path]
    ) as staging:
        files = [file, skipped_file] if source.skip_invalid else [file]
        # Only a file's options include a digest of its content.
        is_reusable = source.path.is_file() and not overwrite
        if is_reusable and dataset_directory.stage_earlier_build(out, staging, files, options):
            _count_rows(_read_tables(staging / file), importer, result, on_rows)
        else:
            tables = _write_tables(staging / file, importer, puzzles, split, prompt_style)
            _count_rows(tables, importer, result, on_rows)
            if source.skip_invalid or (overwrite and result.skipped_path.exists()):
                (staging / skipped_file).write_bytes(msgspec.json.Encoder().encode_lines(source.skipped))
        if source.skip_invalid:
            result.skipped = msgspec.json.Decoder(InvalidRow).decode_lines((staging / skipped_file).read_bytes())
            _renumber_as_source(result)
        dataset_directory.write_split_manifest(
            staging,
            split,
            file,
            title="Imported puzzles",
            description="Converted by `verl-puzzles data import`. The puzzles keep their source's licence.",
            options=options,
            raw_text=prompt_style != PromptStyle.CHAT,
        )
    return result


def _read_puzzles(source: Source, task_name: str | None) -> tuple[str, TaskImporter, Iterator[Any]]:
    """The task of the first recognized record, its importer, and every valid record as that task's puzzle."""
    importers = load_importers(task_name)

    def list_matches(record: Record) -> list[str]:
        return [name for name, (_, importer) in importers.items() if importer.is_puzzle(record)]

    def find_task_name(record: Record) -> str | None:
        return next(
            (name for name in list_matches(record) if task_name or importers[name][0].is_detected(record)), None
        )

    records = source.iter_numbered_records(lambda record: bool(list_matches(record)))
    for first in records:
        row, line, record = first
        if task := find_task_name(record):
            break
        if matches := list_matches(record):
            choices = " or ".join(f"--task {name}" for name in matches)
            raise source.create_error(f"the columns {format_columns(record)} do not identify a task. Add {choices}")
        requirements = "; ".join(importer.REQUIREMENT for _, importer in importers.values())
        cause = (
            f"no puzzle is recognized in the columns {format_columns(record)}. {requirements}. "
            "They may be inside `metadata` or a verl ground "
            "truth. Map other names with --column FIELD=COLUMN, or give a fixed value with --constant FIELD=VALUE"
        )
        source.reject_row(cause, row, line)
    else:
        raise _create_empty_error(source)

    def iter_puzzles() -> Iterator[Any]:
        read_puzzle, is_empty = importers[task][1].read_puzzle, True
        for row, line, record in chain([first], records):
            try:
                yield read_puzzle(record)
                is_empty = False
            except ValueError as error:
                is_other_task = find_task_name(record) not in (task, None)
                cause = f"it is not a {task} puzzle, as row {first[0]} is. Give each task its own file"
                source.reject_row(cause if is_other_task else str(error), row, line)
        if is_empty:
            raise _create_empty_error(source)

    return task, importers[task][1], iter_puzzles()


def _create_empty_error(source: Source) -> Exception:
    if not source.skipped:
        return source.create_error("there are no puzzles in it")
    first = source.skipped[0]
    return source.create_error(f"{first.cause}. No other row is valid either", row=first.row, line=first.line)


def _describe_source(source: Source) -> dict[str, Any]:
    """Names the source without its directory, which means nothing to those who receive the dataset."""
    reading = {
        name: value for name, value in (asdict(source.mapping) | {"skip_invalid": source.skip_invalid}).items() if value
    }
    if source.path.is_file():
        return {"source": source.path.name, "source_sha256": hash_file(source.path), **reading}
    name = source.path.resolve().name if source.path.is_dir() else source.location
    return {"source": name, "config": source.config, "split": source.split, **reading}


def _write_tables(
    path: Path, importer: TaskImporter, puzzles: Iterator[Any], split: str, prompt_style: str
) -> Iterator[pa.Table]:
    """Write the puzzles to `path`, yielding each batch of rows."""
    row_count = 0
    schema = importer.create_table([], split=split, prompt_style=prompt_style).schema
    with rows.open_table_writer(path, schema) as writer:
        for batch in batched(importer.disambiguate_ids(puzzles), _BATCH_ROWS):
            table = importer.create_table(batch, split=split, prompt_style=prompt_style)
            writer.write_table(rows.renumber_rows(table, row_count))
            row_count += len(table)
            yield table


def _read_tables(path: Path) -> Iterator[pa.Table]:
    with rows.open_parquet(path) as file:
        yield from map(file.read_row_group, range(file.num_row_groups))


def _count_rows(
    tables: Iterable[pa.Table], importer: TaskImporter, result: ImportResult, on_rows: Callable[[int], object]
) -> None:
    first_rows_by_id: dict[str, int] = {}
    for table in tables:
        for row, puzzle_id in enumerate(table.flatten()["extra_info.id"].to_pylist(), start=result.rows + 1):
            if (first_row := first_rows_by_id.setdefault(puzzle_id, row)) != row:
                result.duplicates += 1
                result.first_duplicate = result.first_duplicate or (row, first_row)
        result.unsolvable += importer.count_unsolvable(table)
        if result.unsolvable and result.first_unsolvable is None:
            result.first_unsolvable = result.rows + _find_first_unsolvable(table, importer)
        result.rows += len(table)
        on_rows(result.rows)


def _find_first_unsolvable(table: pa.Table, importer: TaskImporter) -> int:
    return bisect_left(range(len(table)), 1, key=lambda length: importer.count_unsolvable(table[:length]))


def _renumber_as_source(result: ImportResult) -> None:
    """Convert the output's row numbers in `result` to the source's, which include the skipped rows."""

    def get_source_row(row: int) -> int:
        for skipped in result.skipped:
            row += skipped.row <= row
        return row

    if result.first_duplicate:
        result.first_duplicate = get_source_row(result.first_duplicate[0]), get_source_row(result.first_duplicate[1])
    if result.first_unsolvable:
        result.first_unsolvable = get_source_row(result.first_unsolvable)
