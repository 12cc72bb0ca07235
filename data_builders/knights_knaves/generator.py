"""reasoning_gym's item for a cell seed and an index: its statements, its wording and its row.

The library's sampler tries assignments one at a time; here a statement's truth table is built as it is sampled. It also
calls NumPy for each random number; here the same numbers come from the generator's raw words, in blocks.
Worker processes import this module, so it does not import Arrow.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from math import lcm
from random import Random
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from data_builders.errors import UserError
from data_builders.knights_knaves.cells import Cell
from data_builders.knights_knaves.statements import (
    AND,
    CLAIMS,
    IFF,
    IMPLIES,
    LYING,
    NOT,
    OR,
    Solution,
    Statement,
    Statements,
    compute_truth_table,
    decode_single_assignment,
    encode_json,
    find_consistent_assignments,
    find_unique_solution,
    get_tautology,
    hash_text,
)

DISTRIBUTION = "reasoning-gym"
Node = tuple[int, Statement]  # a truth table and its statement
_NODE_TYPES = (None, NOT, AND, OR, IMPLIES, IFF)  # a statement's possible operators; None is a plain claim
# The doubled braces are in the published prompts, for math datasets too.
PROMPT_SUFFIX = "\nPlease reason step by step, and put your final answer within \\boxed{{}}."


def check_library() -> None:
    """Raise UserError if reasoning_gym is not installed, without importing it."""
    if find_spec("reasoning_gym") is None:
        raise UserError(
            f"Knights and Knaves puzzles are worded by {DISTRIBUTION}, which is not installed. "
            "Install the `knights-knaves` extra: pip install 'verl-puzzles[knights-knaves]'"
        )


@cache
def import_library_module() -> ModuleType:
    """Return reasoning_gym's Knights and Knaves module. The import is lazy, because it takes about a second."""
    check_library()
    return import_module("reasoning_gym.logic.knights_knaves")


@dataclass
class Puzzle:
    statements: Statements
    solution: Solution
    names: Sequence[str]
    terms: Mapping[str, str]
    question: str
    answer: str
    cell: Cell
    cell_seed: int | None = None
    source_index: int | None = None
    id_suffix: str = ""  # distinguishes a second wording of the same statements in one imported file

    @cached_property
    def statements_json(self) -> str:
        return encode_json(self.statements)

    @cached_property
    def id(self) -> str:
        """Up to `id_suffix`, equal for equal statements, whatever the names and the wording."""
        return f"kk{len(self.statements)}:{hash_text(self.statements_json)}{self.id_suffix}"


def generate_puzzle(cell: Cell, cell_seed: int, index: int) -> Puzzle:
    """Return item `index` of `KnightsKnavesDataset` with the settings of `cell` and `seed=cell_seed`."""
    rng = Random(cell_seed + index)
    statements, solution = sample_puzzle(cell, rng.randint(0, 2**32))
    puzzle = format_puzzle(statements, solution, cell, rng.randint(0, 2**32))
    puzzle.cell_seed, puzzle.source_index = cell_seed, index
    return puzzle


def format_puzzle(statements: Statements, solution: Solution, cell: Cell, seed: int) -> Puzzle:
    """Return the puzzle of `statements` and `solution`, worded by reasoning_gym's formatter with `seed`."""
    formatter = import_library_module().KKProblemFormatter(
        seed, {"statements": _SharedTuple(statements), "solution": solution}
    )
    formatter.rng = _FastChoiceGenerator(formatter.rng, len(statements))
    text = formatter.format_problem()
    return Puzzle(statements, solution, text["names"], text["knight_knave"], text["quiz"], text["solution_text"], cell)


class _SharedTuple(tuple[Any, ...]):
    """The formatter deep-copies its statements and never changes them. The copy would cost more than the wording."""

    def __deepcopy__(self, memo: object) -> "_SharedTuple":
        return self


class _FastChoiceGenerator:
    """The same results as `Generator.choice`, which converts its list of texts to an array on every call."""

    def __init__(self, rng: np.random.Generator, n_people: int) -> None:
        self._rng = rng
        self._n_people = n_people
        self._template_indices: list[int] = []

    def choice(self, options: Sequence[Any], size: int | None = None, replace: bool = True) -> Any:
        if size is not None:
            return [options[index] for index in self._rng.choice(len(options), size, replace).tolist()]
        if options is not import_library_module().TEMPLATES:
            return options[int(self._rng.integers(len(options)))]
        if not self._template_indices:  # the formatter's last draws are one sentence template per person
            self._template_indices = self._rng.integers(len(options), size=self._n_people).tolist()[::-1]
        return options[self._template_indices.pop()]


class _RejectedWordError(Exception):
    """NumPy might discard a word of this stream to keep its numbers unbiased, which shifts every later draw."""


def sample_puzzle(cell: Cell, seed: int) -> tuple[Statements, Solution]:
    """Return the first statements of `cell` in the stream of `seed` that have one solution, and that solution."""
    try:
        return _create_fast_sampler(cell)(seed)
    except _RejectedWordError:  # about one puzzle in 100,000
        sampler = import_library_module().KKProblemSampler(seed, *cell)
        while not (solution := find_unique_solution(statements := sampler.sample())):
            pass
        return statements, solution


def _iter_random_values(seed: int, modulus: int, block: int) -> Iterator[bytes]:
    """Yield blocks of random values below `modulus`, one for each 32-bit word of the generator.

    NumPy draws a number below `k` as `word * k >> 32`. When `k` divides `modulus`, that is `value * k // modulus`.
    """
    generator = np.random.PCG64(seed)
    multiplier = np.uint64(modulus)
    while True:
        halves = (generator.random_raw(block).view(np.uint32) * multiplier).view(np.uint32)
        low = halves[::2]
        if low[low.argmin()] < modulus:
            raise _RejectedWordError
        yield halves[1::2].astype(np.uint8).tobytes()


@cache
def _create_fast_sampler(cell: Cell) -> Callable[[int], tuple[Statements, Solution]]:
    """Closures over lookup tables, which Python reads faster than attributes. For one thread at a time."""
    n_people, max_depth, max_width = cell
    modulus = lcm(len(_NODE_TYPES), n_people, max_width - 1)
    block = 8 * n_people * 2 ** (max_depth - 1)
    tautology = get_tautology(n_people)
    operators = [_NODE_TYPES[value * len(_NODE_TYPES) // modulus] for value in range(modulus)]
    widths = [2 + value * (max_width - 1) // modulus for value in range(modulus)]
    claims_by_speaker = [_create_claim_table(speaker, n_people, modulus) for speaker in range(n_people)]
    # Set for each puzzle and each speaker:
    next_value: Callable[[], int] = int
    claims = claims_by_speaker[0]

    def sample_node(depth: int) -> Node:
        operator = operators[next_value()]  # consumed even at depth 1, where it is not used
        if depth == 1 or operator is None:
            while (claim := claims[next_value()][next_value()]) is None:
                pass
            return claim
        depth -= 1
        if operator is NOT:
            table, statement = sample_node(depth)
            return table ^ tautology, (NOT, statement)

        # A choice among one width consumes no random value.
        width = widths[next_value()] if max_width > 2 and (operator is AND or operator is OR) else 2
        first = sample_node(depth)
        while (second := sample_node(depth)) == first:
            pass
        if operator is IMPLIES:
            return (first[0] ^ tautology) | second[0], (IMPLIES, first[1], second[1])
        if operator is IFF:
            return first[0] ^ second[0] ^ tautology, (IFF, first[1], second[1])
        table = first[0] & second[0] if operator is AND else first[0] | second[0]
        operands = (operator, first[1], second[1])
        while len(operands) <= width:
            operand_table, operand = sample_node(depth)
            if operand not in operands:
                table = table & operand_table if operator is AND else table | operand_table
                operands += (operand,)  # type: ignore[assignment]
        return table, operands

    # `table ^ liar[speaker]` is `find_consistent_assignments(table, speaker, ...)` in one operation.
    liar = [find_consistent_assignments(0, speaker, n_people) for speaker in range(n_people)]

    def sample_statements(seed: int) -> tuple[Statements, Solution]:
        nonlocal next_value, claims
        next_value = chain.from_iterable(_iter_random_values(seed, modulus, block)).__next__
        while True:
            assignments, statements = tautology, []
            for speaker in range(n_people):
                claims = claims_by_speaker[speaker]
                table, statement = sample_node(max_depth)
                statements.append(statement)
                if assignments:
                    assignments &= table ^ liar[speaker]
            if solution := decode_single_assignment(assignments, n_people):
                return tuple(statements), solution

    return sample_statements


def _create_claim_table(speaker: int, n_people: int, modulus: int) -> list[list[Node | None]]:
    """The claim that two random values select, as `[first][second]`. None is "I am lying", which is resampled."""
    by_kind = []
    for kind in CLAIMS:
        nodes = [_create_claim(kind, person, n_people) for person in range(n_people)]
        allowed = [None if node[1] == (LYING, speaker) else node for node in nodes]
        by_kind.append([allowed[value * n_people // modulus] for value in range(modulus)])
    return [by_kind[value * len(CLAIMS) // modulus] for value in range(modulus)]


@cache
def _create_claim(kind: str, person: int, n_people: int) -> Node:
    return compute_truth_table((kind, person), n_people), (kind, person)


class Record(NamedTuple):
    """The values of one row, as worker processes send them."""

    id: str
    prompt: str
    ground_truth: str
    cell: Cell
    cell_seed: int | None
    source_index: int | None


def create_record(puzzle: Puzzle) -> Record:
    """Return the row values of `puzzle`."""
    rest = {
        "solution": puzzle.solution,
        "names": puzzle.names,
        "knight_knave_terms": puzzle.terms,
        "difficulty": puzzle.cell._asdict(),
        "answer": puzzle.answer,
        "question": puzzle.question,
        "source_dataset": "knights_knaves",
        "source_index": puzzle.source_index,
    }
    # The statements are most of the encoder's work, and the id has already needed their text.
    ground_truth = f'{{"id":"{puzzle.id}","statements":{puzzle.statements_json},{encode_json(rest)[1:]}'
    prompt = puzzle.question + PROMPT_SUFFIX
    return Record(puzzle.id, prompt, ground_truth, puzzle.cell, puzzle.cell_seed, puzzle.source_index)
