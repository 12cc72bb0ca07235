"""The exact solver: the solutions of puzzles, and the targets that a number multiset can reach."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import count
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_builders.countdown import algebra
from data_builders.countdown.plan import LETTER, SUBTRACT, SYMBOLS, Indices, Plan, Values, evaluate_multisets
from data_builders.countdown.puzzle import MAX_STORED, Puzzle, Solution

_LETTERS_TO_FIELDS = str.maketrans({letter: f"{{{index}}}" for index, letter in enumerate(algebra.LETTERS)})
_SHAPE_BITS = 4  # a shape has one hexadecimal digit for each node: its operator, and whether its value is 0


class _Hits(NamedTuple):
    """The final nodes that make their puzzle's target, directly or negated."""

    nodes: Indices
    columns: Indices
    negated: NDArray[np.bool_]


def solve(numbers: Sequence[int], target: int) -> Solution | None:
    """Return a solution that makes `target` from `numbers`, or None. Raises ValueError for invalid `numbers`."""
    return solve_all([Puzzle(tuple(numbers), target)])[0]


def solve_all(puzzles: Sequence[Puzzle]) -> list[Solution | None]:
    """Return `solve` for each of `puzzles`, evaluated in batches."""
    solutions: list[Solution | None] = [None] * len(puzzles)
    multisets = [puzzle.multiset for puzzle in puzzles]
    for values, hits in _find_hits(multisets, [puzzle.target for puzzle in puzzles]):
        shapes, _, fractional = _inspect_nodes(values, hits.nodes, hits.columns)
        distinct, inverse = np.unique(shapes * 2 + hits.negated, return_inverse=True)
        spellings = np.array([_count_spellings(shape >> 1)[shape & 1] for shape in distinct.tolist()], np.int64)[
            inverse
        ]
        order = np.lexsort((hits.negated, hits.nodes, -spellings, fractional, hits.columns))
        columns, starts = np.unique(hits.columns[order], return_index=True)
        best = order[starts]
        results = (
            columns,
            hits.nodes[best],
            hits.negated[best],
            np.add.reduceat(spellings[order], starts),
            fractional[best],
        )
        for column, node, negated, derivations, needs_fractions in zip(
            *(result.tolist() for result in results), strict=True
        ):
            index = values.indices[column]
            pattern, operators = _get_format_string(values.plan, node, negated)
            solutions[index] = Solution(pattern.format(*multisets[index]), derivations, needs_fractions, operators)
    return solutions


def find_solving_patterns(puzzles: Sequence[Puzzle]) -> list[set[str]]:
    """Return the algebraically distinct solutions of each of `puzzles`, with a, b, c, ... for its sorted numbers."""
    patterns: list[set[str]] = [set() for _ in puzzles]
    for values, hits in _find_hits([puzzle.multiset for puzzle in puzzles], [puzzle.target for puzzle in puzzles]):
        for node, column, negated in zip(*(array.tolist() for array in hits), strict=True):
            patterns[values.indices[column]].add(_format_pattern(values.plan, node, negated))
    return patterns


def reachable_targets(multisets: Sequence[tuple[int, ...]], low: int, high: int) -> list[list[int]]:
    """Return the ascending integers from `low` to `high` that each of `multisets` can make."""
    targets: list[list[int]] = [[] for _ in multisets]
    for values in evaluate_multisets(multisets):
        first = values.plan.first_final
        numerators, denominators = values.numerators[first:].T, values.denominators[first:].T
        defined = denominators != 0
        columns, nodes = np.nonzero(defined & (numerators % np.where(defined, denominators, 1) == 0))
        integers = numerators[columns, nodes] // denominators[columns, nodes]
        has_minus = values.plan.has_minus[first + nodes]
        columns, integers = np.append(columns, columns[has_minus]), np.append(integers, -integers[has_minus])
        in_range = (low <= integers) & (integers <= high)
        found: list[set[int]] = [set() for _ in values.indices]
        for column, integer in zip(columns[in_range].tolist(), integers[in_range].tolist(), strict=True):
            found[column].add(integer)
        for index, reachable in zip(values.indices, found, strict=True):
            targets[index] = sorted(reachable)
    return targets


def _clamp_target(numbers: tuple[int, ...], target: int) -> int:
    """Replace a huge unreachable target with the smallest: its products would take memory for every digit and node."""
    if abs(target) <= MAX_STORED:
        return target
    bound = prod(number + 1 for number in numbers)  # exceeds the magnitude of every node
    return target if abs(target) < bound else bound


def _find_hits(multisets: list[tuple[int, ...]], all_targets: list[int]) -> Iterator[tuple[Values, _Hits]]:
    all_targets = list(map(_clamp_target, multisets, all_targets))
    for values in evaluate_multisets(multisets, all_targets):
        first = values.plan.first_final
        numerators, denominators = values.numerators[first:], values.denominators[first:]
        targets = np.array([all_targets[index] for index in values.indices], numerators.dtype)
        # This product may overflow, which adds false candidates but loses none. The division below is exact.
        candidates = np.flatnonzero(abs(numerators) == abs(denominators * targets))
        candidates = candidates[denominators.take(candidates) != 0]
        nodes, columns = np.divmod(candidates, len(targets))
        nodes += first
        hit_numerators, hit_denominators = numerators.take(candidates), denominators.take(candidates)
        is_integer, quotients = hit_numerators % hit_denominators == 0, hit_numerators // hit_denominators
        plain = np.flatnonzero(is_integer & (quotients == targets[columns]))
        negated = np.flatnonzero(is_integer & (quotients == -targets[columns]) & values.plan.has_minus[nodes])
        both = np.append(plain, negated)
        if len(both):
            yield values, _Hits(nodes[both], columns[both], np.arange(len(both)) >= len(plain))


def _inspect_nodes(
    values: Values, nodes: Indices, columns: Indices
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]:
    """For each node: its shape (its tree in postfix, without the letters), that shape's width, and whether it adds
    or subtracts a fraction. No other fraction is forced, because a product can be spelled with its divisions last.
    """
    operators = values.plan.operator[nodes]
    shapes = operators.astype(np.int64) * 2 + (values.numerators[nodes, columns] == 0)
    widths = np.full(len(nodes), _SHAPE_BITS, np.int64)
    fractional = np.zeros(len(nodes), bool)
    inner = np.flatnonzero(operators != LETTER)
    if len(inner):
        children = np.append(values.plan.right[nodes[inner]], values.plan.left[nodes[inner]])
        child_columns = np.append(columns[inner], columns[inner])
        is_fraction = values.numerators[children, child_columns] % values.denominators[children, child_columns] != 0
        child_arrays = (
            array.reshape(2, -1) for array in (*_inspect_nodes(values, children, child_columns), is_fraction)
        )
        for child_shapes, child_widths, child_fractional, child_is_fraction in zip(*child_arrays, strict=True):
            shapes[inner] |= child_shapes << widths[inner]
            widths[inner] += child_widths
            fractional[inner] |= child_fractional | (child_is_fraction & (operators[inner] <= SUBTRACT))
    return shapes, widths, fractional


@cache  # shapes are few: six numbers have some tens of thousands
def _count_spellings(shape: int) -> tuple[int, int]:
    """How many expressions spell a node of this shape, and how many its negation."""
    stack: list[algebra.Signed] = []
    zeros, unused = set(), count()
    for digit in f"{shape:x}":
        operator, is_zero = divmod(int(digit, 16), 2)
        if operator == LETTER:
            stack.append(algebra.create_letter(next(unused)))
        else:
            stack.append(algebra.join_forms(stack.pop(-2), SYMBOLS[operator], stack.pop()))
        if is_zero:
            zeros.add(stack[-1][0].letters)
    form, negated = stack.pop()
    plain, opposite = algebra.count_spellings(form, frozenset(zeros))
    return (opposite, plain) if negated else (plain, opposite)


@lru_cache(maxsize=1 << 15)
def _get_form(plan: Plan, node: int) -> algebra.Signed:
    if node < plan.size:
        return algebra.create_letter(node)
    left, right = _get_form(plan, plan.left.item(node)), _get_form(plan, plan.right.item(node))
    return algebra.join_forms(left, SYMBOLS[plan.operator.item(node)], right)


@lru_cache(maxsize=1 << 17)
def _format_pattern(plan: Plan, node: int, negate: bool) -> str:
    form, negated = _get_form(plan, node)
    return algebra.format_form(form, negated != negate)


@lru_cache(maxsize=1 << 12)
def _get_format_string(plan: Plan, node: int, negate: bool) -> tuple[str, str]:
    """The answer pattern as a format string, and its distinct operators."""
    pattern = _format_pattern(plan, node, negate)
    return pattern.translate(_LETTERS_TO_FIELDS), "".join(symbol for symbol in "+-*/" if symbol in pattern)
