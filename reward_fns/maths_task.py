"""The registry entry of the task `math`. The grader loads on first use, because every command imports this module."""

from .registry import TaskSpec
from .result import Result

# The `data_source` values of verl's own math files.
_VERL_DATA_SOURCES = (
    r"openai/gsm8k|lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500"
    r"|math|math_dapo(_reasoning)?|aime([-_]?\d+([-_][iI]{1,2})?)?"
)


def compute_score(
    data_source: str, solution_str: str, ground_truth: object, extra_info: object = None, **options: object
) -> Result:
    """Return the result of `solution_str` for `ground_truth`. Of `options`, only `think_tag` is read."""
    from .maths.scoring import score_response

    return score_response(solution_str, ground_truth, options.get("think_tag") == "prompt")


TASK_SPEC = TaskSpec(
    name="math",
    data_source_prefix="math/",  # a bare "math" would also match "math_proofs" and "mathlib"
    data_source_pattern=_VERL_DATA_SOURCES,
    compute_score=compute_score,
    builder="data_builders.maths:TASK",
)
