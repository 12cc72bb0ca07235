"""Grading a complete response with its problem's verifier."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import reward_fns
from data_builders.errors import UserError
from reward_fns.maths import MathsChecker, extract_answer
from reward_fns.reasoning import strip_reasoning
from verl_puzzles.core.generation_config import DEFAULT_REWARD_NAME, DEFAULT_REWARD_PATH, GenerationConfig
from verl_puzzles.evaluation.scoring import Reward
from verl_puzzles.prm.problems import Problem


class Grade(NamedTuple):
    correct: bool
    undecided: str | None = None  # a boxed math answer that counts as wrong unless a judge model accepts it


@dataclass(frozen=True)
class Grader:
    reward_options: Mapping[str, Any]
    maths: MathsChecker = field(default_factory=MathsChecker)
    custom_reward: Callable[..., Mapping[str, Any]] | None = None  # replaces the puzzles' verifiers

    @classmethod
    def from_generation_config(cls, policy: GenerationConfig) -> "Grader":
        """The grader for the reward and reward options of `policy`."""
        if has_custom_reward(policy):
            return cls({}, custom_reward=Reward.from_generation_config(policy).function)
        return cls(policy.reward_options)

    def grade(
        self, problem: Problem, response: str, finish_reason: str = "stop", *, opened_by_prompt: bool = False
    ) -> Grade:
        """Grade `response`, a prefix with its continuation. `opened_by_prompt`: the prompt ends in `<think>`."""
        if opened_by_prompt and strip_reasoning(response, opened_by_prompt=True) is None:
            return Grade(False)
        if problem.is_math:
            return self._grade_math(problem.ground_truth, response, finish_reason)
        try:
            result = (self.custom_reward or reward_fns.compute_score)(
                data_source=problem.source,
                solution_str=response,
                ground_truth=problem.ground_truth,
                extra_info=problem.extra_info,
                **self.reward_options,
            )
            return Grade(result["acc"] == 1)
        except Exception as error:  # a custom reward is the user's code
            raise UserError(f"Cannot score problem {problem.id!r}: {error}") from error

    def _grade_math(self, ground_truth: str | list[str], response: str, finish_reason: str) -> Grade:
        answer = extract_answer(response, truncated=finish_reason == "length")
        if answer is None:
            return Grade(False)
        references = [ground_truth] if isinstance(ground_truth, str) else ground_truth
        try:
            outcomes = {self.maths.compare(reference, answer) for reference in references}
        except ImportError as error:
            raise UserError(str(error)) from error
        if True not in outcomes and None in outcomes:
            return Grade(False, f"\\boxed{{{answer}}}")
        return Grade(True in outcomes)


def has_custom_reward(policy: GenerationConfig) -> bool:
    """Whether `policy` names a reward function other than the default."""
    return (policy.reward_path, policy.reward_name) != (DEFAULT_REWARD_PATH, DEFAULT_REWARD_NAME)


@cache
def hash_grader() -> str:
    """A hash of the source of every verifier. Grades stored with another hash are checked before they are used."""
    files = [Path(__file__), *sorted(Path(reward_fns.__file__).parent.rglob("*.py"))]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]
