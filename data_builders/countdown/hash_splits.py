"""The six fixed splits. No sampling: SHA-256 of each number multiset decides where it goes."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import combinations_with_replacement, islice
from pathlib import Path

import pyarrow as pa

from data_builders import dataset_directory, rows
from data_builders.countdown.puzzle import Puzzle, format_multiset_key
from data_builders.countdown.solver import reachable_targets
from data_builders.countdown.table import create_table
from data_builders.task import PromptStyle

TARGETS, OOD_TARGETS = (10, 100), (101, 200)
_RAW_FILES = {
    "raw/countdown_3.parquet": ("pool", "dev", "test_id", "test_ood_target"),
    "raw/countdown_4.parquet": ("test_ood_4",),
}
_RAW_COLUMNS = {"id": "prompt_id", "numbers": "numbers", "target": "target", "n_numbers": "n_numbers", "split": "split"}
_DESCRIPTION = (
    "Use each number exactly once, with + - * / and parentheses, to make the target. The puzzles are enumerated with "
    "exact arithmetic and split by the SHA-256 of their numbers, so no held-out combination is in `pool`. They have "
    "three numbers from 1 to 50 and a target from 10 to 100, except that `test_ood_target` has targets from 101 to "
    "200 and `test_ood_4` has four numbers from 1 to 25. `dev200` is the first 200 rows of `dev`. `raw/` holds the "
    "bare puzzles. The construction and the chat prompt follow corbanyax/Countdown-3-Hash-Splits."
)


def create_splits() -> dict[str, list[Puzzle]]:
    """Return the puzzles of each split, by its name."""
    # One cursor serves the three-number splits in turn, so a multiset that one of them skips is in none.
    cursor = _iter_in_hash_order(size=3, max_number=50)
    dev = _select_held_out(cursor, 500, TARGETS)
    test_id = _select_held_out(cursor, 1000, TARGETS)
    test_ood_target = _select_held_out(cursor, 1000, OOD_TARGETS)
    return {
        "pool": [puzzle for puzzles in _iter_puzzles(list(cursor), TARGETS) for puzzle in puzzles],
        "dev": dev,
        "dev200": dev[:200],
        "test_id": test_id,
        "test_ood_target": test_ood_target,
        "test_ood_4": _select_held_out(_iter_in_hash_order(size=4, max_number=25), 1000, TARGETS),
    }


def build(
    out: Path, prompt_style: PromptStyle = PromptStyle.CHAT, *, overwrite: bool = False, allow_overlap: bool = False
) -> dict[str, int]:
    """Write the splits to `out` in `prompt_style`, and return each split's row count."""
    with dataset_directory.open_build(out, overwrite=overwrite, allow_overlap=allow_overlap) as directory:
        tables = {
            split: create_table(puzzles, split=split, prompt_style=prompt_style)
            for split, puzzles in create_splits().items()
        }
        for split, table in tables.items():
            rows.write_table(directory / f"{split}.parquet", table)
        for file, splits in _RAW_FILES.items():
            rows.write_table(directory / file, pa.concat_tables(_select_raw_columns(tables[split]) for split in splits))
        dataset_directory.write_manifest(
            directory,
            title="Countdown puzzles with hash-defined splits",
            description=_DESCRIPTION,
            splits={split: f"{split}.parquet" for split in tables},
            options={"task": "countdown", "prompt_style": prompt_style.value},
            train_split="pool",
            validation_split="dev200",
            raw_text=prompt_style.raw_text,
        )
    return {split: table.num_rows for split, table in tables.items()}


def _hash_key(key: str) -> bytes:
    return sha256(key.encode()).digest()


def _iter_in_hash_order(size: int, max_number: int) -> Iterator[tuple[int, ...]]:
    multisets = combinations_with_replacement(range(1, max_number + 1), size)
    return iter(sorted(multisets, key=lambda numbers: _hash_key(format_multiset_key(numbers))))


def _iter_puzzles(multisets: list[tuple[int, ...]], bounds: tuple[int, int]) -> Iterator[list[Puzzle]]:
    for numbers, targets in zip(multisets, reachable_targets(multisets, *bounds), strict=True):
        yield [Puzzle(numbers, target) for target in targets]


def _select_held_out(cursor: Iterator[tuple[int, ...]], count: int, bounds: tuple[int, int]) -> list[Puzzle]:
    """From each of the next `count` multisets that have a puzzle, the puzzle whose id hashes lowest."""
    chosen: list[Puzzle] = []
    while multisets := list(islice(cursor, count - len(chosen))):
        for puzzles in filter(None, _iter_puzzles(multisets, bounds)):
            chosen.append(min(puzzles, key=lambda puzzle: _hash_key(puzzle.id)))
    return chosen


def _select_raw_columns(table: pa.Table) -> pa.Table:
    fields = table.select(["extra_info"]).flatten()
    return fields.select([f"extra_info.{name}" for name in _RAW_COLUMNS]).rename_columns(list(_RAW_COLUMNS.values()))
