"""Time `compute_score` against conventional verifiers, on the same inputs. Needs the knights-knaves extra.

Each figure is the CPU time of one call, from the best of several interleaved passes.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from reasoning_gym.logic import knights_knaves as gym

from reward_fns import compute_score

# The baselines are the tests' oracles. `import tests` would find the package of that name that verl installs.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "reward_fns"))

from oracles import score_countdown_oracle, score_knights_knaves_oracle
from samples import create_countdown_truth, format_assignment, generate_expression_text

Case = tuple[str, str]  # a response and its ground truth
Scorer = Callable[[str, str], object]

PASS_COUNT = 15
PUZZLE_COUNT = 1500  # more than the scorer's cache holds, so no pass reuses an earlier one's entries
REASONING_PATTERNS = [
    "Let me try {} + {}. ",
    "{} * {} is too large.\n",
    "What about {} - {}? ",
    "No, {} / {} is not exact. ",
]
COMPARISON_PATTERNS = [*REASONING_PATTERNS, "Since {} < {}, go on. "]


def generate_reasoning(rng: random.Random, length: int, patterns: list[str]) -> str:
    passage = "".join(rng.choice(patterns).format(rng.randint(1, 99), rng.randint(1, 99)) for _ in range(60))
    return (passage * (length // len(passage) + 1))[:length]


def generate_countdown_cases(rng: random.Random, length: int, patterns: list[str]) -> list[Case]:
    cases = []
    for _ in range(PUZZLE_COUNT if length < 10_000 else PUZZLE_COUNT // 5):
        numbers = [rng.randint(1, 99) for _ in range(rng.choice([3, 4]))]
        answer = f"</think>\n<answer>{generate_expression_text(rng, numbers)}</answer>"
        response = "<think>" + generate_reasoning(rng, length - len(answer) - len("<think>"), patterns) + answer
        cases.append((response, create_countdown_truth(sorted(numbers), rng.randint(10, 100))))
    return cases


def generate_knights_knaves_cases(
    rng: random.Random, person_count: int, use_latex: bool, sample_count: int
) -> list[Case]:
    """Ground truths of the dataset's form and size. Solving them would take hours and would not change the timing."""
    cases = []
    for _ in range(PUZZLE_COUNT):
        depth, width = (3, 3) if person_count <= 5 else (rng.randint(2, 4), rng.randint(2, 4))
        statements = gym.KKProblemSampler(rng.getrandbits(32), person_count, depth, width).sample()
        solution = [rng.random() < 0.5 for _ in range(person_count)]
        problem = {"statements": statements, "solution": solution}
        puzzle = gym.KKProblemFormatter(rng.getrandbits(32), problem).format_problem()
        names, terms = puzzle["names"], puzzle["knight_knave"]
        wording = {"answer": puzzle["solution_text"], "question": puzzle["quiz"]}
        truth = json.dumps({**problem, **wording, "names": names, "knight_knave_terms": terms})
        reasoning = generate_reasoning(rng, 2000, REASONING_PATTERNS)
        for _ in range(sample_count):
            guess = solution if rng.random() < 0.5 else [rng.random() < 0.5 for _ in names]
            answer = format_assignment(names, [terms["knight" if is_truthful else "knave"] for is_truthful in guess])
            answer = f"\\text{{{answer}}}" if use_latex else answer
            cases.append((f"{reasoning}\\boxed{{{answer}}}", truth))
    return cases


def measure_seconds_per_call(scorer: Scorer, cases: list[Case]) -> float:
    start_time = time.process_time()
    for response, truth in cases:
        scorer(response, truth)
    return (time.process_time() - start_time) / len(cases)


def print_comparison(label: str, scorer: Scorer, baseline: Scorer, cases: list[Case]) -> None:
    pass_count = PASS_COUNT if len(cases) <= PUZZLE_COUNT else 3
    times = [
        (measure_seconds_per_call(scorer, cases), measure_seconds_per_call(baseline, cases)) for _ in range(pass_count)
    ]
    our_time, baseline_time = (min(column) for column in zip(*times, strict=True))
    print(f"{label:<58}{our_time * 1e6:>8.1f}{baseline_time * 1e6:>10.1f}{baseline_time / our_time:>9.2f}x", flush=True)


def main() -> None:
    rng = random.Random(0)
    print(f"{'microseconds per call':<58}{'ours':>8}{'baseline':>10}{'speedup':>10}")
    countdown = partial(compute_score, "countdown")
    for length in (60, 300, 4000, 32_000):
        print_comparison(
            f"Countdown, {length:,} characters",
            countdown,
            score_countdown_oracle,
            generate_countdown_cases(rng, length, REASONING_PATTERNS),
        )
    cases = generate_countdown_cases(rng, 32_000, COMPARISON_PATTERNS)
    print_comparison('Countdown, 32,000 characters, a "<" in every 100', countdown, score_countdown_oracle, cases)

    reference = partial(score_knights_knaves_oracle, normalize=gym.KnightsKnavesDataset._normalize_answer)
    for person_count in (3, 12):
        for use_latex in (False, True):
            groups = generate_knights_knaves_cases(rng, person_count, use_latex, sample_count=8)
            for rule in ("semantic", "reference"):
                scorer = partial(compute_score, "knights_and_knaves", rule=rule)
                label = f"K&K, {person_count} people, {'LaTeX' if use_latex else 'plain'}, {rule}"
                print_comparison(f"{label}, 8 samples per puzzle", scorer, reference, groups)
                print_comparison(f"{label}, 1 sample per puzzle", scorer, reference, groups[::8])


if __name__ == "__main__":
    main()
