"""The plan of a build: its options, the grid of puzzle shapes, and each cell's seed, quota and capacity."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from random import Random
from typing import NamedTuple, override

from data_builders.errors import UserError
from data_builders.knights_knaves.statements import (
    AND,
    CLAIMS,
    IFF,
    IMPLIES,
    LYING,
    MAX_PEOPLE,
    NOT,
    OR,
    Statement,
    Statements,
    compute_truth_table,
    find_consistent_assignments,
    get_depth,
    get_tautology,
    get_width,
)

MIN_PEOPLE = 2
DEFAULT_SIZES = "3-12"
_SMALL_GRID = ((2, 3), (3, 2), (3, 3))
_LARGE_GRID = (*product((2, 3, 4), repeat=2), (5, 4))


def parse_sizes(text: str) -> tuple[int, ...]:
    """Return the ascending sizes in `text`, such as `3,4,5`, `3-12` or a mix of both."""
    sizes: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        if not match or (first := int(match[1])) > (last := int(match[2] or first)):
            raise UserError(f"--n-people takes numbers and ascending ranges, such as 3,4,5 or 3-12, not {text!r}.")
        _check_sizes((first, last))
        sizes.update(range(first, last + 1))
    return tuple(sorted(sizes))


def _check_sizes(sizes: tuple[int, ...]) -> None:
    for size in sizes:
        if not MIN_PEOPLE <= size <= MAX_PEOPLE:
            raise UserError(f"--n-people must be from {MIN_PEOPLE} to {MAX_PEOPLE}, not {size}.")


@dataclass(frozen=True)
class BuildOptions:
    """Everything that decides a build's bytes, apart from the excluded files."""

    n_people: tuple[int, ...] = parse_sizes(DEFAULT_SIZES)
    train_per_n: int = 10_000
    eval_per_n: int = 100
    seed: int = 20261007

    def __post_init__(self) -> None:
        _check_sizes(self.n_people)
        if not self.n_people or len(set(self.n_people)) < len(self.n_people):
            raise UserError(f"--n-people needs one size or more, each once, not {self.n_people}.")
        for option, row_count in (("--train-per-n", self.train_per_n), ("--eval-per-n", self.eval_per_n)):
            if row_count < 1:
                raise UserError(f"{option} must be at least 1, not {row_count}: verl needs both files.")

    @property
    def row_count(self) -> int:
        return len(self.n_people) * (self.train_per_n + self.eval_per_n)


class Cell(NamedTuple):
    """A puzzle shape: the number of people, and limits on the depth and width of a statement."""

    n_people: int
    depth_constraint: int
    width_constraint: int

    def get_seed(self, build_seed: int) -> int:
        """Hashed, because item `i` is drawn from `seed + i` and so adjacent seeds have items in common.

        48 bits survive the readers that turn JSON numbers or nullable columns into floats.
        """
        text = f"knights_and_knaves:{build_seed}:{self.n_people}:{self.depth_constraint}:{self.width_constraint}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])

    @override
    def __str__(self) -> str:
        return f"{self.n_people} people, depth {self.depth_constraint}, width {self.width_constraint}"


def list_cells(n_people: int) -> list[Cell]:
    """Return the grid's cells for `n_people`."""
    return [Cell(n_people, *shape) for shape in (_SMALL_GRID if n_people <= 5 else _LARGE_GRID)]


def find_smallest_cell(statements: Statements) -> Cell:
    """Return the tightest limits, at least 2 as in the grid, that `statements` satisfy."""
    return Cell(len(statements), max(2, *map(get_depth, statements)), max(2, *map(get_width, statements)))


def compute_quotas(sizes: Sequence[int], rows_per_size: int) -> dict[Cell, int]:
    """Return how many rows `iter_row_cells` takes from each cell, for `sizes` and `rows_per_size`."""
    return {
        cell: len(range(index, rows_per_size, len(cells)))
        for cells in map(_list_rotated_cells, sizes)
        for index, cell in enumerate(cells)
    }


def iter_row_cells(sizes: Sequence[int], rows_per_size: int, seed: int) -> Iterator[Cell]:
    """Yield each row's cell, round-robin over `sizes` and their cells, so that any slice of a file is balanced."""
    grids = [_list_rotated_cells(size) for size in sizes]
    rng = Random(seed)
    for index in range(rows_per_size):
        rng.shuffle(grids)  # or every tenth row would be of one size
        yield from (cells[index % len(cells)] for cells in grids)


def _list_rotated_cells(n_people: int) -> list[Cell]:
    """Each size starts at another cell, so that one round mixes shallow and deep statements."""
    cells = list_cells(n_people)
    first = 3 * n_people % len(cells)
    return cells[first:] + cells[:first]


def compute_capacity(cell: Cell) -> int | None:
    """Return the count of distinct puzzles in `cell`, or None for the larger cells, which are exhausted later."""
    n_people, depth, width = cell
    if depth != 2 or n_people > 3:
        return None
    puzzles = Counter({get_tautology(n_people): 1})  # keyed by the assignments consistent with the speakers so far
    for speaker in range(n_people):
        tables = (
            compute_truth_table(statement, n_people) for statement in _iter_shallow_statements(speaker, n_people, width)
        )
        allowed = Counter(find_consistent_assignments(table, speaker, n_people) for table in tables)
        earlier, puzzles = puzzles, Counter()
        for (remaining, puzzle_count), (consistent, statements) in product(earlier.items(), allowed.items()):
            puzzles[remaining & consistent] += puzzle_count * statements
    return sum(puzzle_count for assignments, puzzle_count in puzzles.items() if assignments.bit_count() == 1)


def _iter_shallow_statements(speaker: int, n_people: int, max_width: int) -> Iterator[Statement]:
    claims = [claim for claim in product(CLAIMS, range(n_people)) if claim != (LYING, speaker)]
    yield from claims
    for operator, width in [(NOT, 1), (IMPLIES, 2), (IFF, 2), *product((AND, OR), range(2, max_width + 1))]:
        yield from ((operator, *operands) for operands in permutations(claims, width))
