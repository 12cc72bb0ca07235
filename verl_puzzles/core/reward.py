"""Load a reward function as verl does, and normalize its results. Training and evaluation share it. Needs no torch."""

import asyncio
import importlib.util
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import reward_fns
from data_builders.errors import UserError
from data_builders.files import hash_file
from verl_puzzles.core.generation_config import DEFAULT_REWARD_PATH

PACKAGE_PREFIX, FILE_PREFIX = "pkg://", "file://"


def load_reward(
    path: str, name: str, options: Mapping[str, Any], *, think_tag: str | None = None
) -> Callable[..., dict[str, Any]]:
    """Load the function `name` from `path` (a file, file://FILE or pkg://MODULE) with `options` bound.

    The returned function takes verl's keyword arguments (`data_source`, `solution_str`, `ground_truth`, `extra_info`),
    awaits a coroutine, and returns the result of `complete_result`. `think_tag` is by default that of `options`.
    """
    function = load_reward_function(path, name)
    if path == DEFAULT_REWARD_PATH and think_tag:
        options = {"think_tag": think_tag, **options}

    def compute_reward(**arguments: Any) -> dict[str, Any]:
        result = function(**{**arguments, **options})
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        return complete_result(
            result,
            arguments["data_source"],
            arguments["solution_str"],
            arguments["ground_truth"],
            arguments.get("extra_info"),
            think_tag=think_tag or options.get("think_tag"),
        )

    return compute_reward


def load_reward_function(path: str, name: str) -> Callable[..., Any]:
    """Return the function `name` in `path`, unwrapped. Raises UserError if it cannot be loaded."""
    try:
        module = _import_module(path)
    except (Exception, SystemExit) as error:  # the module is the user's code
        raise UserError(
            f"Cannot load the reward {path}: {type(error).__name__}: {error}. Give a Python file or pkg://MODULE that "
            "imports without error."
        ) from error
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"Cannot load the reward {path}: it has no function {name!r}. Give the function's name.")
    return function


def complete_result(
    result: Any,
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Any = None,
    *,
    think_tag: str | None = None,
) -> dict[str, Any]:
    """Normalize a reward's `result` (a number or a mapping) to a dict with a finite float `score`, or raise ValueError.

    `acc` is the reward's own, else that of the task's verifier, else absent. verl would copy `score` into it, which
    reports a shaped reward as accuracy. `think_tag` is the verifier's option of that name.
    """
    completed = dict(result) if isinstance(result, Mapping) else {"score": result}
    if "score" not in completed:
        raise ValueError(f"the reward returned a dict without the key 'score' (its keys are {list(completed)})")
    if "acc" not in completed:
        with suppress(ValueError):  # no verifier reads this data_source and ground_truth
            verified = reward_fns.compute_score(
                data_source, solution_str, ground_truth, extra_info, think_tag=think_tag or "response"
            )
            completed["acc"] = verified["acc"]
    for key in ("score", "acc"):
        if key in completed:
            completed[key] = _require_finite(key, completed[key])
    return completed


def hash_reward(path: str) -> str | None:
    """Return the SHA-256 of the file that `path` names, or None for the built-in reward or a missing file."""
    if path == DEFAULT_REWARD_PATH:
        return None
    file = path.removeprefix(FILE_PREFIX)
    if path.startswith(PACKAGE_PREFIX):
        try:
            spec = importlib.util.find_spec(_get_module_name(path))
        except (ImportError, ValueError):
            return None
        file = (spec and spec.origin) or ""
    return hash_file(Path(file)) if Path(file).is_file() else None


def _get_module_name(path: str) -> str:
    return path.removeprefix(PACKAGE_PREFIX).replace("/", ".")


def _import_module(path: str) -> ModuleType:
    if path.startswith(PACKAGE_PREFIX):
        return importlib.import_module(_get_module_name(path))
    file = Path(path.removeprefix(FILE_PREFIX)).absolute()
    spec = importlib.util.spec_from_file_location(f"custom_module_{hash(file)}", file)
    if spec is None or spec.loader is None:
        raise ImportError("the file name does not end in .py")
    module = importlib.util.module_from_spec(spec)
    # Not through the loader: its bytecode cache misses an edit that keeps the file's size within one second.
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def _require_finite(key: str, value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(value):
            return float(value)
    raise ValueError(f"the {key} is {value!r:.80}, not a finite number")
