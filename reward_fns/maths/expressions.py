"""Exact parsing and comparison of scalar expressions. Runs in the worker process.

math-verify's LaTeX parser receives only known operators and placeholders, never the answer's own numbers or words.
Given numbers, it rounds decimals, reads `2(3)` as a mixed number and drops the base of `101_2`.
"""

import re
from fractions import Fraction
from functools import lru_cache
from string import ascii_lowercase

import sympy
from latex2sympy2_extended.latex2sympy2 import latex2sympy

from .notation import BRACE_GROUP, DECIMAL, FUNCTIONS

_GREEK = "alpha|beta|gamma|delta|epsilon|theta|lambda|mu|rho|sigma|tau|phi|varphi|psi|omega"
VARIABLE = rf"(?:[a-zA-Z]|\\(?:{_GREEK})(?![a-zA-Z]))(?:_(?:[a-zA-Z]|\{{[\w +-]+\}}))?"

_CONSTANTS = {"\\pi": sympy.pi, "\\infty": sympy.oo, "e": sympy.E, "i": sympy.I}
_TOKEN = re.compile(
    rf" *(?:(?P<number>{DECIMAL})|(?P<name>[fgh]\(\w+\)|{VARIABLE}|\\(?:pi|infty)(?![a-zA-Z]))"
    rf"|(?P<operator>\\{FUNCTIONS}|\\(?:frac|sqrt|binom|cdot|times|div|[lr]floor|[lr]ceil)(?![a-zA-Z])"
    r"|[-+*/^_!|()\[\]{}]))"
)
_FUNCTION_HEAD = rf"\\{FUNCTIONS}(?>(?:[_^](?:{BRACE_GROUP}|\w))*) ?+"
_PRODUCT_OPERATOR = r"(?:[*/]|\\cdot|\\times|\\div)"
_AMBIGUOUS = re.compile(
    "|".join(
        [
            rf"{_FUNCTION_HEAD}(?!\()[^-+}})]*?{_PRODUCT_OPERATOR}(?! ?\\{FUNCTIONS})",  # \ln 2/3
            rf"(?:/|\\div) ?(?>{DECIMAL}|{VARIABLE}|\\pi) ?(?!{_PRODUCT_OPERATOR}|\\r)[a-zA-Z(\\]",  # 1/2x
            rf"\^(?:{BRACE_GROUP}|\w)\^",  # 2^3^2
            r"! ?!",  # a double factorial
            r"[0-9] ?_",  # a number base
        ]
    )
)
_SHORT_WORDS = re.compile("is|no|not|if|of|to|so|it|in|on|be|the|one|two|six|ten|yes|all|any|for|but|mod|odd", re.I)
_SAMPLE_VALUES = [sympy.Rational(p, q) for p, q in [(17, 13), (31, 7), (5, 19), (53, 23), (71, 11), (29, 37), (83, 29)]]


@lru_cache(maxsize=1024)
def parse_expression(text: str) -> sympy.Expr | None:
    """Return the exact value of normalized `text`, or None if it is prose, ambiguous or not a known notation."""
    text = re.sub(r"\\(sin|cos|tan|cot|sec|csc)\^\{-1\}", r"\\arc\1", text.strip()).replace("%", r"\cdot\frac{1}{100}")
    text = re.sub(rf"({_FUNCTION_HEAD})({BRACE_GROUP})", lambda match: f"{match[1]}({match[2][1:-1]})", text)
    if not text or _AMBIGUOUS.search(text) or any(map(_is_word, re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}", text))):
        return None
    values = {sympy.Symbol("v"): sympy.S.Zero}
    tokens = [r"\variable{v} +"]  # as a summand, {2} is a group and not a set
    index, previous_kind = 0, "operator"
    while index < len(text):
        match = _TOKEN.match(text, index)
        if not match or (match["number"] and previous_kind != "operator"):
            return None
        index, previous_kind = match.end(), str(match.lastgroup)
        if match["operator"]:
            tokens.append(match["operator"] + " " * match["operator"][-1].isalpha())
        else:
            tokens.append(rf"\variable{{v{index}}}")
            values[sympy.Symbol(f"v{index}")] = _parse_atom(match)
    try:
        expression = latex2sympy("".join(tokens), normalization_config=None)
    except Exception:  # the parser raises no narrower type
        return None
    return expression.xreplace(values).doit() if isinstance(expression, sympy.Expr) else None


def parse_variable(name: str) -> sympy.Symbol:
    """Return the real symbol for the LaTeX variable `name`."""
    return sympy.Symbol(re.sub(r"[{} ]", "", name), real=True)


def _parse_atom(match: re.Match[str]) -> sympy.Expr:
    if match["number"]:
        return sympy.Rational(*Fraction(match["number"]).as_integer_ratio())
    return _CONSTANTS.get(match["name"]) or parse_variable(match["name"])


def _is_word(letters: str) -> bool:
    """Consecutive letters (`abcde`) and runs of consonants (`axyz`) are products."""
    is_long_word = len(letters) > 3 and letters not in ascii_lowercase and re.search("[aeiou]", letters[1:], re.I)
    return bool(is_long_word or _SHORT_WORDS.fullmatch(letters))


def compare_expressions(first: sympy.Expr, second: sympy.Expr) -> bool | None:
    """Return whether `first` equals `second`, or None if undecided.

    Equality needs a symbolic proof. Numerical evaluation only disproves it, and has no absolute tolerance.
    """
    if first.has(sympy.nan, sympy.zoo) or second.has(sympy.nan, sympy.zoo):
        return False
    if first == second:
        return True
    if first.has(sympy.oo, -sympy.oo) or second.has(sympy.oo, -sympy.oo):
        return False
    difference = first - second
    if difference.is_Rational:
        return bool(difference == 0)
    variables = sorted(difference.free_symbols, key=str)
    for offset, sign in enumerate((1, 1, -1) if variables else (1,)):
        point = {
            variable: sign * _SAMPLE_VALUES[(3 * offset + index) % len(_SAMPLE_VALUES)]
            for index, variable in enumerate(variables)
        }
        if _is_nonzero(difference.xreplace(point)):
            return False
    is_zero = sympy.expand(difference) == 0 or sympy.simplify(difference) == 0
    return True if is_zero or (not variables and difference.equals(0)) else None


def _is_nonzero(constant: sympy.Expr) -> bool:
    try:
        return bool(constant.evalf(20, strict=True).is_zero is False and constant.is_finite is not False)
    except sympy.PrecisionExhausted:
        return False
