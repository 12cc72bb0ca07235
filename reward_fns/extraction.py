"""Extraction of answers from a response, in linear time: `\\boxed{...}`, `<answer>` blocks and final statements."""

import re
from typing import NamedTuple

_OPENING = "\\boxed{"
_SPACED_OPENING = re.compile(r"\\boxed\s+\{")
_ESCAPES = re.compile(r"\\[\\{}]")
_search_brace = re.compile(r"(?P<box>\\boxed\s*\{)|\\[\\{}]|[{}]").search
_TAG = re.compile(r"<(/)? ?answer ?>", re.IGNORECASE | re.ASCII)
# Prose about the format: "in <answer> tags", "between <answer> and </answer>".
_TAG_MENTION = re.compile(
    r"<answer>`? ?(?:(?:and|\.\.\.) ?)?`?</answer>|</?answer>`? (?:tags?|block)\b", re.IGNORECASE | re.ASCII
)
_ANSWER_LABEL = re.compile(
    r"\b(?:answer|conclusion|solution|equation|expression)[*_}]{0,2}(?: is\b:?|:| ?\n)", re.IGNORECASE
)


class Span(NamedTuple):
    """The indices of an answer in a text, with and without its delimiters."""

    start: int
    end: int
    content_start: int
    content_end: int

    def get_content(self, text: str) -> str:
        """Return the part of `text` between the delimiters."""
        return text[self.content_start : self.content_end]


class BoxError(ValueError):
    """The response has no complete last box. The message is the verifier's `reason`."""


def find_last_box_literal(response: str) -> str:
    """Return the content of the last exact `\\boxed{` in `response`, counting every brace. Raises BoxError."""
    opening = response.rfind(_OPENING)
    if opening < 0:
        raise BoxError("no_answer")
    start = opening + len(_OPENING)
    return response[start : _find_closing_brace(response, start)]


def find_last_box_latex(response: str) -> str:
    """Return the content of the last box in `response`, where `\\boxed {` opens one and `\\{` is only a symbol."""
    opening = response.rfind(_OPENING)
    start = opening + len(_OPENING) if opening >= 0 else 0
    for spaced in _SPACED_OPENING.finditer(response, start):
        start = spaced.end()
    if not start:
        raise BoxError("no_answer")
    return response[start : _find_closing_brace_latex(response, start)]


def _find_closing_brace_latex(text: str, start: int) -> int:
    if text.find("\\", start) >= 0 and (text.find("\\{", start) >= 0 or text.find("\\}", start) >= 0):
        return start + _find_closing_brace(_ESCAPES.sub("  ", text[start:]), 0)
    return _find_closing_brace(text, start)


def _find_closing_brace(text: str, index: int) -> int:
    depth = 1
    while (closing := text.find("}", index)) >= 0:
        depth += text.count("{", index, closing) - 1
        if not depth:
            return closing
        index = closing + 1
    # Never fall back to an earlier box: the response was truncated while replacing that answer.
    raise BoxError("unclosed_box")


def find_boxes(text: str) -> list[Span]:
    """Return the outermost complete boxes of `text` in order. Raises BoxError if the last box is unclosed."""
    if (index := text.find("\\")) < 0:  # a search for one character is several times faster
        return []
    index = text.find("\\boxed", index)
    content_start = index + len(_OPENING)
    if index >= 0 and text.startswith(_OPENING, index) and text.find("\\boxed", content_start) < 0:
        # The usual case of one box needs no stack, which halves the time for an answer with many LaTeX groups.
        content_end = _find_closing_brace_latex(text, content_start)
        return [Span(index, content_end + 1, content_start, content_end)]
    boxes: list[Span] = []
    open_groups: list[re.Match[str]] = []
    last_opening = None
    while index >= 0 and (token := _search_brace(text, index)):
        index = token.end()
        if token["box"]:
            last_opening = token
            open_groups.append(token)
        elif token[0] == "{":
            open_groups.append(token)
        elif token[0] == "}" and open_groups and (opening := open_groups.pop())["box"]:
            while boxes and boxes[-1].start > opening.start():
                boxes.pop()
            boxes.append(Span(opening.start(), index, opening.end(), token.start()))
        if not open_groups:
            index = text.find("\\boxed", index)
    if last_opening in open_groups:
        raise BoxError("unclosed_box")
    return boxes


def find_answer_spans(text: str) -> list[Span]:
    """Return the answer blocks and boxes of `text` in order, or else the text after the last label such as "Answer:".

    Empty if a block or the last box is unclosed: the response may have been truncated while replacing an answer.
    """
    masked_text = _TAG_MENTION.sub(lambda mention: " " * len(mention[0]), text)
    tags = list(_TAG.finditer(masked_text))
    if [bool(tag[1]) for tag in tags] != [False, True] * (len(tags) // 2):
        return []
    blocks = [
        Span(opening.start(), closing.end(), opening.end(), closing.start())
        for opening, closing in zip(tags[::2], tags[1::2], strict=True)
    ]
    try:
        boxes = find_boxes(text)
    except BoxError:
        return []
    spans: list[Span] = []
    for span in sorted(blocks + boxes):
        if not spans or span.start >= spans[-1].end:
            spans.append(span)
        elif span.end > spans[-1].end:  # a block and a box overlap, and neither contains the other
            return []
    if spans:
        return [span for span in spans if span.get_content(text).strip("{} \t\r\n")]
    labels = list(_ANSWER_LABEL.finditer(text))
    start, content_start = labels[-1].span() if labels else (0, 0)
    return [Span(start, len(text), content_start, len(text))]
