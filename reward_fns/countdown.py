"""The Countdown verifier: one answer block, each number once, the exact target."""

import re
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from .arithmetic import ExpressionError, evaluate_postfix, parse_expression
from .extraction import find_answer_spans
from .ground_truth import create_error, read_fields, read_list
from .hedges import get_lead_in, is_hedged, strip_end_of_sequence
from .reasoning import find_final_text
from .registry import TaskSpec
from .result import Result, Stage, create_result

DATA_SOURCE_PREFIX = "countdown"

# The total reward at each Stage: nothing, format, parsed, correct numbers, correct.
PROFILES = {
    "binary": (0.0, 0.0, 0.0, 0.0, 1.0),
    "shaped": (0.0, 0.10, 0.35, 0.85, 2.85),
    "no_format": (0.0, 0.0, 0.25, 0.75, 2.75),
    "correct_only": (0.0, 0.0, 0.0, 0.0, 2.0),
}

REASONS = {
    "unclosed_think": Stage.NOTHING,
    "no_answer": Stage.NOTHING,
    "bad_tags": Stage.NOTHING,
    "empty_answer": Stage.NOTHING,
    "too_long": Stage.FORMAT_OK,
    "bad_character": Stage.FORMAT_OK,
    "bad_syntax": Stage.FORMAT_OK,
    "division_by_zero": Stage.FORMAT_OK,
    "wrong_numbers": Stage.PARSED,
    "wrong_value": Stage.RIGHT_INPUTS,
    "correct": Stage.CORRECT,
}
_RESULTS = {
    profile: {reason: create_result(reason, stage) | {"score": rewards[stage]} for reason, stage in REASONS.items()}
    for profile, rewards in PROFILES.items()
}

# Without re.ASCII, the long s (U+017F) would match "s".
_search_tag = re.compile(r"<(/)?answer>", re.IGNORECASE | re.ASCII).search
_MAX_TAG_LENGTH = len("</answer>")
_INITIAL_WINDOW_SIZE = 512


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: object,
    extra_info: object = None,
    *,
    profile: str = "binary",
    think_tag: str = "response",
    **other_options: Any,
) -> Result:
    """Return the result of `solution_str` on the puzzle in `ground_truth`, with the `score` that `profile` assigns."""
    numbers, target = read_puzzle(ground_truth)
    results = _RESULTS[profile]
    tags = _find_answer_tags(solution_str, 0)
    result = reference = _score_block(solution_str, tags, numbers, target, results)  # the published rule
    start = find_final_text(solution_str, think_tag == "prompt")
    if start is None:
        result = results["unclosed_think"].copy()
    elif tags and tags[0].start() < start:  # the reasoning contains an answer tag
        result = _score_block(solution_str, _find_answer_tags(solution_str, start), numbers, target, results)
    result["acc_reference"] = reference["acc"]
    return result


def _score_block(
    text: str, tags: list[re.Match[str]], numbers: list[int], target: int, results: Mapping[str, Result]
) -> Result:
    if len(tags) != 2 or tags[0][1] or not tags[1][1]:
        return results["bad_tags" if tags else "no_answer"].copy()
    expression = text[tags[0].end() : tags[1].start()].strip()
    if not expression:
        return results["empty_answer"].copy()
    try:
        numerator, denominator, operands = evaluate_postfix(parse_expression(expression))
    except ExpressionError as error:
        return results[error.args[0]].copy()

    operands.sort()
    if operands != numbers:
        result = results["wrong_numbers"].copy()
    else:
        result = results["correct" if numerator == target and denominator == 1 else "wrong_value"].copy()
    result["pred"] = "".join(expression.split())
    result["value"] = f"{numerator}" if denominator == 1 else f"{numerator}/{denominator}"
    return result


def read_puzzle(ground_truth: object) -> tuple[list[int], int]:
    """Return the sorted numbers and the target of `ground_truth`. Raises ValueError if it is invalid."""
    numbers, target = read_fields(ground_truth, ("numbers", "target"))
    numbers = read_list("numbers", numbers)
    for number in numbers:
        if type(number) is not int:
            numbers = [_read_integer("numbers", number) for number in numbers]
            break
    numbers.sort()
    if numbers[0] < 0:
        raise create_error("'numbers' cannot be negative, as an answer has no unary minus", numbers)
    return numbers, target if type(target) is int else _read_integer("target", target)


def _read_integer(key: str, value: Any) -> int:
    number = value.tolist() if hasattr(value, "tolist") else value
    # pandas turns an integer column into floats when another task's rows have nulls in it.
    if type(number) is int or (type(number) is float and number.is_integer()):
        return int(number)
    raise create_error(f"{key!r} takes only integers", value)


def _find_answer_tags(response: str, start: int) -> list[re.Match[str]]:
    """Return at most three tags. `str.find` is faster than a pattern, which only searches a window after a "<"."""
    tags = []
    window_size = _INITIAL_WINDOW_SIZE
    index = response.find("<", start)
    while index >= 0:
        if tag := _search_tag(response, index, index + window_size + _MAX_TAG_LENGTH):
            tags.append(tag)
            if len(tags) == 3:
                break
            index = response.find("<", tag.end())
        else:
            index = response.find("<", index + window_size)
            window_size *= 2  # bounds the iterations on text with many "<"
    return tags


# The lenient rule rewrites other notations into the strict grammar, and evaluates the result.

MAX_ANSWER_LENGTH = 1000

# Not NFKC, which would read an exponent (U+00B2) or a fraction (U+00BD) as ordinary digits.
_ASCII_SYMBOLS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    dict.fromkeys("\u00d7\u00b7\u22c5\u2217\u2715\u2716", "*")
    | dict.fromkeys("\u00f7\u2215", "/")
    | dict.fromkeys("\u2212\u2013", "-")
    | dict.fromkeys("\u00a0\u2009\u202f\u3000", " ")
    | {"\u3002": "."}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:begin|end)\{(?:align|aligned|equation|gather|gathered)\*?\}|```[a-z]*", " "),
        (r"\\\\", "\n"),
        (r"\\(?:left|right|bigg?[lr]?|displaystyle|q?quad)(?![a-z])|\\[ ,;:!()\[\]]|[$`&]", " "),
        (r"\\\{", "["),
        (r"\\\}", "]"),
        (r"\\(?:times|cdot|ast)(?![a-z])|(?<![a-z])x(?![a-z])|\b(?:times|multiplied by)\b", "*"),
        (r"\\div(?![a-z])|\bdivided by\b", "/"),
        (r"\bplus\b", "+"),
        (r"\bminus\b", "-"),
        (r"(?:, ?)?\b(?:which )?(?:equals|is equal to|gives|evaluates to)\b(?= {0,3}-?[0-9])", "="),
    ]
]
_BOLD = re.compile(r"(?<![0-9)*])(?<![0-9)] )\*\*([^*\n](?:[^*\n]|\*(?!\*)){0,200})\*\*(?! ?[0-9(])")
_FONT_GROUP = re.compile(r"\\(?:boxed|text|textbf|texttt|mathrm|mathbf) ?\{([^{}]*)\}")
_FRACTION = re.compile(r"\\[dt]?frac ?\{([^{}]*)\} ?\{([^{}]*)\}")
_OUTER_GROUP = re.compile(r"(?:\\boxed ?)?\{(.*)\}", re.DOTALL)
# A mixed number or a product; a box around a part of an expression, which may or may not group it.
_AMBIGUOUS_LATEX = re.compile(r"[0-9]\s*\\[dt]?frac|[-+*/0-9)] *\\boxed|\\boxed ?\{[^{}]*\} *[-+*/(0-9]")
_LABEL = re.compile(
    r"(?:(?:so|thus|therefore|hence|the|an?|one|final|correct|valid|answer|equation|expression|solution|is)\b[\s,:]*)*"
)
_STEP_SEPARATOR = re.compile(r"(?:[,;\n]|\.(?![0-9])|\b(?:and|then)\b|\bstep [1-9]:)")
_WHITESPACE = re.compile(r"\s+")
_TOKEN = re.compile(r"[0-9]+|\S")
_ARITHMETIC_RUN = re.compile(r"[-+*/=(\[0-9][-+*/=()\[\]0-9 ]*")
_PRECEDING_OPERATION = re.compile(r"[0-9)] *[-+*/^] *\(* *\Z")


def is_correct_lenient(final_text: str, ground_truth: object) -> bool:
    """Return whether every answer in `final_text` solves the puzzle in `ground_truth`, and the last is not hedged."""
    numbers, target = read_puzzle(ground_truth)
    text = strip_end_of_sequence(final_text)
    # A box that contains only the target, as in "... = \boxed{20}", is not a competing answer.
    text = text.replace(f"\\boxed{{{target}}}", f" {target} ")
    spans = find_answer_spans(text)
    if not spans:
        return False
    for answer in {span.get_content(text).strip() for span in spans}:
        if len(answer) > MAX_ANSWER_LENGTH or not _is_solution(_normalize_answer(answer), numbers, target):
            return False
    text_before = text[: spans[-1].start]
    if _PRECEDING_OPERATION.search(_normalize_symbols(get_lead_in(text_before))):
        return False
    text_after = _normalize_symbols(text[spans[-1].end :])
    return _is_confirmation(text_after, numbers, target) and not is_hedged(
        text_before, _ARITHMETIC_RUN.sub(" ", text_after)
    )


def _is_confirmation(text_after: str, numbers: list[int], target: int) -> bool:
    """Return whether the arithmetic after an answer only repeats the target, the list of numbers or a solution."""
    listed_numbers = set()
    steps = []
    for match in _ARITHMETIC_RUN.finditer(text_after):
        run = match[0].strip()
        if run == "*":  # a cross that marks the answer as wrong
            return False
        if (number := run.strip("()[] ")).isdigit():
            listed_numbers.add(number)
        elif any(map(str.isdigit, run)) and run.lstrip("= ") != str(target):
            steps.append(run)
    if not (listed_numbers <= {str(target)} or listed_numbers | {str(target)} == set(map(str, [*numbers, target]))):
        return False
    solution = ",".join(steps)
    return not steps or (len(solution) <= MAX_ANSWER_LENGTH and _is_solution(solution, numbers, target))


def _normalize_symbols(text: str) -> str:
    text = _BOLD.sub(r" \1 ", text.lower()).translate(_ASCII_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _normalize_answer(answer: str) -> str:
    """Remove markup. What has no single reading stays, so that the parser rejects it."""
    # The bold of "**Answer:** ..." or "**Answer: ...**" opens before the answer's span.
    text = _normalize_symbols(answer).strip().removeprefix("**").rstrip(".\u2713\u2705 ").removesuffix("**")
    if _AMBIGUOUS_LATEX.search(text):
        return text
    previous_text = None
    while text != previous_text:  # innermost groups first
        previous_text = text
        text = _FRACTION.sub(r"((\1)/(\2))", _FONT_GROUP.sub(r" \1 ", text)).strip()
        if outer_group := _OUTER_GROUP.fullmatch(text):
            text = outer_group[1]
    text = _WHITESPACE.sub(lambda space: "\n" if "\n" in space[0] else " ", text)
    return text.replace("\n=", "=").replace("=\n", "=")


def _is_solution(answer: str, numbers: list[int], target: int) -> bool:
    """Return whether `answer` is a solution: one expression, or steps such as "8 - 3 = 5, 5 * 4 = 20"."""
    available = Counter(map(Fraction, numbers))
    is_solved = False
    for raw_step in _STEP_SEPARATOR.split(answer):
        if not (step := _LABEL.sub("", raw_step.strip(), count=1)):
            continue
        try:
            # For a target of at least 0, reordering subtractions removes any unary minus, so it is only notation.
            sides = [_evaluate_side(side, allow_unary_minus=target >= 0) for side in step.split("=")]
        except ExpressionError:
            return False
        value, operands = max(sides, key=lambda side: side[1].total())
        if any(side_value != value for side_value, _ in sides) or operands.total() < 2 or not operands <= available:
            return False
        available = available - operands + Counter([value])
        if is_solved := list(available.elements()) == [target]:
            available = Counter(map(Fraction, numbers))  # any further steps must form a solution too
        elif len(sides) == 1:
            return False
    return is_solved


def _evaluate_side(side: str, *, allow_unary_minus: bool) -> tuple[Fraction, Counter[Fraction]]:
    """Return the value and the operands of one side of an equation. ExpressionError if it has no single reading."""
    tokens = _TOKEN.findall(side)
    strict_tokens = []
    enclosing_groups: list[tuple[str, str]] = []  # each open bracket, and the binary operator before it
    previous, last_operator = "(", ""
    for token in tokens:
        follows_operand = previous == ")" or previous.isdigit()
        if token in ("(", "["):
            if follows_operand:
                if last_operator == "/":  # conventions differ on whether "8 / 2(1 + 3)" is 16 or 1
                    raise ExpressionError("bad_syntax")
                strict_tokens.append("*")
            enclosing_groups.append((token, last_operator))
            token, last_operator = "(", ""
        elif token in (")", "]"):
            opening, last_operator = enclosing_groups.pop() if enclosing_groups else ("", "")
            if opening + token not in ("()", "[]"):
                raise ExpressionError("bad_syntax")
            token = ")"
        elif token == "-" and previous in "(+-*/" and (allow_unary_minus or len(tokens) == 2):
            token = "(0-1)/" if previous == "/" else "(0-1)*"  # binds as a sign does, after any operator
        elif token in "+-*/":
            last_operator = token
        elif follows_operand:
            raise ExpressionError("bad_syntax")
        strict_tokens.append(token)
        previous = token
    numerator, denominator, _ = evaluate_postfix(parse_expression("".join(strict_tokens)))
    return Fraction(numerator, denominator), Counter(Fraction(token) for token in tokens if token.isdigit())


TASK_SPEC = TaskSpec(
    name="countdown",
    data_source_prefix=DATA_SOURCE_PREFIX,
    compute_score=compute_score,
    options={"profile": tuple(PROFILES)},
    is_correct_lenient=is_correct_lenient,
    builder="data_builders.countdown.task:TASK",
)
