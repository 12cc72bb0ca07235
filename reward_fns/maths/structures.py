"""Parsing of compound answers: lists, tuples, sets, intervals, matrices, equations and inequalities."""

import re
from dataclasses import dataclass
from itertools import combinations, pairwise

import sympy

from .expressions import VARIABLE, compare_expressions, parse_expression, parse_variable

LIST, SET, TUPLE, UNION, SYSTEM, CHAIN, MATRIX = "list", "{}", "()", "union", "system", "chain", "matrix"
INTERVAL_KINDS = ("()", "[]", "[)", "(]")
APPROXIMATION_TOLERANCE = sympy.Rational(1, 20)  # relative, for the decimal in `\sqrt{2} \approx 1.4`


@dataclass(frozen=True)
class Group:
    """An ordered or unordered collection of values."""

    kind: str  # one of the constants above, or an interval's brackets
    items: tuple["Value", ...]


@dataclass(frozen=True)
class Assignment:
    """`x = 2`, `x \\in [1, 2]` or `x > 3`: an isolated variable and its value or range."""

    variable: sympy.Symbol
    value: "Value"


@dataclass(frozen=True)
class Relation:
    """`expression operator 0`, where no variable is isolated."""

    expression: sympy.Expr
    operator: str


# A str is text that could not be parsed.
type Value = Group | Assignment | Relation | sympy.Expr | sympy.Set | str

_LABEL = re.compile(rf"{VARIABLE}(?:\^\{{-1\}})?'*(?:\([\w ,]+\))?|[A-Z]{{2,3}}")
_SEPARATOR = r"(?:[,;] ?)?\b(?:or|and)\b|[,;]"
_RELATION = r"[<>=]|\\(?:le|ge|ne|in|approx)(?![a-zA-Z])"
_REVERSED = {"<": ">", ">": "<", "\\le": "\\ge", "\\ge": "\\le", "\\ne": "\\ne"}
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix|array)\}(?:\{[lcr]+\})?(.*)\\end\{\1\} ?[)\]]?")
_SET_BUILDER = re.compile(rf"\\\{{ ?{VARIABLE} ?(?:\\in ?\\mathbb\{{R\}} ?)?(?:\||:|\\mid\b)(.+)\\\}}")
_REALS = sympy.Interval(-sympy.oo, sympy.oo)


def parse_value(text: str) -> Value:
    """Return the value of the normalized answer `text`."""
    parts, separators = _split_top_level(text.replace("\\langle", "(").replace("\\rangle", ")"), _SEPARATOR)
    items = _parse_items(parts)
    return items[0] if len(items) == 1 else _combine_items(items, " ".join(separators))


def convert_to_set(value: Value) -> sympy.Set | None:
    """Return the set of real numbers that `value` denotes, or None if it has no such reading."""
    if isinstance(value, sympy.Set):
        return value
    if not isinstance(value, Group):
        return None
    if value.kind == UNION:
        parts = [convert_to_set(item) for item in value.items]
        return None if any(part is None for part in parts) else sympy.Union(*parts)
    if not all(map(_is_real_constant, value.items)):
        return None
    if value.kind == SET:
        return sympy.FiniteSet(*value.items)
    if value.kind in INTERVAL_KINDS and len(value.items) == 2:
        interval = sympy.Interval(*value.items, value.kind[0] == "(", value.kind[1] == ")")
        return interval if isinstance(interval, sympy.Interval) else None
    return None


def _is_real_constant(value: Value) -> bool:
    return isinstance(value, sympy.Expr) and bool(value.is_number and value.is_extended_real)


def _split_top_level(text: str, pattern: str) -> tuple[list[str], list[str]]:
    """Return the parts of `text` between the matches of `pattern` outside all brackets, and those matches."""
    parts, separators, depth, start = [], [], 0, 0
    for match in re.finditer(rf"(?P<opening>[(\[{{])|(?P<closing>[)\]}}])|{pattern}", text):
        if match.lastgroup:
            depth += 1 if match["opening"] else -1
        elif not depth:
            parts.append(text[start : match.start()].strip())
            separators.append(match[0])
            start = match.end()
    return [*parts, text[start:].strip()], separators


def _parse_items(parts: list[str]) -> list[Value]:
    r"""A part with one `\pm` is two items."""
    return [
        _parse_relation(variant)
        for part in parts
        for variant in ([part.replace("\\pm", sign) for sign in "+-"] if _has_plus_minus(part) else [part])
    ]


def _has_plus_minus(text: str) -> bool:
    return len(re.findall(r"\\pm(?![a-zA-Z])", text)) == 1 and "\\{" not in text


def _combine_items(items: list[Value], separators: str) -> Value:
    variables = {item.variable for item in items if isinstance(item, Assignment)}
    if len(variables) != 1 or not isinstance(items[0], Assignment):
        is_system = len(variables) == len(items)
        return Group(SYSTEM if is_system and "or" not in separators else LIST, tuple(items))
    values = tuple(item.value if isinstance(item, Assignment) else item for item in items)
    if not any(isinstance(value, sympy.Set) for value in values):
        return Assignment(items[0].variable, Group(LIST, values))
    converted = (convert_to_set(Group(SET, (value,)) if _is_real_constant(value) else value) for value in values)
    if len(sets := [part for part in converted if part is not None]) < len(values):
        return Group(LIST, tuple(items))
    # A comma means "or" in `x < 1, x > 3`, and "and" in `x > 1, x < 3`. A redundant part is an alternative answer.
    if "and" not in separators and all(first.is_disjoint(second) for first, second in combinations(sets, 2)):
        return Assignment(items[0].variable, sympy.Union(*sets))
    if "or" not in separators and (intersection := sympy.Intersection(*sets)) not in sets:
        return Assignment(items[0].variable, intersection)
    return Group(LIST, tuple(items))


def _parse_relation(text: str) -> Value:
    parts, operators = _split_top_level(text, _RELATION)
    if not operators:
        return _parse_operand(text)
    if operators[-1] == "\\approx":
        exact, approximate = parse_expression(parts[-2]), parse_expression(parts[-1])
        if exact is None or approximate is None or not (_is_real_constant(exact) and _is_real_constant(approximate)):
            return text
        is_close = abs(exact - approximate) <= APPROXIMATION_TOLERANCE * abs(exact)
        return _parse_relation(text.rpartition("\\approx")[0].strip()) if is_close else sympy.nan
    if operators == ["\\in"] or set(operators) == {"="}:
        return _parse_equation(text, parts)
    sides = [parse_expression(part) for part in parts]
    if any(side is None for side in sides) or not set(operators) <= _REVERSED.keys():
        return text
    return _parse_inequalities(sides, operators)


def _parse_equation(text: str, parts: list[str]) -> Value:
    values = [_parse_operand(part) for part in parts]
    left, right = values[0], values[-1]
    variable = parse_variable(parts[0]) if _LABEL.fullmatch(parts[0]) else None
    if variable is not None and not (isinstance(right, sympy.Expr) and right.has(variable)):
        return Assignment(variable, _reduce_equal_values(text, values[1:]))
    if isinstance(left, Group) and isinstance(right, Group) and len(values) == 2:
        is_system = left.kind == right.kind == TUPLE and len(left.items) == len(right.items)
        if is_system and all(isinstance(item, sympy.Symbol) for item in left.items):
            return Group(SYSTEM, tuple(map(Assignment, left.items, right.items)))
    if (
        len(values) == 2
        and isinstance(left, sympy.Expr)
        and isinstance(right, sympy.Expr)
        and (left - right).free_symbols
    ):
        return Relation(left - right, "=")
    return _reduce_equal_values(text, values)


def _reduce_equal_values(text: str, values: list[Value]) -> Value:
    """`2 + 3 = 5` is 5. A false equation is NaN, which equals nothing."""
    if len(values) > 1 and not all(isinstance(value, sympy.Expr) for value in values):
        return text
    return values[-1] if all(compare_expressions(*pair) for pair in pairwise(values)) else sympy.nan


def _parse_inequalities(sides: list[sympy.Expr], operators: list[str]) -> Value:
    """An inequality is never solved: an answer that repeats the problem's `2x > 6` does not equal `x > 3`."""
    variables, ranges, relations = set(), [], []
    for (left, right), operator in zip(pairwise(sides), operators, strict=True):
        is_reversed = operator in (">", "\\ge")
        relations.append(
            Relation(right - left, _REVERSED[operator]) if is_reversed else Relation(left - right, operator)
        )
        variable, bound, operator = (left, right, operator) if left.is_Symbol else (right, left, _REVERSED[operator])
        if variable.is_Symbol and _is_real_constant(bound):
            variables.add(variable)
            below = sympy.Interval(-sympy.oo, bound, right_open=operator != "\\le")
            above = sympy.Interval(bound, sympy.oo, left_open=operator != "\\ge")
            ranges.append(below | above if operator == "\\ne" else below if operator in ("<", "\\le") else above)
    if len(variables) == 1 and len(ranges) == len(operators):
        return Assignment(variables.pop(), sympy.Intersection(*ranges))
    return relations[0] if len(relations) == 1 else Group(CHAIN, tuple(relations))


def _parse_operand(text: str) -> Value:
    if len(parts := _split_top_level(text, r"\\cup(?![a-zA-Z])")[0]) > 1:
        return Group(UNION, tuple(map(_parse_operand, parts)))
    if text == "\\mathbb{R}":
        return _REALS
    if text in ("\\emptyset", "\\varnothing", "\\{\\}", "\\{ \\}"):
        return Group(SET, ())
    if (matrix := _MATRIX.fullmatch(text)) and "\\begin" not in matrix[2]:
        rows = [
            tuple(_parse_operand(cell.strip()) for cell in row.split("&"))
            for row in matrix[2].split("\\\\")
            if row.strip()
        ]
        if all(len(row) == 1 for row in rows):
            return Group(TUPLE, tuple(row[0] for row in rows))
        return Group(MATRIX, tuple(Group(TUPLE, row) for row in rows))
    if builder := _SET_BUILDER.fullmatch(text):
        condition = parse_value(builder[1].strip())
        return condition.value if isinstance(condition, Assignment) and isinstance(condition.value, sympy.Set) else text
    if text.startswith("\\{") and text.endswith("\\}") and _is_balanced(text[2:-2]):
        return Group(SET, tuple(_parse_items(_split_top_level(text[2:-2], _SEPARATOR)[0])))
    if text[:1] + text[-1:] in INTERVAL_KINDS and _is_balanced(text[1:-1]):
        parts = _split_top_level(text[1:-1], "[,;]")[0]
        if len(parts) > 1:
            return Group(text[0] + text[-1], tuple(map(_parse_operand, parts)))
    if re.fullmatch(r"[^:]+:[^:]+", text) and not re.fullmatch(r"[0-9]{1,2}:[0-5][0-9]", text):  # not a time of day
        expression = parse_expression("\\frac{" + text.replace(":", "}{") + "}")
    else:
        expression = parse_expression(text)
    return text if expression is None else expression


def _is_balanced(text: str) -> bool:
    depth = 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            return False
    return not depth
