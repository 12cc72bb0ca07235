"""The worker process of reasoning-gym's verifiers. It patches the library and SymPy, so no other process imports it."""

import ast
import json
import operator
import re
import sys
import warnings
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any

import reasoning_gym
import sympy

from .worker_process import serve_requests

Entry = dict[str, Any]  # `answer` and `metadata`

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.Pow: operator.pow, ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
_FUNCTION = re.compile(r"a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|cbrt|Abs|Rational")
_CONSTANTS = {"pi": sympy.pi, "E": sympy.E, "I": sympy.I}
_HEDGE = re.compile(r"\b(?:or|not|maybe|perhaps)\b")  # several verifiers skip the words that they cannot parse
_NUMBER = re.compile(r"-?\d*\.?\d+")


def _parse_expression(text: str, local_dict: dict[str, Any] | None = None) -> Any:
    """Replaces `sympy.parse_expr`, which calls `eval`. Any syntax but arithmetic raises ValueError or SyntaxError."""
    names = _CONSTANTS | (local_dict or {})

    def convert_node(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value) if type(value) in (int, float):
                return sympy.Number(value)
            case ast.Name(name):
                return names.get(name, sympy.Symbol(name))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](convert_node(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](convert_node(left), convert_node(right))
            case ast.Call(ast.Name(name), arguments, []) if _FUNCTION.fullmatch(name):
                return getattr(sympy, name)(*map(convert_node, arguments))
        raise ValueError(f"{type(node).__name__} is not arithmetic")

    return convert_node(ast.parse(text.strip(), mode="eval").body)


def _disable_execution() -> None:
    """Make the verifiers parse the text that they would pass to `eval` or `sympy.parse_expr`."""
    for name, module in list(sys.modules.items()):
        # `bitwise_arithmetic` evaluates its own problem, which is not a literal, and reads the answer with `int`.
        if name.startswith("reasoning_gym.") and not name.endswith(".bitwise_arithmetic"):
            vars(module)["eval"] = ast.literal_eval
            if vars(module).get("parse_expr") is sympy.parse_expr:
                vars(module)["parse_expr"] = _parse_expression
    sympy.parse_expr = _parse_expression


def _list_numbers(text: str) -> list[Decimal]:
    return list(map(Decimal, _NUMBER.findall(text)))


def _has_same_numbers(answer: str, entry: Entry) -> bool:
    return _list_numbers(answer) == _list_numbers(entry["answer"])


def _has_no_extra_numbers(answer: str, entry: Entry) -> bool:
    return len(_list_numbers(answer)) <= len(_list_numbers(entry["answer"]))


def _has_same_text(answer: str, entry: Entry) -> bool:
    return "".join(answer.lower().split()) == "".join(entry["answer"].lower().split())


def _is_24_solution(answer: str, entry: Entry) -> bool:
    numbers = sorted(map(int, re.findall(r"\d+", answer)))
    is_arithmetic = not re.search(r"[^\d\s()+*/-]|\*\*", answer)
    return is_arithmetic and numbers == sorted(entry["metadata"]["numbers"]) and _parse_expression(answer) == 24


# These verifiers give full credit to some wrong answers; docs/reasoning-gym.md has an example for each.
_FULL_CREDIT_CHECKS: dict[str, Callable[[str, Entry], bool]] = {
    **dict.fromkeys(("game_of_life", "gsm_symbolic", "number_sorting", "time_intervals"), _has_same_numbers),
    **dict.fromkeys(("figlet_font", "game_of_life_halting", "letter_jumble", "word_sorting"), _has_same_text),
    **dict.fromkeys(("advanced_geometry", "fraction_simplification"), _has_no_extra_numbers),
    "coin_flip": lambda answer, entry: abs(Fraction(answer) - Fraction(entry["answer"])) <= 1e-4,
    "complex_arithmetic": lambda answer, entry: "nan" not in answer.lower(),
    "countdown": lambda answer, entry: _parse_expression(answer) == entry["metadata"]["target"],
    "puzzle24": _is_24_solution,
}


@cache
def _create_dataset(name: str, encoded_options: str) -> Any:
    return reasoning_gym.create_dataset(name, **json.loads(encoded_options), seed=0, size=5)


def compute_credit(name: str, options: dict[str, Any], entry: Entry, answer: str) -> float | str:
    """Return the credit, from 0 to 1, of `answer` to `entry`; or the error if task `name` rejects `options`."""
    try:
        dataset = _create_dataset(name, json.dumps(options))
    except Exception as error:  # the library validates with assertions
        return f"{type(error).__name__}: {error}"
    if name in ("arc_agi", "rearc"):  # compared with tuples, which JSON stores as lists
        entry["metadata"]["output"] = tuple(map(tuple, entry["metadata"]["output"]))
    credit = float(dataset.score_answer(answer, entry))
    if credit == 1 and set(_HEDGE.findall(answer.lower())) - set(_HEDGE.findall(str(entry["answer"]).lower())):
        return 0.0
    if credit == 1 and name in _FULL_CREDIT_CHECKS:
        return float(_FULL_CREDIT_CHECKS[name](answer, entry))
    return credit if 0 <= credit <= 1 else 0.0


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # such as a SyntaxWarning for each answer with a backslash
    _disable_execution()
    serve_requests(compute_credit)
