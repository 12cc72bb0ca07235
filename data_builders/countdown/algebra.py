"""The normal form of an expression that uses each letter once: one form for a + b + c and c + (b + a).

Sums and products are flattened, their parts sorted, and the sign moved to the outside. Nothing here sees a number.
"""

from functools import cache
from itertools import product
from math import comb, factorial
from typing import NamedTuple

LETTERS = "abcdef"


class Form(NamedTuple):
    letters: int  # bit i stands for LETTERS[i]
    kind: str = ""  # "+" for a sum, "*" for a product, "" for one letter
    parts: tuple[tuple["Form", bool], ...] = ()  # each with whether it is subtracted, or divided by


Signed = tuple[Form, bool]  # a form and whether it is negated


def create_letter(index: int) -> Signed:
    """Return the form of the letter at `index`."""
    return Form(1 << index), False


def join_forms(left: Signed, operator: str, right: Signed) -> Signed:
    """Return the normal form of `left operator right`."""
    (x, x_negated), (y, y_negated) = left, right
    letters = x.letters | y.letters
    if operator in "*/":
        factors = sorted(_flatten_parts(x, "*", False) + _flatten_parts(y, "*", operator == "/"), reverse=True)
        return Form(letters, "*", tuple(factors)), x_negated != y_negated
    terms = sorted(
        _flatten_parts(x, "+", x_negated) + _flatten_parts(y, "+", y_negated != (operator == "-")), reverse=True
    )
    negated = terms[0][1]  # a sum's highest letter is in an added term
    return Form(letters, "+", tuple((term, subtracted != negated) for term, subtracted in terms)), negated


def _flatten_parts(form: Form, kind: str, invert: bool) -> list[tuple[Form, bool]]:
    return [(part, inverted != invert) for part, inverted in form.parts] if form.kind == kind else [(form, invert)]


def format_form(form: Form, negated: bool) -> str:
    """Return `form` as text with no unary minus. Divisions come last, which avoids fractions where possible."""
    if not form.kind:
        return LETTERS[form.letters.bit_length() - 1]
    if form.kind == "*":
        carrier = _find_part_with_minus(form) if negated else None
        factors = [
            (f"({format_form(part, part is carrier)})" if part.kind else format_form(part, False), inverted)
            for part, inverted in form.parts
        ]
        return _join_parts(factors, " * ", " / ")
    carrier = _find_part_with_minus(form) if negated and not any(inverted for _, inverted in form.parts) else None
    terms = [
        (format_form(part, part is carrier), part is not carrier and inverted != negated)
        for part, inverted in form.parts
    ]
    return _join_parts(terms, " + ", " - ")


def _join_parts(parts: list[tuple[str, bool]], direct: str, inverse: str) -> str:
    head = direct.join([text for text, inverted in parts if not inverted])
    return inverse.join([head, *[text for text, inverted in parts if inverted]])


def _find_part_with_minus(form: Form) -> Form:
    """The part that can take the sign of `form`, as b - a does for a - b."""
    return next(part for part, _ in form.parts if _has_minus(part))


def _has_minus(form: Form) -> bool:
    return any((inverted and form.kind == "+") or _has_minus(part) for part, inverted in form.parts)


def count_expressions(size: int) -> int:
    """Return the count of well-formed expressions over `size` numbers: orders, bracketings and operators."""
    return factorial(size) * (comb(2 * size - 2, size - 1) // size) * 4 ** (size - 1)


def count_spellings(form: Form, zeros: frozenset[int] = frozenset()) -> tuple[int, int]:
    """How many well-formed expressions equal the form, and how many its negation.

    `zeros` holds the `letters` of parts whose value is 0: a * b / c may be spelled a / (c / b) unless b is 0.
    """
    if not form.kind:
        return 1, 0
    counts = [(count_spellings(part, zeros), inverted) for part, inverted in form.parts]
    size = len(counts)
    if form.kind == "*":
        even, odd = 1, 0
        for (plain, negated), _ in counts:
            even, odd = even * plain + odd * negated, even * negated + odd * plain
        divisors = sum(inverted for _, inverted in counts)
        zero_factors = sum(part.letters in zeros for part, _ in form.parts)
        chains = _count_chains(size - divisors - zero_factors, divisors, zero_factors)
        return even * chains, odd * chains
    by_minus_signs = [1]
    for (plain, negated), inverted in counts:
        added, subtracted = (negated, plain) if inverted else (plain, negated)
        pairs = zip([*by_minus_signs, 0], [0, *by_minus_signs], strict=True)
        by_minus_signs = [same * added + fewer * subtracted for same, fewer in pairs]
    return (
        sum(ways * _count_chains(size - minus, minus, 0) for minus, ways in enumerate(by_minus_signs)),
        sum(ways * _count_chains(minus, size - minus, 0) for minus, ways in enumerate(by_minus_signs)),
    )


@cache
def _count_chains(direct: int, inverse: int, zeros: int) -> int:
    """Orders and bracketings of that many parts under one operator and its inverse, with no zero in a divisor."""
    size = direct + inverse + zeros
    if size == 1:
        return 1 - inverse
    total = 0
    for d, i, z in product(range(direct + 1), range(inverse + 1), range(zeros + 1)):
        if 0 < d + i + z < size:
            right = _count_chains(d, i, z) + (0 if z else _count_chains(i, d, 0))
            left = _count_chains(direct - d, inverse - i, zeros - z)
            total += comb(direct, d) * comb(inverse, i) * comb(zeros, z) * left * right
    return total
