from collections import defaultdict

import numpy as np
import pytest

from data_builders.countdown.puzzle import Puzzle
from data_builders.countdown.table import create_table
from data_builders.countdown.task import TASK
from reward_fns import compute_score
from tests.data_builders.countdown import oracle


def create_truth(numbers, target):
    return {"numbers": numbers, "target": target}


def test_expressions_have_one_pattern_exactly_when_they_are_algebraically_equal():
    numbers = [1009, 20011, 300007, 4000037]  # so unlike that only equal expressions have equal values
    values = defaultdict(set)
    for text, value, _ in oracle.iter_expressions(numbers):
        values[TASK.get_answer_pattern(text, create_truth(numbers, 0))].add(value)
    assert all(len(shared) == 1 for shared in values.values())
    assert len(values) == len(set.union(*values.values())) == 1170


@pytest.mark.parametrize(("numbers", "target"), [([3, 4, 6, 8], 24), ([7, 2, 5, 3], -3), ([1, 2, 3, 6], 0)])
def test_correct_answers_follow_exactly_the_solving_patterns(numbers, target):
    puzzle = create_truth(numbers, target)
    correct = [text for text, value, _ in oracle.iter_expressions(numbers) if value == target]
    assert {TASK.get_answer_pattern(text, puzzle) for text in correct} == TASK.get_solving_patterns(puzzle)
    assert TASK.compute_random_accuracy(puzzle) == len(correct) / 7680


def test_a_pattern_names_the_sorted_numbers():
    assert TASK.get_answer_pattern("27-12+42", create_truth([42, 12, 27], 1)) == "c + b - a"
    assert TASK.get_answer_pattern("9+5-5", create_truth([5, 5, 9], 1)) == "c + b - a"


@pytest.mark.parametrize("pred", ["", "1+2", "1+2+4", "1+2+3+3", "1+2+", "-1+2+3"])
def test_an_answer_with_other_numbers_has_no_pattern(pred):
    assert TASK.get_answer_pattern(pred, create_truth([1, 2, 3], 6)) is None


def test_the_reference_completion_is_accepted():
    puzzle = create_truth(np.array([8, 3, 8, 3]), np.int64(24))
    assert compute_score("countdown", TASK.get_reference_completion(puzzle), puzzle)["acc"] == 1.0


def test_an_unsolvable_puzzle():
    puzzle = create_truth([1, 1, 1], 50)
    assert TASK.get_reference_completion(puzzle) is None
    assert TASK.compute_random_accuracy(puzzle) == 0
    assert TASK.get_solving_patterns(puzzle) == set()
    assert TASK.get_groups(puzzle, {}) == {"size": "3", "difficulty": "unsolvable"}


def test_leak_keys_ignore_order_and_count_repeats():
    keys = TASK.get_leak_keys(create_truth([3, 8, 4], 20))
    assert keys == TASK.get_leak_keys(create_truth([8, 4, 3], 20))
    other_target = TASK.get_leak_keys(create_truth([3, 8, 4], 15))
    assert [kind for kind in keys if keys[kind] == other_target[kind]] == ["multiset"]
    assert (
        TASK.get_leak_keys(create_truth([3, 3, 4], 1))["multiset"]
        != TASK.get_leak_keys(create_truth([3, 4, 4], 1))["multiset"]
    )


@pytest.mark.parametrize(
    ("numbers", "target", "difficulty"),
    [((21, 30, 48), 99, "easy"), ((7, 9, 20), 83, "medium"), ((3, 4, 8), 20, "medium"), ((3, 3, 8, 8), 24, "hard")],
)
def test_groups_are_the_same_for_our_rows_and_for_external_ones(numbers, target, difficulty):
    (ours,) = create_table([Puzzle(numbers, target)], split="x")["extra_info"].to_pylist()
    for extra_info in (ours, {}, {"difficulty": "level 9"}):
        assert TASK.get_groups(create_truth(numbers, target), extra_info) == {
            "size": str(len(numbers)),
            "difficulty": difficulty,
        }


def test_a_batch_of_mixed_sizes_gets_each_puzzles_patterns():
    puzzles = [
        create_truth([3, 4, 6, 8], 24),
        create_truth([1, 1, 1], 50),
        create_truth([5, 2, 3], 10),
        create_truth([3, 4, 8], 20),
    ]
    patterns = TASK.find_solving_patterns(puzzles)
    assert patterns == list(map(TASK.get_solving_patterns, puzzles))
    groups = ["needs * or /", "does not exist", "needs only + and -", "needs * or /"]
    assert list(map(TASK.classify_solutions, patterns)) == groups


def test_features_cannot_tell_which_expression_is_exact():
    assert TASK.extract_features(create_truth([4, 33, 45], 82)) == TASK.extract_features(create_truth([48, 3, 39], 84))
    assert TASK.extract_features(create_truth([4, 33, 45], 82)) != TASK.extract_features(create_truth([4, 33, 45], 16))
