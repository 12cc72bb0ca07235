"""Leaks between files: rows with equal task-defined leak keys or, for tasks without any, equal normalized prompts."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product, repeat
from pathlib import Path
from typing import Any, override

from data_builders.errors import UserError
from data_builders.rows import (
    Messages,
    create_row_error,
    decode_task_truth,
    iter_ground_truths,
    iter_prompts,
    open_parquet,
)
from data_builders.task import get_task
from reward_fns import find_task_spec

KeyKind = tuple[str, str]  # a task's name, and a key of its `get_leak_keys`
PROMPT_KIND = ("", "prompt")  # compared across tasks, because unregistered `data_source` values are arbitrary

_Invariant = tuple[str, Hashable]  # a task's name, and its `get_leak_invariant`
_Keys = dict[KeyKind, dict[Hashable, list[int]]]  # the numbers of the rows that have each leak key
_INVALID_TRUTH = (ValueError, KeyError, TypeError, OverflowError)


@dataclass(frozen=True)
class Leak:
    """One kind of overlap between two files. Row numbers count from 1."""

    file_a: Path
    file_b: Path
    task: str  # empty if `kind` is "prompt"
    kind: str  # a key of the task's `get_leak_keys`, "problem" or "prompt"
    shared: int  # distinct keys that both files have
    rows_a: tuple[int, ...]
    rows_b: tuple[int, ...]
    example: tuple[int, int]  # a row of each file, with the same key

    @override
    def __str__(self) -> str:
        return (
            f"{self.file_a} and {self.file_b} share {_format_count(self.shared, f'{self.task} {self.kind}'.strip())}, "
            f"in {_format_count(len(self.rows_a), 'row')} of the first and {len(self.rows_b):,} of the second "
            f"(for example, row {self.example[0]} and row {self.example[1]})"
        )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def find_leaks(files_a: Sequence[Path], files_b: Sequence[Path]) -> list[Leak]:
    """Return every overlap between one of `files_a`, such as the training files, and one of `files_b`."""
    return _compare_pairs(list(product(map(Path, files_a), map(Path, files_b))))


def find_leaks_among(files: Sequence[Path]) -> list[Leak]:
    """Return every overlap between any two of `files`."""
    return _compare_pairs(list(combinations(files, 2)))


def iter_leak_keys(path: Path) -> Iterator[dict[KeyKind, Hashable]]:
    """Yield the leak keys of each row of `path`, the coarsest last."""
    prompt_keys = _iter_prompt_keys(path) if list_prompt_keyed_sources(path) else repeat({})
    for row_number, (row, keys) in enumerate(zip(iter_ground_truths(path), prompt_keys, strict=False), start=1):
        task_name = get_task_label(row[0])
        yield keys | {(task_name, kind): key for kind, key in _compute_task_keys(path, row_number, *row).items()}


def _iter_prompt_keys(path: Path) -> Iterator[dict[KeyKind, Hashable]]:
    for (data_source, _), prompt in zip(iter_ground_truths(path), iter_prompts(path), strict=True):
        keys: dict[KeyKind, Hashable] = {PROMPT_KIND: hash_prompt(prompt)}
        if (problem_key := get_task(data_source).get_prompt_leak_key(prompt)) is not None:
            keys[get_task_label(data_source), "problem"] = problem_key
        yield keys


def hash_prompt(prompt: Messages) -> str:
    """Return the leak key of `prompt`, ignoring system messages, letter case, spacing and Unicode form."""
    messages = [message for message in prompt if message["role"] != "system"] or prompt
    text = unicodedata.normalize("NFC", " ".join(message["content"] for message in messages).casefold())
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:32]


def list_prompt_keyed_sources(path: Path) -> list[str]:
    """Return the `data_source` values in `path` whose tasks define no leak keys."""
    next(iter_ground_truths(path), None)  # validates the columns
    with open_parquet(path) as file:
        sources = file.read(["data_source"])["data_source"].unique().to_pylist()
    return [source for source in sources if source is not None and not get_task(source).has_override("get_leak_keys")]


@cache
def get_task_label(data_source: str) -> str:
    """Return the name of the task of `data_source`, or `data_source` itself if none is registered."""
    spec = find_task_spec(data_source)
    return spec.name if spec else data_source


def _compare_pairs(pairs: Sequence[tuple[Path, Path]]) -> list[Leak]:
    """`get_leak_keys` can be expensive, so it runs only for rows whose invariant occurs in the other file."""
    invariants = {path: _read_invariants(path) for path in dict.fromkeys(path for pair in pairs for path in pair)}
    distinct = {path: set(values) for path, values in invariants.items()}
    candidates: dict[Path, set[_Invariant]] = defaultdict(set)
    for a, b in pairs:
        common = distinct[a] & distinct[b]
        candidates[a] |= common
        candidates[b] |= common
    keys = {path: _read_keys(path, (value in candidates[path] for value in invariants[path])) for path in invariants}
    prompt_keyed = set(filter(list_prompt_keyed_sources, invariants))
    for path in {path for pair in pairs if prompt_keyed.intersection(pair) for path in pair}:
        for row_number, row_keys in enumerate(_iter_prompt_keys(path), start=1):
            for kind, key in row_keys.items():
                keys[path][kind][key].append(row_number)
    return [leak for a, b in pairs for leak in _compare_keys(a, keys[a], b, keys[b])]


def _read_invariants(path: Path) -> list[_Invariant]:
    invariants = []
    for row_number, (data_source, stored) in enumerate(iter_ground_truths(path), start=1):
        try:
            invariants.append((get_task_label(data_source), get_task(data_source).get_leak_invariant(stored)))
        except _INVALID_TRUTH as error:
            raise _create_truth_error(path, row_number, error) from error
    return invariants


def _read_keys(path: Path, mask: Iterable[bool]) -> _Keys:
    keys: _Keys = defaultdict(lambda: defaultdict(list))
    for row_number, ((source, stored), is_candidate) in enumerate(zip(iter_ground_truths(path), mask, strict=True), 1):
        if is_candidate:
            task_name = get_task_label(source)
            for kind, key in _compute_task_keys(path, row_number, source, stored).items():
                keys[task_name, kind][key].append(row_number)
    return keys


def _compute_task_keys(path: Path, row_number: int, data_source: str, stored: Any) -> dict[str, Hashable]:
    try:
        return get_task(data_source).get_leak_keys(decode_task_truth(path, row_number, data_source, stored))
    except _INVALID_TRUTH as error:
        raise _create_truth_error(path, row_number, error) from error


def _create_truth_error(path: Path, row_number: int, error: Exception) -> UserError:
    cause = f"the ground truth has no {error}" if isinstance(error, KeyError) else str(error)
    return create_row_error(path, row_number, cause.split(". ")[0].rstrip("."))


def _compare_keys(file_a: Path, keys_a: _Keys, file_b: Path, keys_b: _Keys) -> Iterator[Leak]:
    for (task, kind), in_a in keys_a.items():
        in_b = keys_b.get((task, kind), {})
        if shared := [key for key in in_a if key in in_b]:
            rows_a, rows_b = (tuple(sorted(row for key in shared for row in side[key])) for side in (in_a, in_b))
            yield Leak(
                file_a, file_b, task, kind, len(shared), rows_a, rows_b, (in_a[shared[0]][0], in_b[shared[0]][0])
            )
