"""Comparison of two answers, from any thread: plain numbers in this process, the rest in a bounded worker process."""

import re
from fractions import Fraction
from functools import lru_cache

from ..worker_process import TIMEOUT_SECONDS, WorkerProcess
from .extraction import MAX_ANSWER_CHARACTERS
from .notation import (
    ROUNDED_ANSWER_DIGITS,
    ROUNDED_REFERENCE_DIGITS,
    get_rounding_tolerance,
    is_terminating,
    normalize_answer,
    parse_plain_number,
    split_unit,
)

CACHE_SIZE = 1 << 14  # a problem's samples mostly repeat a few answers

_HEDGE = re.compile(
    r"\b(?:not|maybe|perhaps|possibly|probably|either|guess|unsure|wrong|at least|at most|more|less|fewer)\b|\?", re.I
)
_WORDS = re.compile(r"\(?([a-zA-Z][a-zA-Z ]*)\)?")
_INSIGNIFICANT_SPACE = re.compile(r"(?<![\w.]) | (?![\w.])")


class MathsChecker:
    """Compares answers. The worker process starts on first use and ends with `close` or with this process."""

    def __init__(self, timeout_seconds: float = TIMEOUT_SECONDS) -> None:
        self._worker = WorkerProcess("maths.worker", "math", timeout_seconds)
        self._compare_cached = lru_cache(CACHE_SIZE)(self._compare)

    def compare(self, reference: str, answer: str) -> bool | None:
        """Return whether `answer` has the value of `reference`. Both are LaTeX or plain text, without a box.

        None means undecided: one of them is prose or ambiguous, or the comparison exceeded the timeout.
        Raises ImportError if the worker process cannot start.
        """
        if max(len(reference), len(answer)) > MAX_ANSWER_CHARACTERS:
            return None
        return self._compare_cached(reference, answer)

    def _compare(self, reference: str, answer: str) -> bool | None:
        reference, reference_unit = split_unit(normalize_answer(reference))
        answer, answer_unit = split_unit(normalize_answer(answer))
        if not answer:
            return False
        outcome = self._compare_magnitudes(reference, answer)
        if reference_unit and answer_unit and reference_unit != answer_unit:
            return False if outcome else None  # units are not converted
        return outcome

    def _compare_magnitudes(self, reference: str, answer: str) -> bool | None:
        reference_value, answer_value = parse_plain_number(reference), parse_plain_number(answer)
        if reference_value is not None and answer_value is not None:
            return _compare_plain_numbers(reference, reference_value, answer, answer_value)
        if _INSIGNIFICANT_SPACE.sub("", reference) == _INSIGNIFICANT_SPACE.sub("", answer):
            return True
        if _HEDGE.search(answer) and re.search(r"\d", answer) and not _HEDGE.search(reference):
            return False
        if (reference_words := _WORDS.fullmatch(reference)) and (answer_words := _WORDS.fullmatch(answer)):
            return _compare_words(reference_words[1].replace(" ", ""), answer_words[1].replace(" ", ""))
        outcome: bool | None = self._worker.query(reference, answer)
        return outcome

    def close(self) -> None:
        """Terminate the worker process. A later comparison starts a new one."""
        self._worker.close()


def _compare_plain_numbers(
    reference: str, reference_value: Fraction, answer: str, answer_value: Fraction
) -> bool | None:
    error = abs(reference_value - answer_value)
    if not error:
        return True
    for exact_value, decimal, min_digit_count in (
        (reference_value, answer, ROUNDED_ANSWER_DIGITS),
        (answer_value, reference, ROUNDED_REFERENCE_DIGITS),
    ):
        if not is_terminating(exact_value.denominator) and error <= get_rounding_tolerance(decimal, min_digit_count):
            return True
    if reference.endswith("%") != answer.endswith("%"):
        percentage, number = (reference_value, answer_value) if "%" in reference else (answer_value, reference_value)
        if 100 * percentage == number:
            # "What percentage...?" has references both with and without the sign. Up to 1, `number` may be a fraction.
            return True if abs(number) > 1 else None
    return False


def _compare_words(reference: str, answer: str) -> bool | None:
    """Letters are not multiplied: "act" is not "cat". Case matters in a variable, but not in a choice from A to E."""
    if len(reference) == len(answer) == 1:
        return reference == answer or (reference.lower() == answer.lower() and answer.lower() in "abcde")
    return reference.lower() == answer.lower() or None
