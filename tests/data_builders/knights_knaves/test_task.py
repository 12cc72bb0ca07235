import json
from random import Random

import pytest

from data_builders.knights_knaves.cells import Cell
from data_builders.knights_knaves.generator import create_record, generate_puzzle
from data_builders.task import get_task
from reward_fns import compute_score
from tests.data_builders.knights_knaves.puzzles import shuffle_puzzle

SOURCE = "knights_and_knaves_eval_n05"
TASK = get_task(SOURCE)
TRUTHS = [json.loads(create_record(generate_puzzle(Cell(5, 3, 2), 0, index)).ground_truth) for index in range(60)]


@pytest.mark.parametrize("rule", ["semantic", "reference"])
def test_the_reference_completion_scores_and_follows_the_solving_pattern(rule):
    for truth in TRUTHS:
        result = compute_score(SOURCE, TASK.get_reference_completion(truth), truth, rule=rule)
        assignment = "".join("T" if truthful else "F" for truthful in truth["solution"])
        assert result["acc"] == 1
        assert TASK.get_solving_patterns(truth) == {assignment} == {TASK.get_answer_pattern(result["pred"], truth)}
    assert TASK.get_answer_pattern("", TRUTHS[0]) is None


def test_leak_keys_are_equal_exactly_for_isomorphs():
    keys = [TASK.get_leak_keys(truth) for truth in TRUTHS]
    assert len({key["isomorph"] for key in keys}) == len(TRUTHS)
    copies = [shuffle_puzzle(truth["statements"], Random(0)) for truth in TRUTHS]
    assert [TASK.get_leak_keys({"statements": copy}) for copy in copies] == keys
    assert [TASK.get_leak_keys({"statements": repr(copy)}) for copy in copies] == keys


def test_the_leak_invariant_ignores_how_an_isomorph_is_stored():
    records = [create_record(generate_puzzle(Cell(5, 3, 2), 0, index)) for index in range(len(TRUTHS))]
    invariants = [TASK.get_leak_invariant(record.ground_truth) for record in records]
    assert len(set(invariants)) > 50
    for truth, invariant in zip(TRUTHS, invariants, strict=True):
        copy = shuffle_puzzle(truth["statements"], Random(0))
        for stored in ({"statements": repr(copy)}, json.dumps(truth | {"statements": copy}, sort_keys=True, indent=1)):
            assert TASK.get_leak_invariant(stored) == invariant


@pytest.mark.parametrize("truth", [{}, {"statements": 3}, {"statements": [["lying", -1]]}, {"statements": [["xor"]]}])
def test_leak_keys_refuse_unusable_statements(truth):
    with pytest.raises(ValueError, match=r"statement|person"):
        TASK.get_leak_keys(truth)


def test_groups_and_the_random_baseline():
    truth = TRUTHS[0]
    assert TASK.get_groups(truth, {}) == {"size": "5", "difficulty": "depth3_width2"}
    assert TASK.get_groups({"statements": [["not", ["lying", 1]], ["lying", 0]]}, {})["difficulty"] == "depth2_width2"
    assert TASK.get_groups({"names": truth["names"]}, {}) == {"size": "5", "difficulty": "unknown"}
    assert TASK.compute_random_accuracy(truth) == 1 / 32


def test_features_describe_each_speaker_whatever_the_order_of_the_others():
    statements = [["or", ["lying", 0], ["telling-truth", 1]], ["lying", 2], ["not", ["lying", 1]]]
    relabeled = [["or", ["lying", 0], ["telling-truth", 2]], ["not", ["lying", 2]], ["lying", 1]]
    first, second, third = TASK.extract_features({"statements": statements})
    assert TASK.extract_features({"statements": relabeled}) == [first, third, second]
    assert len({first, second, third}) == 3
    assert TASK.extract_features({"names": ["Ann"]}) is None
