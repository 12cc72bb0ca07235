"""Building a dataset directory: the splits, the `--exclude` test sets, `stats.json`, the manifest and the card."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from data_builders.dataset_directory import (
    create_overwrite_error,
    identify_file,
    list_other_splits,
    normalize_split_name,
    open_build,
    stage_earlier_build,
    write_manifest,
)
from data_builders.errors import UserError
from data_builders.files import read_versioned_json, write_json
from data_builders.knights_knaves.cells import BuildOptions, Cell, compute_capacity, compute_quotas, iter_row_cells
from data_builders.knights_knaves.generator import DISTRIBUTION, Puzzle, Record, check_library, create_record
from data_builders.knights_knaves.importer import disambiguate_ids, is_puzzle, read_puzzle
from data_builders.knights_knaves.isomorphism import IsomorphSet
from data_builders.knights_knaves.selection import Selection, get_default_worker_count, open_record_streams
from data_builders.knights_knaves.statements import get_statements_json
from data_builders.knights_knaves.table import count_overlaps, write_split
from data_builders.knights_knaves.task import DATA_SOURCE
from data_builders.manifest import find_intact_entry, find_manifest, has_options
from data_builders.rows import count_rows, iter_ground_truths
from data_builders.sources import Source

STATS_FORMAT_VERSION = 1
_STATS_FILE = "stats.json"
_RESERVED_NAMES = re.compile(r"train|eval(_n\d+)?", re.IGNORECASE)
_DESCRIPTION = (
    "Logic puzzles with exactly one solution each, for RL with a binary reward. They are the items of reasoning_gym's "
    "`KnightsKnavesDataset`, which adapts the generator of Xie et al., 2024 (arXiv:2410.23123). No training or "
    "evaluation puzzle repeats another's statements, and no training puzzle is isomorphic to a held-out one. "
    "`stats.json` has every cell's seed and counts, and the overlap checks."
)


def build(
    out: Path,
    options: BuildOptions,
    *,
    exclude: Sequence[str] = (),
    workers: int | None = None,
    overwrite: bool = False,
    allow_overlap: bool = False,
    on_row: Callable[[], object] = lambda: None,
) -> dict[str, Any]:
    """Write the dataset to `out` and return its stats. `exclude` holds `FILE` or `NAME=FILE` texts.

    Unless `allow_overlap` is set, the isomorphs of the other splits in `out` are excluded too.
    Workers are spawned, so a script that calls this needs the usual `if __name__ == "__main__"` guard.
    """
    if workers is not None and workers < 1:
        raise UserError(f"--workers must be at least 1, not {workers}.")
    _count_rows_by_cell(options)  # fails early if a cell is too small
    exclusions = _parse_exclusions(exclude)
    for name, path in exclusions.items():
        if path.resolve() in [(out / f"{split}.parquet").resolve() for split in ("train", "eval", *exclusions)]:
            raise UserError(f"This build would replace {path}, the source of {name}. Give another --out.")
    check_library()

    split_files = {split: f"{split}.parquet" for split in ("train", "eval", *exclusions)}
    files = [*split_files.values(), _STATS_FILE]
    settings = {**asdict(options), "exclude": {name: identify_file(path) for name, path in exclusions.items()}}
    with open_build(out, overwrite=overwrite, allow_overlap=allow_overlap, inputs=list(exclusions.values())) as staging:
        other_splits = [] if allow_overlap else list_other_splits(out, files)
        if overwrite or not stage_earlier_build(out, staging, files, settings):
            if not overwrite:
                _check_earlier_options(out, files, settings)
            paths = {split: staging / file for split, file in split_files.items()}
            workers = workers or get_default_worker_count(options.row_count)
            counts = _write_splits(paths, options, exclusions, other_splits, workers, on_row)
            write_json(staging / _STATS_FILE, {"format_version": STATS_FORMAT_VERSION, "options": settings, **counts})
        write_manifest(
            staging,
            title="Knights and Knaves",
            description=_DESCRIPTION,
            splits=split_files,
            options=settings,
            train_split="train",
            validation_split="eval",
            libraries=[DISTRIBUTION],
            disjoint_from=other_splits,
        )
        return read_versioned_json(staging / _STATS_FILE, STATS_FORMAT_VERSION)


def _write_splits(
    paths: Mapping[str, Path],
    options: BuildOptions,
    exclusions: Mapping[str, Path],
    other_splits: Sequence[Path],
    workers: int,
    on_row: Callable[[], object],
) -> dict[str, Any]:
    """Write each split to its path, and return the counts for `stats.json`."""
    summaries: dict[str, dict[str, Any]] = {}

    def write_records(split: str, records: Iterable[Record]) -> None:
        longest: dict[int, int] = {}

        def measure_record(record: Record) -> Record:
            longest[record.cell.n_people] = max(longest.get(record.cell.n_people, 0), len(record.prompt))
            if split not in exclusions:
                on_row()
            return record

        write_split(paths[split], map(measure_record, records), split)
        summaries[split] = {
            "rows": count_rows(paths[split]),
            "longest_prompt_characters": {str(size): longest[size] for size in sorted(longest)},
        }

    excluded = IsomorphSet()
    for path in other_splits:
        for data_source, ground_truth in iter_ground_truths(path):
            if data_source.startswith(DATA_SOURCE):
                excluded.add(get_statements_json(ground_truth))
    for name, path in exclusions.items():
        write_records(name, _iter_excluded_records(path, excluded))

    with open_record_streams(_count_rows_by_cell(options), options.seed, workers) as streams:
        selection = Selection(streams, excluded)
        for split, rows_per_size in (("eval", options.eval_per_n), ("train", options.train_per_n)):
            cells = iter_row_cells(options.n_people, rows_per_size, options.seed)
            write_records(split, (selection.select_record(cell, split) for cell in cells))

    checks = count_overlaps(paths["train"], paths["eval"], {name: paths[name] for name in exclusions})
    if failed := {check: row_count for check, row_count in checks.items() if row_count}:
        raise RuntimeError(f"The built files failed their overlap checks, so they were not kept: {failed}")
    return {
        "splits": {split: summaries[split] for split in paths},
        "overlap_checks": checks,
        "cells": [
            {**cell._asdict(), "cell_seed": cell.get_seed(options.seed), **asdict(counts)}
            for cell, counts in sorted(selection.counts.items())
        ],
    }


def _check_earlier_options(out: Path, files: Sequence[str], settings: Mapping[str, Any]) -> None:
    """Other options always change `stats.json`, so refuse before minutes of sampling."""
    entry = find_intact_entry(find_manifest(out), out, "train.parquet")
    if entry and not has_options(entry, settings) and (out / _STATS_FILE).exists():
        raise create_overwrite_error(out, [file for file in files if (out / file).exists()])


def _count_rows_by_cell(options: BuildOptions) -> dict[Cell, int]:
    """Return each cell's quota, or raise UserError if it exceeds the cell's capacity."""
    train, evaluation = (
        compute_quotas(options.n_people, row_count) for row_count in (options.train_per_n, options.eval_per_n)
    )
    row_counts = {cell: train[cell] + evaluation[cell] for cell in train}
    for cell, row_count in row_counts.items():
        if (capacity := compute_capacity(cell)) is not None and row_count > capacity:
            raise UserError(
                f"The cell of {cell} has only {capacity:,} distinct puzzles, and its quota is {row_count:,}. "
                f"Lower --train-per-n or --eval-per-n, or remove {cell.n_people} from --n-people."
            )
    return row_counts


def _parse_exclusions(excludes: Sequence[str]) -> dict[str, Path]:
    """Each `FILE` or `NAME=FILE`, by the name of its split."""
    files: dict[str, Path] = {}
    for text in excludes:
        name, _, location = text.partition("=") if "=" in text and not Path(text).exists() else ("", "", text)
        path = Path(location).expanduser()
        if not path.is_file():
            raise UserError(f"--exclude needs a file, and {path} is {'a directory' if path.is_dir() else 'missing'}.")
        name = normalize_split_name(name or path.stem)
        if _RESERVED_NAMES.fullmatch(name):
            name = f"outside_{name}"
        if name.lower() in map(str.lower, files):
            raise UserError(f"Two excluded files would both become the split {name}. Name one: --exclude NAME={path}")
        files[name] = path
    return files


def _iter_excluded_records(path: Path, excluded: IsomorphSet) -> Iterator[Record]:
    """The file's puzzles in order. Each is added to `excluded` as it passes."""
    for puzzle in disambiguate_ids(_read_puzzles(path)):
        excluded.add(puzzle.statements_json)
        yield create_record(puzzle)


def _read_puzzles(path: Path) -> Iterator[Puzzle]:
    source, row = Source(str(path)), 0
    for row, (line, fields) in enumerate(source.iter_records(is_puzzle), start=1):
        try:
            yield read_puzzle(fields)
        except ValueError as error:
            fix = "--exclude takes valid Knights and Knaves puzzles, such as the output of `data import --skip-invalid`"
            raise source.create_error(f"{error}. {fix}", row=row, line=line) from error
    if not row:
        raise source.create_error("it has no rows, so there is nothing to exclude")
