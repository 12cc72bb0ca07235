"""Reading external rows: Logic-RL's, reasoning_gym's and our own format. This module is a `TaskImporter`.

The statements define the puzzle. A row's wording is kept, without chat markup; a row that has none gets a generated
wording. The answer is solved from the statements, and a row that states another is rejected.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from data_builders.errors import UserError
from data_builders.knights_knaves.cells import Cell, find_smallest_cell
from data_builders.knights_knaves.generator import PROMPT_SUFFIX, Puzzle, create_record, format_puzzle
from data_builders.knights_knaves.statements import (
    Solution,
    Statements,
    encode_json,
    find_unique_solution,
    hash_text,
    read_statements,
)
from data_builders.knights_knaves.table import create_record_table
from data_builders.knights_knaves.task import DATA_SOURCE, find_declared_cell, format_boxed
from data_builders.literals import parse_literal
from data_builders.rows import Messages
from reward_fns import compute_score
from reward_fns.reasoning import strip_reasoning

Fields = Mapping[str, Any]

_FORMAT_HINT = "(Format your answer like:"
_SOLUTION_TEXT_FIELDS = ("solution_text", "solution_text_format")
FIELDS: tuple[str, ...] = ("statements", "question", "names", "knight_knave_terms", "solution", "answer")
REQUIREMENT = "Knights and Knaves needs `statements`"
_ANSWER_BLOCK = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def is_puzzle(record: Fields) -> bool:
    """Return whether `record` has this task's fields."""
    with suppress(ValueError):
        return "statements" in record or "statements" in _collect_fields(record)
    return False


def read_puzzle(record: Fields) -> Puzzle:
    """Return the puzzle in `record`, or raise ValueError with the cause if it cannot be scored."""
    fields = _collect_fields(record)
    if "statements" not in fields:
        raise ValueError("it has no `statements`, as a column or in its ground truth")
    statements = read_statements(fields["statements"])
    solution = find_unique_solution(statements)
    if solution is None:  # the reward would accept a wrong assignment, or reject a correct one
        raise ValueError("its statements do not have exactly one solution")
    wording = _Wording.from_fields(fields, len(statements))
    for name, assignment in _read_stated_solutions(fields, len(statements), wording).items():
        if assignment != solution:
            raise ValueError(f"its `{name}` is not the solution of its statements")

    cell = _read_cell(fields, statements)
    if wording:
        text = wording.names, wording.terms, wording.question, wording.format_answer(solution)
        puzzle = Puzzle(statements, solution, *text, cell)
    else:
        puzzle = format_puzzle(statements, solution, cell, seed=int(hash_text(encode_json(statements)), 16))
    cell_seed, source_index = (_read_int64(fields.get(name)) for name in ("cell_seed", "source_index"))
    return replace(puzzle, cell_seed=cell_seed, source_index=source_index)


def disambiguate_ids(puzzles: Iterable[Puzzle]) -> Iterator[Puzzle]:
    """Yield `puzzles`, suffixing the id of each additional wording: a response to one does not answer another."""
    first_wordings: dict[str, str] = {}
    for puzzle in puzzles:
        wording = hash_text(encode_json([puzzle.question, puzzle.answer]))[:8]
        is_first = first_wordings.setdefault(puzzle.id, wording) == wording
        yield puzzle if is_first else replace(puzzle, id_suffix=f"-{wording}")


def is_raw_text(prompt: Messages) -> bool:
    """Return whether the model must receive `prompt` without chat markup."""
    return False


def create_table(puzzles: Sequence[Puzzle], *, split: str, prompt_style: str = "chat") -> pa.Table:
    """Return `puzzles` as verl rows of `split`. `prompt_style` must be chat."""
    if prompt_style != "chat":
        raise UserError(f"Knights and Knaves has one prompt, and no `{prompt_style}` style. Remove --prompt-style.")
    return create_record_table([create_record(puzzle) for puzzle in puzzles], split)


def count_unsolvable(table: pa.Table) -> int:
    """Return how many rows of `table` have no solution, which only imports by version 0.1.0 can contain."""
    # Quotes inside a JSON string are escaped, so no question can match.
    return len(table.filter(pc.match_substring(pc.field("reward_model", "ground_truth"), '"solution":null')))


class _Wording:
    """A row's own question, with the names and the two role words that it uses."""

    def __init__(self, question: str, names: list[str], terms: dict[str, str]) -> None:
        self.names, self.terms = names, terms
        self.question = question.strip().removesuffix(PROMPT_SUFFIX)
        for word in (*names, terms["knight"], terms["knave"]):
            if word not in self.question:
                raise ValueError(f"its question never mentions {word!r:.40}, one of its names or role words")
        if _FORMAT_HINT not in self.question:
            choices = [f"{name} is a {terms['knight']}/{terms['knave']}" for name in names]
            self.question += f' {_FORMAT_HINT} "{_format_list(choices)}")'
        self.parse_answer(
            self.format_answer((True,) * len(names))
        )  # raises unless the scorer can work with these words

    @classmethod
    def from_fields(cls, fields: Fields, n_people: int) -> "_Wording | None":
        question = fields.get("question", fields.get("quiz"))
        if not isinstance(question, str) or "names" not in fields:
            return None
        names = _split_words(fields["names"])
        if len(names) != n_people:
            raise ValueError(f"it has {n_people} statements but {len(names)} one-word `names`")
        return cls(question, names, _read_terms(fields))

    def format_answer(self, assignment: Solution) -> str:
        roles = [self.terms["a_knight" if truthful else "a_knave"] for truthful in assignment]
        return _format_list([f"{name} is {role}" for name, role in zip(self.names, roles, strict=True)]) + "."

    def parse_answer(self, answer: str) -> Solution:
        """The assignment that the scorer finds in `answer`; empty if it finds none."""
        truth = {
            "names": self.names,
            "knight_knave_terms": self.terms,
            "answer": self.format_answer((True,) * len(self.names)),
        }
        try:
            return tuple(
                letter == "T" for letter in str(compute_score(DATA_SOURCE, format_boxed(answer), truth)["pred"])
            )
        except ValueError as error:
            raise ValueError("its names and role words must be distinct words of letters only") from error


def _collect_fields(record: Fields) -> dict[str, Any]:
    """The columns and what is nested in them, without empty values. The ground truth takes precedence."""
    reward_model = _parse_struct(record.get("reward_model"))
    ground_truth = reward_model.get("ground_truth") if isinstance(reward_model, Mapping) else record.get("ground_truth")
    extra_info, metadata = (_parse_struct(record.get(name)) for name in ("extra_info", "metadata"))
    layers = [extra_info, record, metadata, parse_literal("ground_truth", ground_truth or None)]
    pairs = (pair for layer in layers if isinstance(layer, Mapping) for pair in layer.items())
    return {name: value for name, value in pairs if value is not None and value != ""}


def _parse_struct(value: Any) -> Any:
    """CSV files, and some parquet exports, store a struct as text. Other text is not a struct, and is ignored."""
    with suppress(ValueError):
        return parse_literal("value", value)
    return None


def _read_terms(fields: Fields) -> dict[str, str]:
    name = "knight_knave_terms" if "knight_knave_terms" in fields else "knight_knave"
    given = parse_literal(name, fields.get(name, {"knight": "knight", "knave": "knave"}))
    if not isinstance(given, Mapping) or not all(isinstance(given.get(role), str) for role in ("knight", "knave")):
        raise ValueError(f"`{name}` must give the words for `knight` and `knave`")
    roles = {role: given[role] for role in ("knight", "knave")}
    with_article = {f"a_{role}": str(given.get(f"a_{role}") or f"a {word}") for role, word in roles.items()}
    return roles | with_article | {role.capitalize(): word.capitalize() for role, word in roles.items()}


def _read_stated_solutions(fields: Fields, n_people: int, wording: _Wording | None) -> dict[str, Solution]:
    stated = {}
    if "solution" in fields:
        flags = [word.lower() for word in _split_words(fields["solution"])]
        stated["solution"] = tuple(_FLAGS[flag] for flag in flags) if set(flags) <= _FLAGS.keys() else ()
    if wording:
        stated |= {name: wording.parse_answer(str(fields[name])) for name in _SOLUTION_TEXT_FIELDS if name in fields}
    if wording and "answer" in fields:
        # Supervised datasets keep a model's full response in `answer`. It is the label only where there is no other.
        answer = str(fields["answer"])
        final_text = strip_reasoning(answer) or ""
        final_text = next(reversed(_ANSWER_BLOCK.findall(final_text)), final_text)
        assignment = wording.parse_answer(final_text)
        if not stated or (final_text == answer and len(assignment) == n_people):
            stated["answer"] = assignment
    for name, assignment in stated.items():
        if len(assignment) != n_people:
            raise ValueError(f"its `{name}` does not give each of its {n_people} people one role: {fields[name]!r:.60}")
    return stated


def _read_cell(fields: Fields, statements: Statements) -> Cell:
    """The row's declared limits, if its statements satisfy them; else the tightest limits that they satisfy."""
    smallest = find_smallest_cell(statements)
    cell = find_declared_cell(fields.get("difficulty")) or find_declared_cell(fields) or smallest
    is_satisfied = all(minimum <= limit < 2**63 for minimum, limit in zip(smallest, cell, strict=True))
    return cell if is_satisfied and cell.n_people == smallest.n_people else smallest


def _split_words(value: Any) -> list[str]:
    """A list's items, also when a CSV cell spells the list out, with or without brackets, quotes and commas."""
    return list(map(str, value)) if isinstance(value, list | tuple) else re.findall(r"\w+", str(value))


def _read_int64(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**63 else None


def _format_list(parts: list[str]) -> str:
    return ", ".join([*parts[:-1], f"and {parts[-1]}"]) if len(parts) > 1 else parts[0]
