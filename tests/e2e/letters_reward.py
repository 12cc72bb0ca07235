"""For tests only: a random model never solves a puzzle, but it can learn to write lower-case letters."""

import os
from pathlib import Path

import reward_fns


def compute_score(data_source, solution_str, ground_truth, extra_info=None, **options):
    trigger = os.environ.get("FAIL_REWARD_IF_EXISTS")
    if trigger and solution_str and Path(trigger).exists():
        raise ZeroDivisionError("planted reward failure")
    result = reward_fns.compute_score(data_source, solution_str, ground_truth, extra_info, **options)
    letters = sum("a" <= character <= "z" for character in solution_str) / max(len(solution_str), 1)
    return {**result, "score": result["acc"] + letters}
