"""The reference answers in a math ground truth: text, a number, a list or a struct."""

import json
import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from .extraction import MAX_ANSWER_CHARACTERS, extract_reference

ANSWER_FIELDS = ("answer", "final_answer", "ground_truth", "target")
MAX_TEXT_CHARACTERS = 1_000_000  # of a ground truth with its worked solution
MAX_LIST_LENGTH = 32
MAX_NESTING_DEPTH = 4
FLOAT_DIGITS = 15  # what float64 keeps of any decimal

_SERIALIZED = re.compile(r"""\[?\s*\{\s*["']|\[\s*["']|\[\s*\]""")  # not [1, 2], which is an interval


class AmbiguousListError(ValueError):
    """A ground truth lists several answers, and does not say whether a response needs one or all of them."""


def parse_references(
    ground_truth: Any, answer_list: str | None = None, decode: Callable[[str], Any] = json.loads
) -> list[str]:
    """Return the answers in `ground_truth` of which each alone is correct. Raises ValueError if it is invalid.

    `answer_list`, by default the struct's field of that name, says whether a response needs "any" or "all" of several
    listed answers. `decode` parses a list or struct that is stored as text.
    """
    if isinstance(ground_truth, str) and _SERIALIZED.match(ground_truth.strip()):
        ground_truth = decode(ground_truth)
    if isinstance(ground_truth, Mapping):
        answer_list = answer_list or ground_truth.get("answer_list")
    answers = _list_answers(ground_truth, decode, MAX_NESTING_DEPTH)
    if len(set(answers)) > 1 and answer_list not in ("any", "all"):
        raise AmbiguousListError(
            f"the ground truth lists several answers, {answers!r:.80}. Give `data import` the option `--constant "
            "answer_list=any` if each alone is correct, or `--constant answer_list=all` if a response must give all"
        )
    references = [", ".join(answers)] if answer_list == "all" else list(dict.fromkeys(answers))
    if (length := max(map(len, references))) > MAX_ANSWER_CHARACTERS:
        raise ValueError(
            f"the answer has {length:,} characters, and the limit is {MAX_ANSWER_CHARACTERS:,}. "
            "Give only the final answer, or put it in \\boxed{}"
        )
    return references


def _list_answers(value: Any, decode: Callable[[str], Any], remaining_depth: int) -> list[str]:
    """Test cases or another task's JSON, read as math, would make every response wrong, so they are rejected."""
    value = value.tolist() if hasattr(value, "tolist") else value  # numpy
    if isinstance(value, str):
        if len(value) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"the ground truth has more than {MAX_TEXT_CHARACTERS:,} characters. Remove the row")
        if _SERIALIZED.match(value := value.strip()):
            value = decode(value)
        elif reference := extract_reference(value):
            return [reference]
    if isinstance(value, Mapping) and remaining_depth:
        fields = {name: item for name, item in value.items() if item is not None}
        name = next((name for name in ANSWER_FIELDS if name in fields), None)
        if name and not any(isinstance(item, list | Mapping) for key, item in fields.items() if key != name):
            return _list_answers(fields[name], decode, remaining_depth - 1)
    if isinstance(value, list) and 0 < len(value) <= MAX_LIST_LENGTH and remaining_depth:
        return [answer for item in value for answer in _list_answers(item, decode, remaining_depth - 1)]
    if type(value) is float and math.isfinite(value):
        return [repr(value).removesuffix(".0") if value.is_integer() else f"{value:.{FLOAT_DIGITS}g}"]
    if type(value) in (int, Decimal):
        return [str(value)]
    raise ValueError(
        f"the ground truth {value!r:.60} is not a math answer such as \\frac{{1}}{{2}}. "
        "Give the answer as text, or remove the row"
    )
