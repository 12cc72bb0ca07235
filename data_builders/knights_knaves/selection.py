"""Generating each cell's items 0, 1, 2, ..., and selecting those that are neither duplicates nor held-out isomorphs.

An item depends only on its cell, the seed and its index, so the number of workers cannot change a dataset.
"""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import ceil
from typing import override

from data_builders.errors import UserError
from data_builders.knights_knaves.cells import Cell
from data_builders.knights_knaves.generator import Record, create_record, generate_puzzle
from data_builders.knights_knaves.isomorphism import IsomorphSet
from data_builders.knights_knaves.statements import get_statements_json

_CHUNK_SIZE = 64
_MIN_ROWS_PER_WORKER = 5000  # starting a worker takes about as long as generating this many rows
_MAX_DEFAULT_WORKERS = 16  # more would only wait for the one process that writes
# In the smallest cell, even the rarest puzzle occurs about once in 3,000 draws.
MAX_REJECTED_SAMPLES = 30_000


def get_default_worker_count(rows: int) -> int:
    """Return the worker count for a build of `rows` rows."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, _MAX_DEFAULT_WORKERS, rows // _MIN_ROWS_PER_WORKER))


@contextmanager
def open_record_streams(
    expected: Mapping[Cell, int], seed: int, workers: int
) -> Iterator[dict[Cell, Iterator[Record]]]:
    """Yield an infinite stream for each cell. `workers` processes prefetch the first `expected[cell]` items."""
    if workers == 1:
        yield {cell: map(partial(_generate_record, cell, cell.get_seed(seed)), count()) for cell in expected}
        return
    # Forking would copy locks held by Arrow's and the progress bar's threads.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), initializer=_initialize_worker)
    max_pending = ceil(4 * workers / len(expected))
    try:
        yield {
            cell: _PrefetchIterator(pool, cell, cell.get_seed(seed), rows, max_pending)
            for cell, rows in expected.items()
        }
    except BrokenProcessPool as error:
        raise UserError("A worker process died, perhaps for lack of memory. Try again with --workers 1.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _generate_record(cell: Cell, cell_seed: int, index: int) -> Record:
    return create_record(generate_puzzle(cell, cell_seed, index))


def _generate_chunk(cell: Cell, cell_seed: int, indices: range) -> list[Record]:
    return [_generate_record(cell, cell_seed, index) for index in indices]


class _PrefetchIterator(Iterator[Record]):
    def __init__(self, pool: Executor, cell: Cell, cell_seed: int, expected: int, max_pending: int) -> None:
        self._pool, self._cell, self._cell_seed = pool, cell, cell_seed
        self._expected, self._max_pending = expected, max_pending
        self._submitted_count = 0
        self._pending: deque[Future[list[Record]]] = deque()
        self._ready: deque[Record] = deque()
        self._prefetch_chunks()

    @override
    def __next__(self) -> Record:
        if not self._ready:
            if not self._pending:  # skipped puzzles have consumed the expected items
                self._submit_chunk(_CHUNK_SIZE)
            self._ready.extend(self._pending.popleft().result())
            self._prefetch_chunks()
        return self._ready.popleft()

    def _prefetch_chunks(self) -> None:
        while len(self._pending) < self._max_pending and self._submitted_count < self._expected:
            self._submit_chunk(min(_CHUNK_SIZE, self._expected - self._submitted_count))

    def _submit_chunk(self, items: int) -> None:
        indices = range(self._submitted_count, self._submitted_count + items)
        self._pending.append(self._pool.submit(_generate_chunk, self._cell, self._cell_seed, indices))
        self._submitted_count += items


def _initialize_worker() -> None:
    """Ignore SIGINT, which the parent handles, and exit with the parent: a pool's worker would block forever."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


@dataclass
class CellCounts:
    draws: int = 0
    distinct: int = 0  # samples whose statements no earlier sample of this size had
    isomorphic_to_excluded: int = 0
    isomorphic_to_eval: int = 0
    train: int = 0
    eval: int = 0


class Selection:
    """Filters `streams`. Select the evaluation rows first, so that they do not depend on the training row count."""

    def __init__(self, streams: Mapping[Cell, Iterator[Record]], excluded: IsomorphSet) -> None:
        self.counts = {cell: CellCounts() for cell in streams}
        self._streams = streams
        self._excluded = excluded
        self._evaluation = IsomorphSet()
        self._seen_ids: set[str] = set()

    def select_record(self, cell: Cell, split: str) -> Record:
        """Return the next usable record of `cell` for `split`, which is "eval" or "train"."""
        counts = self.counts[cell]
        for _ in range(MAX_REJECTED_SAMPLES):
            record = next(self._streams[cell])
            counts.draws += 1
            if record.id in self._seen_ids:
                continue
            self._seen_ids.add(record.id)
            counts.distinct += 1
            statements = get_statements_json(record.ground_truth)
            if statements in self._excluded:
                counts.isomorphic_to_excluded += 1
            elif split == "train" and statements in self._evaluation:
                counts.isomorphic_to_eval += 1
            elif split == "train":
                counts.train += 1
                return record
            else:
                counts.eval += 1
                self._evaluation.add(statements)
                return record
        raise UserError(
            f"The cell of {cell} is exhausted after {counts.eval:,} evaluation and {counts.train:,} training puzzles: "
            f"{MAX_REJECTED_SAMPLES:,} more samples were all duplicates or isomorphs of held-out puzzles. "
            f"Lower --train-per-n or --eval-per-n, or remove {cell.n_people} from --n-people."
        )
