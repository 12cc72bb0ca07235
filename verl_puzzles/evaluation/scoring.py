"""Score answers with the reward that training used, and name the settings that determine the result."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import reward_fns
from data_builders.errors import UserError
from data_builders.rows import Row
from reward_fns.reasoning import ends_in_open_think
from verl_puzzles.core.generation_config import (
    DEFAULT_REWARD_NAME,
    DEFAULT_REWARD_PATH,
    PROMPT_PLACEHOLDER,
    GenerationConfig,
)
from verl_puzzles.core.reward import PACKAGE_PREFIX, hash_reward, load_reward
from verl_puzzles.evaluation.problems import Problem, ProblemSet, has_answer_patterns
from verl_puzzles.evaluation.records import Answer, Record

BUILT_IN_LABEL = f"{DEFAULT_REWARD_PATH}:{DEFAULT_REWARD_NAME}"
REWARD_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
FLAG_FIELDS = ("acc", "acc_reference", "format_ok", "parsed", "right_inputs")
TEXT_FIELDS = ("reason", "pred", "value")
RESULT_FIELDS = {*FLAG_FIELDS, *TEXT_FIELDS}
DEFAULT_REASONS = {1.0: "correct", 0.0: "wrong", None: "scored"}  # by `acc`
MAX_ANSWER_CHARACTERS = 80
METRICS_VERSION = 3  # increment it when a metric or a baseline changes, so that stored evaluations are scored again
REWARD_SETTINGS = ("reward", "reward_sha256", "reward_options")
PROMPT_SETTINGS = ("system_prompt", "prompt_template")  # stored only if set
# What `compare` holds equal, by the heading that `--vary` also accepts. Model, adapter and seed may differ.
CONTROLLED_SETTINGS = {
    "data": ("data",),
    "prompts": ("prompts", "rendered_template", *PROMPT_SETTINGS),
    "scoring": REWARD_SETTINGS,
    "decoding": ("temperature", "top_p", "top_k", "samples", "max_response_tokens", "stop"),
    "engine": ("dtype", "kv_cache_dtype", "engine_options"),
}


@dataclass(frozen=True)
class Reward:
    path: str = DEFAULT_REWARD_PATH
    name: str = DEFAULT_REWARD_NAME
    options: Mapping[str, Any] = field(default_factory=dict)
    expected_sha256: str | None = None  # the file's hash when the run trained
    prompt_suffix: str = ""  # what the chat template appends to the last message

    @classmethod
    def from_generation_config(cls, generation: GenerationConfig) -> "Reward":
        """Return the reward that the generation config `generation` names."""
        return cls(generation.reward_path, generation.reward_name, generation.reward_options, generation.reward_sha256)

    def with_prompt_format(self, header: Mapping[str, Any]) -> "Reward":
        """Return the reward for prompts rendered as an evaluation's `header` records; by default as raw text."""
        template_suffix = (header.get("rendered_template") or "").rpartition(PROMPT_PLACEHOLDER)[2]
        return replace(self, prompt_suffix=header.get("prompt_suffix") or template_suffix)

    def get_think_tag(self, row: Row) -> str:
        """Return the verifier's option `think_tag` for `row`: "prompt" if its rendered prompt ends in `<think>`."""
        text = "".join(message["content"] for message in row.prompt[-1:]) + self.prompt_suffix
        return str(self.options.get("think_tag", "prompt" if ends_in_open_think(text) else "response"))

    @cached_property
    def label(self) -> str:
        """The file name and the function. The directory is omitted, because `sha256` identifies the content."""
        return f"{self.path if self.path.startswith(PACKAGE_PREFIX) else Path(self.path).name}:{self.name}"

    @cached_property
    def sha256(self) -> str | None:
        """The hash of the reward's file. Raises UserError if it is missing or differs from `expected_sha256`."""
        sha256 = hash_reward(self.path)
        is_missing = sha256 is None and not self.path.startswith(PACKAGE_PREFIX)
        if is_missing or self.expected_sha256 not in (None, sha256):
            problem = "has changed since the run trained with it" if sha256 else "is missing"
            raise UserError(
                f"The reward {self.path} {problem}. Restore it, or give `eval` or `score` the file to use with "
                "--reward-file."
            )
        return sha256

    @property
    def function(self) -> Callable[..., dict[str, Any]]:
        """The `load_reward` result, for callers that have no `Row`."""
        return self._load_function(self.options.get("think_tag", "response"))

    @cached_property
    def _load_function(self) -> Callable[[str], Callable[..., dict[str, Any]]]:
        _ = self.sha256  # a changed file must not run
        return cache(lambda think_tag: load_reward(self.path, self.name, self.options, think_tag=think_tag))

    def compute_result(self, row: Row, completion: str, think_tag: str) -> dict[str, Any]:
        """Return the reward's result for `completion` to `row`, with a value for every result field of `Record`.

        The task's verifier, if there is one, supplies the fields that the reward omits.
        """
        arguments = row.data_source, completion, row.ground_truth, dict(row.extra_info)
        if self.label == BUILT_IN_LABEL:
            if (spec := reward_fns.find_task_spec(row.data_source)) is None:
                raise UserError(
                    f"Nothing scores the data_source {row.data_source!r}: it has no registered task, and no reward "
                    "was given. Add --reward-file, or convert the file with `verl-puzzles data import`."
                )
            result = reward_fns.compute_score(*arguments, **{**self.options, "think_tag": think_tag})
            if spec.name in reward_fns.TASK_NAMES:  # complete and typed, unlike a plug-in's
                return result
        else:
            result = self._load_function(think_tag)(**dict(zip(REWARD_ARGUMENTS, arguments, strict=True)))
            if not result.keys() >= RESULT_FIELDS:
                with suppress(ValueError):  # no verifier reads this data_source and ground_truth
                    verified = reward_fns.compute_score(*arguments, think_tag=think_tag)
                    if result.get("acc", verified["acc"]) != verified["acc"]:
                        verified["reason"] = "correct" if result["acc"] else "rejected_by_reward"
                    result = verified | result
        if result.get("acc") not in (0, 1, None):
            raise ValueError(
                f"`acc` is {result['acc']}, not 0 or 1. Give --reward-file a copy that returns no `acc`, or 0 or 1"
            )
        flags = {name: None if result.get(name) is None else float(bool(result[name])) for name in FLAG_FIELDS}
        return result | flags | {name: "" if result.get(name) is None else str(result[name]) for name in TEXT_FIELDS}

    def compute_lenient_acc(self, row: Row, completion: str, think_tag: str, result: Mapping[str, Any]) -> float | None:
        """Return 1.0 if `completion`, whose strict result is `result`, is correct for `row` in any notation."""
        if result["acc"] != 0:
            return cast(float | None, result["acc"])
        is_default_rule = self.label == BUILT_IN_LABEL and self.options.get("rule") != "reference"
        if is_default_rule and result["right_inputs"] and result["pred"]:
            return 0.0  # a complete wrong answer is wrong in any notation, and the lenient reader is ten times slower
        try:
            has_reader = reward_fns.get_task_spec(row.data_source).is_correct_lenient is not None
            arguments = row.data_source, completion, row.ground_truth, row.extra_info
            return float(has_reader and reward_fns.is_correct_lenient(*arguments, think_tag=think_tag))
        except ValueError:  # only the custom reward reads this row
            return 0.0


def score_answers(answers: Iterable[Answer], problems: ProblemSet, reward: Reward) -> list[Record]:
    """Return a record for each of `answers` to `problems`, scored by `reward`."""
    records = []
    patterns: dict[str, str | None] = {}  # by `pred`, for the current problem
    problem, think_tags = None, []
    for answer in answers:
        if problem is None or problem.row.id != answer.id:
            problem, patterns = problems.by_id[answer.id], {"": None}
            think_tags = list(map(reward.get_think_tag, problem.variants))
        try:
            variant = _infer_variant(problem, answer.completion) if answer.row_variant is None else answer.row_variant
            row, think_tag = problem.variants[variant], think_tags[variant]
            result = reward.compute_result(row, answer.completion, think_tag)
            acc_lenient = reward.compute_lenient_acc(row, answer.completion, think_tag, result)
        except UserError:
            raise
        except Exception as error:  # the reward is the user's code
            raise UserError(
                f"Cannot score problem {answer.id!r} of {problems.path} with {reward.label}: "
                f"{type(error).__name__}: {error}"
            ) from error
        pred = result["pred"]
        if not has_answer_patterns(problem.task):  # the answer itself, to detect a model that always gives the same
            text = pred or answer.completion.strip()
            patterns[pred] = text if 0 < len(text) <= MAX_ANSWER_CHARACTERS else None
        elif pred not in patterns:
            patterns[pred] = problem.task.get_answer_pattern(pred, row.truth)
        records.append(
            Record(
                answer.id,
                answer.sample,
                answer.completion,
                answer.tokens,
                answer.finish_reason,
                result["score"],
                result["acc"],
                result["acc_reference"],
                result["format_ok"],
                result["parsed"],
                result["right_inputs"],
                result["reason"],
                pred,
                result["value"],
                patterns[pred],
                acc_lenient,
                variant,
            )
        )
    complete_records(records)
    return records


def complete_records(records: Sequence[Record]) -> None:
    """Set the missing `acc` of `records` to their score if all those scores are 0 or 1, and set missing reasons."""
    unverified = [record for record in records if record.acc is None]
    if all(record.score in (0, 1) for record in unverified):
        for record in unverified:
            record.acc = record.acc_lenient = record.score
    for record in records:
        record.reason = record.reason or DEFAULT_REASONS[record.acc]


def _infer_variant(problem: Problem, completion: str) -> int:
    """The index of the variant that `completion` answers: the one whose inputs it uses."""
    if len(problem.variants) == 1:
        return 0
    results = [Reward().compute_result(row, completion, "response") for row in problem.variants]
    if len({result["acc"] for result in results if result["right_inputs"] and result["pred"]}) > 1:
        raise UserError(
            f"Several rows have the id {problem.row.id!r}, and a completion is right for only some of them. "
            'Add the row\'s "prompt" to each line of the completions.'
        )

    def rate_match(index: int) -> tuple[Any, ...]:
        row, result = problem.variants[index], results[index]
        is_lenient = reward_fns.is_correct_lenient(row.data_source, completion, row.ground_truth, row.extra_info)
        return result["acc"], bool(result["pred"]), bool(result["right_inputs"]), is_lenient

    return max(range(len(results)), key=rate_match)


def get_scoring_settings(problems: ProblemSet, reward: Reward) -> dict[str, Any]:
    """Return the settings that identify `problems` and `reward`."""
    return {"data": problems.fingerprint, "prompts": problems.prompts_fingerprint, **get_reward_settings(reward)}


def get_reward_settings(reward: Reward) -> dict[str, Any]:
    """Return the `REWARD_SETTINGS` of `reward`."""
    return {"reward": reward.label, "reward_sha256": reward.sha256, "reward_options": dict(reward.options)}


@cache
def hash_scorer() -> str:
    """Return a hash of the verifiers' source and `METRICS_VERSION`. A summary with another hash is stale."""
    sources = [file.read_bytes() for file in sorted(Path(reward_fns.__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"\0".join([b"%d" % METRICS_VERSION, *sources])).hexdigest()
