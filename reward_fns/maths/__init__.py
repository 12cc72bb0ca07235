"""The math grader: answer extraction and comparison. Only the worker process imports SymPy."""

from .checker import MathsChecker
from .extraction import MAX_ANSWER_CHARACTERS, extract_answer, extract_reference

__all__ = ["MAX_ANSWER_CHARACTERS", "MathsChecker", "extract_answer", "extract_reference"]
