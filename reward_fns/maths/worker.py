"""The worker process: symbolic comparison of parsed answers. An outcome is True, False, or None for undecided.

math-verify's `verify` is not used: it rounds to six decimal places, equates `(1, 2)` with `\\{1, 2\\}`, and reads
`9 = 1` as 1.
"""

from collections.abc import Iterable, Sequence

import sympy

from ..worker_process import serve_requests
from .expressions import compare_expressions
from .notation import ROUNDED_ANSWER_DIGITS, ROUNDED_REFERENCE_DIGITS, get_rounding_tolerance, is_terminating
from .structures import (
    CHAIN,
    LIST,
    SET,
    SYSTEM,
    TUPLE,
    UNION,
    Assignment,
    Group,
    Relation,
    Value,
    convert_to_set,
    parse_value,
)

_UNORDERED_KINDS = (LIST, SET, UNION, SYSTEM, CHAIN)


def compare_answers(reference_text: str, answer_text: str) -> bool | None:
    """Return whether `answer_text` equals `reference_text`. Both are normalized, and have no unit."""
    reference, answer = parse_value(reference_text), parse_value(answer_text)
    if _is_rounding(answer_text, answer, reference, ROUNDED_ANSWER_DIGITS):
        return True
    return _is_rounding(reference_text, reference, answer, ROUNDED_REFERENCE_DIGITS) or _compare_values(
        reference, answer
    )


def _is_rounding(text: str, decimal: Value, exact: Value, min_digit_count: int) -> bool:
    tolerance = get_rounding_tolerance(text, min_digit_count)
    if not (tolerance and isinstance(exact, sympy.Expr) and exact.is_number and exact.is_real):
        return False
    exact = sympy.simplify(exact)
    if exact.is_Rational and is_terminating(exact.q):
        return False
    return bool(abs(exact - decimal) <= sympy.Rational(*tolerance.as_integer_ratio()))


def _compare_values(reference: Value, answer: Value) -> bool | None:
    if isinstance(reference, Assignment) or isinstance(answer, Assignment):
        return _compare_assignments(reference, answer)
    if isinstance(reference, str) or isinstance(answer, str):
        if isinstance(reference, str) and isinstance(answer, str):
            return (reference.lower() == answer.lower() if reference.isalpha() else reference == answer) or None
        return None
    if any(isinstance(value, sympy.Set) or _has_kind(value, UNION) for value in (reference, answer)):
        sets = convert_to_set(reference), convert_to_set(answer)
        if sets[0] is not None and sets[1] is not None:
            return _compare_unordered(_list_components(sets[0]), _list_components(sets[1]))
    if isinstance(reference, Group) and isinstance(answer, Group):
        return _compare_groups(reference, answer)
    if isinstance(reference, Group) and reference.kind == SET and len(reference.items) == 1:
        return _compare_values(reference.items[0], answer)
    if isinstance(answer, Group) and answer.kind == SET and len(answer.items) == 1:
        return _compare_values(reference, answer.items[0])
    if isinstance(reference, Relation) and isinstance(answer, Relation):
        return _compare_relations(reference, answer)
    if isinstance(reference, sympy.Expr) and isinstance(answer, sympy.Expr):
        return compare_expressions(reference, answer)
    return False


def _has_kind(value: Value, kind: str) -> bool:
    return isinstance(value, Group) and value.kind == kind


def _compare_assignments(reference: Value, answer: Value) -> bool | None:
    """A variable's name may be omitted on one side, but not replaced."""
    values = [value.value if isinstance(value, Assignment) else value for value in (reference, answer)]
    variables = {value.variable for value in (reference, answer) if isinstance(value, Assignment)}
    if len(variables) == 1 and not any(isinstance(value, Relation) for value in values):
        return _compare_values(*values)
    first, second = _convert_to_relation(reference), _convert_to_relation(answer)
    # With one variable, `2x = 6` against `x = 3` is an unsolved problem. With two, it is another form of a curve.
    if first and second and len(first.expression.free_symbols) > 1:
        return _compare_relations(first, second)
    return False


def _convert_to_relation(value: Value) -> Relation | None:
    if isinstance(value, Assignment) and isinstance(value.value, sympy.Expr):
        return Relation(value.variable - value.value, "=")
    return value if isinstance(value, Relation) else None


def _compare_relations(reference: Relation, answer: Relation) -> bool:
    if reference.operator != answer.operator or not answer.expression.free_symbols:
        return False
    factor = sympy.simplify(reference.expression / answer.expression)
    return bool(factor.is_number and (factor.is_positive or (factor.is_negative and answer.operator in ("=", "\\ne"))))


def _compare_groups(reference: Group, answer: Group) -> bool | None:
    kinds = {reference.kind, answer.kind}
    if len(kinds) == 1 or kinds == {LIST, SET}:
        compare = _compare_unordered if reference.kind in _UNORDERED_KINDS else _compare_ordered
        return compare(reference.items, answer.items)
    if not kinds <= {TUPLE, LIST, SYSTEM}:
        return False
    outcome = _compare_ordered(_list_coordinates(reference), _list_coordinates(answer))
    # The reference `1, 2` may be two roots, and the answer `(1, 2)` an interval.
    return None if outcome and (reference.kind, answer.kind) == (LIST, TUPLE) else outcome


def _list_coordinates(group: Group) -> Sequence[Value]:
    if group.kind != SYSTEM:
        return group.items
    return sorted(group.items, key=lambda item: str(item.variable) if isinstance(item, Assignment) else "")


def _list_components(real_set: sympy.Set) -> list[Value]:
    if isinstance(real_set, sympy.Union):
        return [component for part in real_set.args for component in _list_components(part)]
    if isinstance(real_set, sympy.Interval):
        brackets = ("(" if real_set.left_open else "[") + (")" if real_set.right_open else "]")
        return [Group(brackets, (real_set.start, real_set.end))]
    return list(real_set.args) if isinstance(real_set, sympy.FiniteSet) or real_set.is_empty else [str(real_set)]


def _compare_ordered(references: Sequence[Value], answers: Sequence[Value]) -> bool | None:
    return len(references) == len(answers) and _combine_outcomes(map(_compare_values, references, answers))


def _compare_unordered(references: Sequence[Value], answers: Sequence[Value]) -> bool | None:
    unmatched = list(answers)

    def match_item(reference: Value) -> bool | None:
        outcome: bool | None = False
        for index, answer in enumerate(unmatched):
            if is_equal := _compare_values(reference, answer):
                del unmatched[index]
                return True
            outcome = None if is_equal is None else outcome
        return outcome

    return len(references) == len(answers) and _combine_outcomes(map(match_item, references))


def _combine_outcomes(outcomes: Iterable[bool | None]) -> bool | None:
    combined: bool | None = True
    for outcome in outcomes:
        if outcome is False:
            return False
        combined = combined and outcome
    return combined


if __name__ == "__main__":
    assert compare_answers("\\frac{\\sqrt{8}}{2}", "\\sqrt{2}")  # loads the parser, untimed
    serve_requests(compare_answers)
