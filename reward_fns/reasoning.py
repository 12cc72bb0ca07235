"""Separation of a response's reasoning from its final text."""

import re

THINK_OPEN_TAG = "<think>"
THINK_CLOSE_TAG = "</think>"
THINK_TAG_VALUES = ("response", "prompt")  # of the option `think_tag`: which one contains the opening tag

_search_think_tag = re.compile(r"<(/)?think>", re.IGNORECASE | re.ASCII).search
_CLOSE_TAG_LENGTH = len(THINK_CLOSE_TAG)


def find_final_text(response: str, opened_by_prompt: bool) -> int | None:
    """Return the index in `response` at which the result of `strip_reasoning` starts, or None if there is none."""
    is_open, start = opened_by_prompt, 0
    # `find` and `rfind` skip most of the text, faster than the case-insensitive pattern would.
    if (index := response.find("<")) >= 0:
        if (closing_index := response.rfind(THINK_CLOSE_TAG, index)) >= 0:
            is_open = False
            start = index = closing_index + _CLOSE_TAG_LENGTH
        while tag := _search_think_tag(response, index):
            is_open = not tag[1]
            start = index = tag.end()
    return None if is_open else start


def strip_reasoning(response: str, *, opened_by_prompt: bool = False) -> str | None:
    """Return the text of `response` after the last `</think>`, or None if a `<think>` is unclosed.

    A response with neither tag is returned unchanged, unless `opened_by_prompt` says that its prompt ends in `<think>`.
    """
    start = find_final_text(response, opened_by_prompt)
    return None if start is None else response[start:]


def ends_in_open_think(prompt: str) -> bool:
    """Return whether `prompt`, after its chat template, ends in `<think>`, so the response starts as reasoning."""
    return prompt.rstrip().lower().endswith(THINK_OPEN_TAG)
