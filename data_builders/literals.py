"""Nested values that a table stores as text."""

import ast
import json
from contextlib import suppress
from typing import Any

# A syntax tree is far larger than its text. Generated statements have at most about half this many characters.
MAX_LITERAL_CHARACTERS = 250_000


class CsvRecord(dict[str, Any]):
    """A record whose cells a spreadsheet may have formatted by its locale, as in `2,5` for 2.5."""


def parse_literal(field: str, value: Any) -> Any:
    """`value`, or what it encodes if it is JSON text or a Python literal. The text is never executed."""
    if not isinstance(value, str):
        return value
    if len(value) > MAX_LITERAL_CHARACTERS:
        raise ValueError(f"`{field}` has {len(value):,} characters, and the limit is {MAX_LITERAL_CHARACTERS:,}")
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    try:
        return ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"`{field}` is neither JSON nor a plain Python literal: {value!r:.60}") from error
