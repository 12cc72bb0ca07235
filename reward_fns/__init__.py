"""The verifiers, as verl custom rewards. Importing this package needs only the standard library."""

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

if __name__ not in sys.modules:
    # verl's file-path loader runs this file without registering it, which breaks relative imports. With a placeholder
    # module they resolve to this directory, whether or not another copy is installed.
    sys.modules[__name__] = ModuleType(__name__)
    sys.modules[__name__].__path__ = __path__

from . import countdown, exact_match, gym, knights_knaves, maths_task
from .reasoning import ends_in_open_think, strip_reasoning
from .registry import PluginError, TaskRegistry, TaskSpec
from .result import Result

__all__ = [
    "REGISTRY", "TASK_NAMES", "PluginError", "Result", "TaskSpec", "compute_score", "find_task_spec", "get_task_name",
    "get_task_spec", "is_correct_lenient", "list_task_specs", "make_trl_reward",
]  # fmt: skip

REGISTRY = TaskRegistry(module.TASK_SPEC for module in (countdown, knights_knaves, maths_task, exact_match, gym))
TASK_NAMES = REGISTRY.built_in_names
find_task_spec = REGISTRY.find_task_spec
get_task_spec = REGISTRY.get_task_spec
list_task_specs = REGISTRY.list_task_specs


def get_task_name(data_source: str) -> str:
    """Return the name of the task that scores `data_source`. Raises ValueError if there is none."""
    return get_task_spec(data_source).name


def compute_score(
    data_source: str, solution_str: str, ground_truth: object, extra_info: object = None, **options: Any
) -> Result:
    """Score one response.

    Args:
        data_source: Selects the task, by prefix.
        solution_str: The response, including any reasoning.
        ground_truth: The row's ground truth, in its task's format.
        extra_info: The row's `extra_info`. The built-in tasks do not read it.
        **options: Reward options. One run can mix tasks, so every task's options are accepted on every row.

    Returns:
        A dict with `score`, `acc` and the task's other fields.

    Raises:
        ValueError: If the row or an option is invalid. No response text makes a built-in task raise.
    """
    spec = get_task_spec(data_source)
    if not isinstance(solution_str, str):
        raise ValueError(f"solution_str must be the response as text, not {type(solution_str).__name__}.")
    if options:
        REGISTRY.check_options(spec, options)
        return spec.compute_score(data_source, solution_str, ground_truth, extra_info, **options)
    return spec.compute_score(data_source, solution_str, ground_truth, extra_info)


def is_correct_lenient(
    data_source: str, solution_str: str, ground_truth: object, extra_info: object = None, **options: Any
) -> bool:
    """Return whether `solution_str` is correct under the default options, or correct in another notation.

    This is an evaluation metric, never a reward. It has the arguments and errors of `compute_score`, but of `options`
    only `think_tag` affects the result: another option can select a rule that accepts hedged answers.
    """
    spec = get_task_spec(data_source)
    REGISTRY.check_options(spec, options)
    think_tag = options.get("think_tag", "response")
    if compute_score(data_source, solution_str, ground_truth, extra_info, think_tag=think_tag)["acc"] == 1:
        return True
    final_text = strip_reasoning(solution_str, opened_by_prompt=think_tag == "prompt")
    return bool(
        final_text is not None and spec.is_correct_lenient and spec.is_correct_lenient(final_text, ground_truth)
    )


def make_trl_reward(**options: Any) -> Callable[..., list[float]]:
    """Return a reward function for TRL's `GRPOTrainer` that calls `compute_score` with `options`.

    The dataset needs the columns `data_source` and `reward_model`, as our parquet files have. An invalid option raises
    ValueError here. Example: `GRPOTrainer(model, reward_funcs=make_trl_reward(), train_dataset=dataset)`.
    """
    REGISTRY.check_options(TaskSpec("", "", compute_score), options)

    def verl_puzzles_reward(prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        if missing := {"data_source", "reward_model"} - columns.keys():
            raise ValueError(
                f"The dataset has no column {' or '.join(sorted(missing))}. Load a file that `verl-puzzles data` "
                "wrote, and keep remove_unused_columns=False."
            )
        scores = []
        for index, (prompt, response) in enumerate(zip(prompts, completions, strict=True)):
            think_tag = "prompt" if isinstance(prompt, str) and ends_in_open_think(prompt) else "response"
            if not isinstance(response, str):
                message = [message for message in response if message["role"] == "assistant"][-1]
                # A tokenizer with a response schema has already moved the reasoning out of `content`.
                response = "</think>" * ("reasoning_content" in message) + (message.get("content") or "")
            ground_truth = columns["reward_model"][index]["ground_truth"]
            extra_info = columns["extra_info"][index] if "extra_info" in columns else None
            row_options = {"think_tag": think_tag, **options}
            result = compute_score(columns["data_source"][index], response, ground_truth, extra_info, **row_options)
            scores.append(result["score"])
        return scores

    return verl_puzzles_reward
