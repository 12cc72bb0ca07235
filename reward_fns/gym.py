"""The task `reasoning_gym`: the library's own verifiers, which run in the worker process `gym_worker`."""

from functools import cache
from typing import TYPE_CHECKING

from .ground_truth import create_error, read_fields
from .reasoning import strip_reasoning
from .registry import TaskSpec
from .result import Result, create_answer_result

if TYPE_CHECKING:
    from .worker_process import WorkerProcess

DATA_SOURCE_PREFIX = "reasoning_gym/"  # the library's own verl example uses "reasoning_gym", with other ground truths
EXTRA = "reasoning-gym"  # the package extra that installs the library
MAX_ANSWER_CHARACTERS = 100_000


@cache
def _get_worker() -> "WorkerProcess":
    from .worker_process import WorkerProcess

    return WorkerProcess("gym_worker", EXTRA)


def compute_score(
    data_source: str, solution_str: str, ground_truth: object, extra_info: object = None, **options: object
) -> Result:
    """Return the result of `solution_str` for `ground_truth`. `options` has `credit` and `think_tag`."""
    name, config, reference, metadata = read_fields(ground_truth, ("task", "options", "answer", "metadata"))
    if (text := strip_reasoning(solution_str, opened_by_prompt=options.get("think_tag") == "prompt")) is None:
        return create_answer_result("unclosed_think")
    tag_counts = text.count("<answer>"), text.count("</answer>")
    answer, closing_tag, _ = text.partition("<answer>")[2].partition("</answer>")
    if tag_counts != (1, 1) or not closing_tag:
        return create_answer_result("bad_tags" if any(tag_counts) else "no_answer")
    if not (answer := answer.strip()) or len(answer) > MAX_ANSWER_CHARACTERS:
        return create_answer_result("too_long" if answer else "empty_answer")
    credit = _get_worker().query(name, config, {"answer": reference, "metadata": metadata}, answer)
    if isinstance(credit, str):
        raise create_error(f"reasoning-gym cannot load its task ({credit})", [name, config])
    reason = {None: "undecided", 0: "wrong_answer", 1: "correct"}.get(credit, "partly_correct")
    result = create_answer_result(reason, answer)
    if options.get("credit") == "partial":
        result["score"] = float(credit or 0)
    return result


TASK_SPEC = TaskSpec(
    name="reasoning_gym",
    data_source_prefix=DATA_SOURCE_PREFIX,
    compute_score=compute_score,
    options={"credit": ("binary", "partial")},
    builder="data_builders.gym.task:TASK",
)
