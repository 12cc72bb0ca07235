"""A puzzle with its id and size limits, its solution, and its heuristic difficulty."""

from collections.abc import Iterable
from functools import lru_cache
from math import log2
from typing import NamedTuple

from data_builders.countdown.algebra import count_expressions

MAX_NUMBERS = 6
MAX_DIGITS = 175  # in all the numbers together, so that a solution fits the verifier's 200 characters
MAX_STORED = 2**63 - 1  # rows hold numbers as int64
UNSOLVABLE = "unsolvable"
MEDIUM_FROM, HARD_FROM = 6.0, 8.0
_OPERATOR_WEIGHTS = {"+": 0.5, "-": 0.5, "*": 1.0, "/": 1.0}


class Puzzle(NamedTuple):
    numbers: tuple[int, ...]
    target: int

    @property
    def multiset(self) -> tuple[int, ...]:
        return tuple(sorted(self.numbers))

    @property
    def id(self) -> str:
        return f"{format_multiset_key(self.numbers)}={self.target}"


class Solution(NamedTuple):
    expression: str  # free of fractions if any solution is; among those, the one with the most spellings
    derivations: int  # how many of the `algebra.count_expressions` well-formed expressions are correct
    needs_fractions: bool
    operators: str  # the distinct ones in `expression`


def format_multiset_key(numbers: Iterable[int]) -> str:
    """Return the text that identifies `numbers` in any order, such as `cd3:3-4-8`."""
    ordered = sorted(numbers)
    return f"cd{len(ordered)}:{'-'.join(map(str, ordered))}"


def check_numbers(numbers: tuple[int, ...]) -> None:
    """Raise ValueError if `numbers` exceeds the solver's limits."""
    if not 1 <= len(numbers) <= MAX_NUMBERS:
        raise ValueError(f"the solver takes 1 to {MAX_NUMBERS} numbers, and this puzzle has {len(numbers)}")
    if min(numbers) < 0:
        raise ValueError(f"{min(numbers)} is negative, and an answer cannot write a negative number")
    if max(numbers) > MAX_STORED and (max(numbers) >= 10**MAX_DIGITS or len("".join(map(str, numbers))) > MAX_DIGITS):
        raise ValueError(f"the numbers have more than {MAX_DIGITS} digits in all, which is too long for an answer")


# The difficulty is deterministic, but calibrated on no model or person.
class Rating(NamedTuple):
    """Named as in `extra_info`."""

    difficulty: str
    difficulty_score: float | None
    derivations: int
    needs_fractions: bool | None
    operator_variety: int | None


def rate_difficulty(size: int, solution: Solution | None) -> Rating:
    """Return the rating of a puzzle with `size` numbers and `solution`, which is None if it is unsolvable."""
    if solution is None:
        return Rating(UNSOLVABLE, None, 0, None, None)
    return _compute_rating(size, solution.derivations, solution.needs_fractions, solution.operators)


@lru_cache(maxsize=1 << 12)
def _compute_rating(size: int, derivations: int, needs_fractions: bool, operators: str) -> Rating:
    rarity = log2(count_expressions(size) / derivations)
    score = rarity + 3 * needs_fractions + sum(_OPERATOR_WEIGHTS[symbol] for symbol in operators) + 0.5 * (size - 3)
    score = round(score, 3)  # the last bits of a logarithm differ between C libraries, and the files must not
    band = "easy" if score < MEDIUM_FROM else "medium" if score < HARD_FROM else "hard"
    return Rating(band, score, derivations, needs_fractions, len(operators))
