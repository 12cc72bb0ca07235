"""The task `exact_match`: the final answer must equal an accepted answer, after normalization."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from .extraction import find_answer_spans
from .ground_truth import create_error, read_fields
from .hedges import is_hedged, strip_end_of_sequence
from .normalization import split_words
from .reasoning import strip_reasoning
from .registry import TaskSpec
from .result import Result, create_answer_result

_STRUCT_START = re.compile(r'\s*\{\s*"(?:id|answer)"\s*:')
_WRAPPERS = (("**", "**"), ("\\boxed{", "}"), ("\\text{", "}"))


def read_answers(ground_truth: Any) -> list[str]:
    """Return the accepted answers in `ground_truth`: text, an integer, a list, or a struct with one as `answer`."""
    value = ground_truth
    if isinstance(value, Mapping) or (isinstance(value, str) and _STRUCT_START.match(value)):
        (value,) = read_fields(value, ("answer",))
    value = value.tolist() if hasattr(value, "tolist") else value  # numpy
    answers = value if isinstance(value, list) else [value]
    if not answers or not all(isinstance(answer, str | int) and str(answer).strip() for answer in answers):
        raise create_error("expected non-empty text, or a list of such texts", ground_truth)
    return list(map(str, answers))


def normalize_answer(text: str, ignore_case: bool = True) -> str:
    """Return `text` in NFC with single spaces, without a final period or enclosing markup, casefolded if requested."""
    text = " ".join(text.split())
    text = text.removesuffix(".") if text.strip(".") else text
    for opening, closing in _WRAPPERS:
        if text.startswith(opening) and text.endswith(closing) and len(text) > len(opening + closing):
            text = text[len(opening) : -len(closing)].strip()
    return unicodedata.normalize("NFC", text.casefold() if ignore_case else text)  # NFKC would make 10² equal 102


def compute_score(
    data_source: str, solution_str: str, ground_truth: object, extra_info: object = None, **options: object
) -> Result:
    """Return the result of `solution_str` for `ground_truth`. `options` has `letter_case` and `think_tag`."""
    ignore_case = options.get("letter_case") != "match"
    expected = {normalize_answer(answer, ignore_case) for answer in read_answers(ground_truth)}
    if (text := strip_reasoning(solution_str, opened_by_prompt=options.get("think_tag") == "prompt")) is None:
        return create_answer_result("unclosed_think")
    text = strip_end_of_sequence(text)
    spans = find_answer_spans(text)
    answers = {normalize_answer(span.get_content(text), ignore_case) for span in spans}
    if not any(answers):
        return create_answer_result("no_answer")
    if len(answers) > 1:
        return create_answer_result("several_answers")
    if split_words(text[spans[-1].end :]):
        return create_answer_result("text_after_answer")
    if is_hedged(text[: spans[-1].start], ""):
        return create_answer_result("hedged")
    (answer,) = answers
    return create_answer_result("correct" if answer in expected else "wrong_answer", answer)


TASK_SPEC = TaskSpec(
    name="exact_match",
    data_source_prefix="exact_match",
    compute_score=compute_score,
    options={"letter_case": ("ignore", "match")},
    builder="data_builders.exact_match:TASK",
)
