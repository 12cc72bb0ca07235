"""Parsing and exact evaluation of Countdown expressions. Nothing is executed and nothing recurses."""

import re
from collections.abc import Iterable
from math import gcd

MAX_EXPRESSION_LENGTH = 200  # also bounds every integer to about that many digits

_split_tokens = re.compile(r"[0-9]+|\S", re.ASCII).findall
_match_allowed_characters = re.compile(r"[0-9+\-*/()\s]*", re.ASCII).fullmatch
_PRECEDENCE = {"(": 0, "+": 1, "-": 1, "*": 2, "/": 2}
_SMALL_NUMBERS = {str(number): number for number in range(1000)}  # a lookup is faster than checking and converting


class ExpressionError(ValueError):
    """The text is not a Countdown expression. The message is the verifier's `reason`."""


def parse_expression(expression: str) -> list[int | str]:
    """Return `expression` in postfix order: `"(8 - 3) * 4"` gives `[8, 3, "-", 4, "*"]`. Raises ExpressionError."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ExpressionError("too_long")
    postfix: list[int | str] = []
    operators = ["("]  # a stack, whose first parenthesis encloses the entire expression
    expects_operand = True
    for token in _split_tokens(expression):
        if expects_operand:
            if token in _SMALL_NUMBERS:
                postfix.append(_SMALL_NUMBERS[token])
                expects_operand = False
            elif token == "(":
                operators.append(token)
            elif token[0] in "123456789":  # no leading zero: "08" is not how the puzzle writes 8
                postfix.append(int(token))
                expects_operand = False
            else:
                break
        elif token in "+-*/":
            while _PRECEDENCE[operators[-1]] >= _PRECEDENCE[token]:
                postfix.append(operators.pop())
            operators.append(token)
            expects_operand = True
        elif token == ")":
            while (operator := operators.pop()) != "(":
                postfix.append(operator)
            if not operators:
                break
        else:
            break
    else:
        while (operator := operators.pop()) != "(":
            postfix.append(operator)
        if not operators and not expects_operand:
            return postfix
    raise ExpressionError("bad_syntax" if _match_allowed_characters(expression) else "bad_character")


def evaluate_postfix(postfix: Iterable[int | str]) -> tuple[int, int, list[int]]:
    """Return the value of `postfix` as a reduced numerator and denominator, and its operands from left to right.

    Pairs of integers, reduced once at the end, are several times faster than `Fraction`.
    """
    numbers = []
    stack = []  # its top is `numerator` and `denominator`
    numerator, denominator = 0, 1
    for token in postfix:
        if isinstance(token, int):
            numbers.append(token)
            stack.append((numerator, denominator))
            numerator, denominator = token, 1
            continue
        left_numerator, left_denominator = stack.pop()
        if token == "+":
            numerator = left_numerator * denominator + numerator * left_denominator
        elif token == "-":
            numerator = left_numerator * denominator - numerator * left_denominator
        elif token == "*":
            numerator *= left_numerator
        elif numerator:
            numerator, denominator = left_numerator * denominator, numerator
        else:
            raise ExpressionError("division_by_zero")
        denominator *= left_denominator
    if denominator == 1:
        return numerator, 1, numbers
    divisor = gcd(numerator, denominator) if denominator > 0 else -gcd(numerator, denominator)
    return numerator // divisor, denominator // divisor, numbers
