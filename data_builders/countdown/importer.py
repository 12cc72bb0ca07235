"""Reading a Countdown puzzle from an external record. This module is a `TaskImporter`."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from data_builders.countdown.puzzle import MAX_NUMBERS, MAX_STORED, UNSOLVABLE, Puzzle, check_numbers
from data_builders.countdown.table import create_table as create_table  # part of `TaskImporter`
from data_builders.literals import parse_literal
from data_builders.rows import Messages

_NUMBER_COLUMNS = ("nums", "numbers")
FIELDS: tuple[str, ...] = (*_NUMBER_COLUMNS, "target")
REQUIREMENT = "Countdown needs `nums` or `numbers`, and `target`"
_MAX_LIST_CHARACTERS = 1000
_CLOSING = {"[": "]", "(": ")", "{": "}"}
# "24.0" is how pandas saves 24. "1.000" is rejected: many locales read it as a thousand.
_INTEGER = re.compile(r"([+-]?(?:0|[1-9][0-9]{0,30}))(?:\.(?:0{0,2}|0{4,}))?")
_COMMA_INSIDE_A_NUMBER = re.compile(r"[0-9],([0-9]{3}|0+)\b")


def is_puzzle(record: Mapping[str, Any]) -> bool:
    """Return whether `record` has this task's fields."""
    return bool(_find_stated_puzzles(record))


def read_puzzle(record: Mapping[str, Any]) -> Puzzle:
    """Return the puzzle in `record`. Raises ValueError if it is invalid, or is stated twice inconsistently."""
    stated = _find_stated_puzzles(record)
    if not stated:
        raise ValueError("it needs `nums` or `numbers`, and `target`")
    puzzle, *others = [
        Puzzle(_parse_numbers(numbers), _parse_integer(target, "the target")) for numbers, target in stated
    ]
    for other in others:
        if other != puzzle and other.id != puzzle.id:
            raise ValueError(f"its columns give two different puzzles, {puzzle.id} and {other.id}. Remove one of them")
    return puzzle


def count_unsolvable(table: pa.Table) -> int:
    """Return how many rows of `table`, a result of `create_table`, have no solution."""
    return len(table.filter(pc.field("extra_info", "difficulty") == UNSOLVABLE))


def disambiguate_ids(puzzles: Iterable[Puzzle]) -> Iterable[Puzzle]:
    """Return `puzzles` unchanged: those that differ only in number order accept the same responses."""
    return puzzles


def is_raw_text(prompt: Messages) -> bool:
    """Return whether the model must receive `prompt` without chat markup."""
    return len(prompt) == 1  # only the chat style has a system message


def _find_stated_puzzles(record: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """The numbers and target in the columns and the ground truth; failing those, in `metadata` or `extra_info`."""
    reward_model = _parse_mapping(record.get("reward_model"))
    ground_truth = _parse_mapping((reward_model or record).get("ground_truth"))
    return (
        _get_puzzle_fields(record) + _get_puzzle_fields(ground_truth)
        or _get_puzzle_fields(_parse_mapping(record.get("metadata")))
        or _get_puzzle_fields(_parse_mapping(record.get("extra_info")))
    )


def _get_puzzle_fields(fields: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    return (
        [(fields[name], fields["target"]) for name in _NUMBER_COLUMNS if name in fields] if "target" in fields else []
    )


def _parse_mapping(value: Any) -> Mapping[str, Any]:
    """The non-null fields of a struct or of its text. Arrow fills with null the fields that only other rows have."""
    if value is not None:
        with suppress(ValueError):
            if isinstance(fields := parse_literal("value", value), Mapping):
                return {name: item for name, item in fields.items() if item is not None}
    return {}


def _parse_numbers(value: Any) -> tuple[int, ...]:
    items = _split_list(value) if isinstance(value, str) and len(value) <= _MAX_LIST_CHARACTERS else value
    if not isinstance(items, (list, tuple)) or len(items) < 2:
        raise ValueError(
            f"the numbers are {_format_value(value)}. Write 2 to {MAX_NUMBERS} of them, as [3, 4, 8] or 3 4 8"
        )
    numbers = tuple([_parse_integer(item, "one of the numbers") for item in items])
    check_numbers(numbers)
    return numbers


def _split_list(text: str) -> list[str]:
    """Split on one kind of separator only, so that "1,200 5 7" is refused and not read as four numbers."""
    text = text.strip()
    if text and _CLOSING.get(text[0]) == text[-1]:
        text = text[1:-1].strip()
    if ", " in text and _COMMA_INSIDE_A_NUMBER.search(text):
        raise ValueError(f"the commas in {_format_value(text)} can be read in two ways. Write no comma inside a number")
    separator = next((character for character in ";|," if character in text), None)
    return [item.strip().strip("'\"") for item in text.removesuffix(separator or "").split(separator)]


def _parse_integer(value: Any, label: str) -> int:
    if type(value) is int:
        number = value
    elif isinstance(value, str) and (match := _INTEGER.fullmatch(value.strip())):
        number = int(match[1])
    elif isinstance(value, (float, Decimal)) and abs(float(value)) < 2**53 and value == int(value):
        number = int(value)  # a larger float has lost digits
    else:
        raise ValueError(f"{label} is {_format_value(value)}. Write an integer in plain digits, such as 1200")
    if abs(number) > MAX_STORED:
        raise ValueError(f"{label} exceeds {MAX_STORED:,}, the largest that a row can store")
    return number


def _format_value(value: Any) -> str:
    return "missing" if value in (None, "") else reprlib.repr(value)
