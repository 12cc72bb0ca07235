"""The reward of the task `math`."""

from ..reasoning import strip_reasoning
from ..result import Result, create_answer_result
from .checker import MathsChecker
from .extraction import extract_answer
from .references import parse_references

_CHECKER = MathsChecker()


def score_response(response: str, ground_truth: object, opened_by_prompt: bool) -> Result:
    """Return the result of `response` for `ground_truth`. `opened_by_prompt`: the prompt ends in `<think>`."""
    references = parse_references(ground_truth)
    if (text := strip_reasoning(response, opened_by_prompt=opened_by_prompt)) is None:
        return create_answer_result("unclosed_think")
    if (answer := extract_answer(text)) is None:
        return create_answer_result("no_answer")
    outcomes = {_CHECKER.compare(reference, answer) for reference in references}
    reason = "correct" if True in outcomes else "undecided" if None in outcomes else "wrong_answer"
    return create_answer_result(reason, answer)
