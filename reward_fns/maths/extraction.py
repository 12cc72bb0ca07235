"""Extraction of the final answer from a response or a reference solution, in linear time."""

import re
from collections import deque

from ..extraction import BoxError, find_last_box_latex
from ..reasoning import strip_reasoning
from .notation import normalize_answer, parse_plain_number, split_unit

MAX_ANSWER_CHARACTERS = 1000
MAX_BOX_COUNT = 32  # of one answer that is written as one box for each value
CONTEXT_CHARACTERS = 80  # searched before an answer, and at the start of the text after it

_BOX_OPENING = re.compile(r"\\boxed\s*\{")
_MARKUP = re.compile(r"\\text\w*|\\q?quad|\\[ ,;!()\[\]]|[$*{}~]")
_ALTERNATIVE = r"(?:or|maybe|perhaps|possibly|alternatively|else)"
_BOX_SEPARATOR = re.compile(rf"(?:[\s(]*(?:[,;/]|\b(?:and|{_ALTERNATIVE})\b))+\s*(?:\w{{1,3}}\s*=\s*)?", re.I)
_NEGATION = re.compile(r"(?:\bnot|n't|\bcannot|\bnever|\\neq?|≠)(?: be| equal(?: to)?)?\s*$", re.I)
_IMMEDIATE_RETRACTION = re.compile(
    rf"\W*(?:(?:no|nope|oops|wrong|incorrect)\s*(?:[,.!:;—-]|$)|{_ALTERNATIVE}\b(?! equivalently| approximately| about)"
    r"|(?:is|was)(?: wrong| incorrect| not\b|n't))|\s*\?",
    re.I,
)
_RETRACTION = re.compile(
    r"\b(?:(?:that|this|it|which|answer|result|above)(?:['\u2019]s| is| was| seems| looks)"
    r"(?: \w+ly)? (?:wrong|incorrect|false|a mistake|not (?:right|correct|the answer))"
    r"|(?:that|this|it|which|answer|result) (?:isn't|wasn't|can't be|cannot be) (?:right|correct)"
    r"|I (?:was wrong|made an? (?:mistake|error)|retract|take (?:that|it) back)|scratch that|no,? wait|wait,? no\b)",
    re.I,
)
_STATEMENT = re.compile(r"(?:\banswer\**(?: is\b| should be\b|:| =):?|^####)\**:?\s*(\S.*)", re.I | re.M)
_CORRECTION = re.compile(r"\b(?:actually|correction|I mean)\b[^\d\n-]{0,30}(-?\d.*)", re.I)
_DOUBT = re.compile(r"\b(?:wait|hmm+|but|however|actually|re-?check|reconsider|double-check)\b", re.I)
_BARE_ANSWER = re.compile(r"(?:\\[A-Za-z]++|[A-Za-z](?![A-Za-z])|[^A-Za-z\n])+")


def extract_answer(response: str, *, truncated: bool = False) -> str | None:
    """Return the final answer that follows the reasoning of `response`, or None if there is none.

    The answer is the last box. A response with no box must be complete (not `truncated`), and either end with an
    answer statement or consist of the answer alone.
    """
    text = (strip_reasoning(response) or "").strip()
    if "\\boxed" in text:
        answer = _extract_boxed_answer(text, truncated)
    else:
        answer = None if truncated else _extract_stated_answer(text)
    return answer if answer and len(answer) <= MAX_ANSWER_CHARACTERS else None


def extract_reference(solution: str) -> str:
    """Return the answer in a reference `solution`: its last box, the text after `####`, or all of it."""
    try:
        return find_last_box_latex(solution).strip()
    except BoxError:
        return solution.rpartition("####")[2].strip()


def _extract_boxed_answer(text: str, truncated: bool) -> str | None:
    """Boxes joined by a comma, "and" or "or" form one list, so that a response cannot offer several alternatives."""
    openings = deque(_BOX_OPENING.finditer(text), MAX_BOX_COUNT)
    values: list[str] = []
    end = len(text)
    for opening in reversed(openings):
        try:
            content = find_last_box_latex(text[opening.start() : end])
        except BoxError:
            break
        following_text = text[opening.end() + len(content) + 1 : end]
        if not values:
            if _is_retracted(content, following_text) or (truncated and _DOUBT.search(following_text)):
                return None
        elif len(following_text) > CONTEXT_CHARACTERS or not _BOX_SEPARATOR.fullmatch(_MARKUP.sub(" ", following_text)):
            break
        if content.strip() not in values:
            values.insert(0, content.strip())
        end = opening.start()
    if _NEGATION.search(_MARKUP.sub(" ", text[max(0, end - CONTEXT_CHARACTERS) : end])):
        return None
    return ", ".join(values)


def _is_retracted(content: str, following_text: str) -> bool:
    if "\\boxed" in following_text or _RETRACTION.search(following_text):
        return True
    if _IMMEDIATE_RETRACTION.match(_MARKUP.sub(" ", following_text[:CONTEXT_CHARACTERS])):
        return True
    # Only the same paragraph or the next one: a base model goes on to answer problems of its own.
    nearby_text = "\n".join(following_text.split("\n\n", 2)[:2])
    statement = _STATEMENT.search(nearby_text) or _CORRECTION.search(nearby_text)
    if not statement:
        return False
    boxed, stated = (_parse_number(text) for text in (content, _strip_statement(statement[1])))
    return boxed is not None and stated is not None and boxed != stated


def _parse_number(text: str) -> object:
    return parse_plain_number(split_unit(normalize_answer(text))[0]) if len(text) <= MAX_ANSWER_CHARACTERS else None


def _extract_stated_answer(text: str) -> str | None:
    """Only the last line counts, so that nothing can follow the statement and retract it."""
    if text.endswith("</answer>") and text.count("<answer>") == 1:
        return text.removesuffix("</answer>").partition("<answer>")[2].strip()
    last_line = text.rpartition("\n")[2]
    if len(last_line) > 2 * MAX_ANSWER_CHARACTERS:
        return None
    if statement := _STATEMENT.search(last_line):
        answer = _strip_statement(statement[1])
        return None if _RETRACTION.search(answer) or re.search(r"\. ", answer) else answer
    return text if len(text) <= MAX_ANSWER_CHARACTERS and _BARE_ANSWER.fullmatch(text) else None


def _strip_statement(text: str) -> str:
    return text.removesuffix("I hope it is correct.").rstrip("*. \r")
