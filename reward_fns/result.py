"""The result of scoring a response: a flat dict. verl needs the same keys and types on every sample."""

import math
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum
from typing import Any

Result = dict[str, Any]

MAX_PRED_CHARACTERS = 1000


class Stage(IntEnum):
    """The last check that a response passed. Each one implies those before it."""

    NOTHING = 0
    FORMAT_OK = 1
    PARSED = 2
    RIGHT_INPUTS = 3
    CORRECT = 4


def create_result(reason: str, stage: Stage) -> Result:
    """Return the result of a response that reached `stage`, with `reason`. Callers copy it and set `pred`."""
    correct = float(stage is Stage.CORRECT)
    return {
        "score": correct,
        "acc": correct,
        "acc_reference": correct,
        "format_ok": float(stage >= Stage.FORMAT_OK),
        "parsed": float(stage >= Stage.PARSED),
        "right_inputs": float(stage >= Stage.RIGHT_INPUTS),
        "reason": reason,
        "pred": "",
        "value": "",
    }


def create_answer_result(reason: str, answer: str | None = None) -> Result:
    """Return the result with `reason` for a task that compares one extracted `answer`, which is None if missing."""
    stage = Stage.NOTHING if answer is None else Stage.CORRECT if reason == "correct" else Stage.RIGHT_INPUTS
    return create_result(reason, stage) | {"pred": (answer or "")[:MAX_PRED_CHARACTERS]}


def normalize_result(result: Any, task_name: str) -> Result:
    """Convert `result`, a number or a mapping from the task `task_name`, to a dict with a float `score` and `acc`.

    A missing `acc` is 1.0 if `score` is at least 1, else 0.0. Raises ValueError unless both are finite numbers.
    """
    fields = dict(result) if isinstance(result, Mapping) else {"score": result}
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        score = fields["score"]
        acc = fields.get("acc", score >= 1)
        if math.isfinite(score) and math.isfinite(acc):
            return fields | {"score": float(score), "acc": float(acc)}
    raise ValueError(
        f"The task {task_name!r} returned {result!r:.80}. Its scoring function must return a finite number, or a dict "
        "with a finite 'score' and, optionally, a finite 'acc'."
    )
