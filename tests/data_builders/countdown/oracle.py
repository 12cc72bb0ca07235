"""Countdown by brute force over every order, bracketing and operator. It shares no code with the solver."""

import operator
from fractions import Fraction
from itertools import permutations

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def iter_expressions(numbers):
    """(text, value, whether every step is an integer) of each expression. The value is None if undefined."""
    for order in permutations(numbers):
        yield from _iter_in_order(order)


def _iter_in_order(numbers):
    if len(numbers) == 1:
        yield str(numbers[0]), Fraction(numbers[0]), True
    for index in range(1, len(numbers)):
        rights = list(_iter_in_order(numbers[index:]))
        for left_text, left, left_integral in _iter_in_order(numbers[:index]):
            for right_text, right, right_integral in rights:
                for symbol, apply in OPERATORS.items():
                    undefined = left is None or right is None or (symbol == "/" and right == 0)
                    value = None if undefined else apply(left, right)
                    is_integral = not undefined and left_integral and right_integral and value.denominator == 1
                    yield f"({left_text}{symbol}{right_text})", value, is_integral


def find_integer_targets(numbers):
    """For each reachable integer: how many expressions make it, and whether all of them meet a fraction."""
    targets = {}
    for _, value, is_integral in iter_expressions(numbers):
        if value is not None and value.denominator == 1:
            count, needs_fractions = targets.get(int(value), (0, True))
            targets[int(value)] = count + 1, needs_fractions and not is_integral
    return targets
