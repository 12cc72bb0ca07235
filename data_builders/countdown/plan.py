"""Every algebraically distinct expression over n letters, once, as arrays that the solver evaluates in bulk.

An expression and its negation share one node. Six letters then need 443,825 final nodes, where writing out every
order, bracketing and operator gives 30,965,760 expressions.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_builders.countdown.puzzle import check_numbers

Indices = NDArray[np.intp]

LETTER, ADD, SUBTRACT, MULTIPLY, DIVIDE = range(1, 6)
SYMBOLS = {ADD: "+", SUBTRACT: "-", MULTIPLY: "*", DIVIDE: "/"}
_BATCH_ELEMENTS = 1 << 18  # nodes times puzzles in one batch: small enough to stay in the CPU cache

# Kinds of node: one letter, a sum, a product with no divisor, a product with one.
_ANY, _TERM, _FACTOR, _UNDIVIDED, _QUOTIENT = "lspq", "lpq", "ls", "lsp", "q"
# A sum or product has one decomposition: the term or factor that holds its highest letter, and the rest.
# (operator, kinds of the rest, kinds of that part, the result's kind, whether that part is the left operand)
_RULES = (
    (ADD, _ANY, _TERM, "s", False),
    (SUBTRACT, _ANY, _TERM, "s", False),
    (MULTIPLY, _UNDIVIDED, _FACTOR, "p", False),
    (MULTIPLY, _QUOTIENT, _FACTOR, "q", False),
    (DIVIDE, _ANY, _FACTOR, "q", False),
    (DIVIDE, _UNDIVIDED, _FACTOR, "q", True),
)


@dataclass(frozen=True, eq=False)
class Plan:
    """Node i is `left[i] operator[i] right[i]`. The letters come first and the nodes that use every letter last."""

    size: int
    operator: NDArray[np.int8]
    left: Indices
    right: Indices
    has_minus: NDArray[np.bool_]  # only then can the node's negation be written without a unary minus
    steps: tuple[tuple[int, slice], ...]  # runs of one operator, each needing only earlier runs
    first_final: int


@cache
def build_plan(size: int) -> Plan:
    """Return the plan for `size` numbers."""
    letters = np.arange(size)
    nodes: defaultdict[tuple[int, str], list[Indices]] = defaultdict(list)
    for index in range(size):
        nodes[1 << index, "l"].append(letters[index : index + 1])

    @cache
    def get_nodes(subset: int, kinds: str) -> Indices:
        return np.concatenate([letters[:0], *(run for kind in kinds for run in nodes[subset, kind])])

    lefts, rights, steps = [letters], [letters], []
    count, first_final = size, 0
    for used in range(2, size + 1):
        first_final = count
        for operator, rest_kinds, part_kinds, result_kind, part_first in _RULES:
            start = count
            for rest, part in _iter_partitions(size, used):
                xs, ys = get_nodes(rest, rest_kinds), get_nodes(part, part_kinds)
                if part_first:
                    xs, ys = ys, xs
                lefts.append(xs.repeat(len(ys)))
                rights.append(ys[None].repeat(len(xs), axis=0).ravel())
                nodes[rest | part, result_kind].append(np.arange(count, count + len(xs) * len(ys)))
                count += len(xs) * len(ys)
            steps.append((operator, slice(start, count)))

    left, right = np.concatenate(lefts), np.concatenate(rights)
    operators, has_minus = np.full(count, LETTER, np.int8), np.zeros(count, bool)
    for operator, run in steps:
        operators[run] = operator
        has_minus[run] = operator == SUBTRACT or has_minus[left[run]] | has_minus[right[run]]
    return Plan(size, operators, left, right, has_minus, tuple(steps), first_final)


def _iter_partitions(size: int, used: int) -> Iterator[tuple[int, int]]:
    """Each set of `used` letters, partitioned in two in every way: the rest, and the part with the highest letter."""
    for subset in range(1 << size):
        if subset.bit_count() == used:
            rest = lower = subset ^ (1 << (subset.bit_length() - 1))
            while rest:
                yield rest, subset ^ rest
                rest = (rest - 1) & lower


class Values(NamedTuple):
    """Unreduced fractions, indexed [node, puzzle]. A denominator of 0 marks a division by zero."""

    plan: Plan
    indices: list[int]  # of these puzzles in the caller's sequence
    numerators: NDArray[Any]
    denominators: NDArray[Any]


def evaluate_multisets(multisets: Sequence[tuple[int, ...]], targets: Sequence[int] | None = None) -> Iterator[Values]:
    """Yield the node values of `multisets`, in batches of one size and an integer type that also holds `targets`."""
    groups = defaultdict(list)
    for index, numbers in enumerate(multisets):
        check_numbers(numbers)
        groups[len(numbers), _select_integer_type(numbers, targets[index] if targets else 0)].append(index)
    for (size, integer_type), indices in groups.items():
        plan = build_plan(size)
        batch_size = max(1, _BATCH_ELEMENTS // len(plan.operator))
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            inputs: NDArray[Any] = np.array([multisets[index] for index in batch], integer_type).T
            yield Values(plan, batch, *_compute_fractions(plan, inputs))


def _select_integer_type(numbers: tuple[int, ...], target: int) -> type:
    # |numerator| + |denominator| of a result is at most the product of its operands' sums, so this bounds every node.
    bound = max(prod([number + 1 for number in numbers]), abs(target))
    return np.int32 if bound < 2**31 else np.int64 if bound < 2**63 else object


def _compute_fractions(plan: Plan, inputs: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    numerators = np.empty((len(plan.operator), inputs.shape[1]), inputs.dtype)
    denominators = np.empty_like(numerators)
    numerators[: plan.size], denominators[: plan.size] = inputs, 1
    for operator, run in plan.steps:
        a, b = numerators.take(plan.left[run], 0), denominators.take(plan.left[run], 0)
        c, d = numerators.take(plan.right[run], 0), denominators.take(plan.right[run], 0)
        if operator == DIVIDE:
            c[d == 0] = 0  # or dividing by an undefined value would give a well-defined 0
            c, d = d, c
        np.multiply(b, d, out=denominators[run])
        if operator in (MULTIPLY, DIVIDE):
            np.multiply(a, c, out=numerators[run])
        else:
            a *= d
            c *= b
            (np.add if operator == ADD else np.subtract)(a, c, out=numerators[run])
    return numerators, denominators
