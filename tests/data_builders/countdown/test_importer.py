from decimal import Decimal

import pytest

from data_builders.countdown.importer import count_unsolvable, create_table, is_puzzle, read_puzzle
from data_builders.countdown.puzzle import Puzzle

PUZZLE = Puzzle((8, 3, 4), 20)


@pytest.mark.parametrize(
    "numbers",
    [
        [8, 3, 4],
        [8.0, Decimal(3), "4"],
        "[8, 3, 4]",
        "8 3 4",
        " 8,3,4 ",
        "8, 3, 4,",
        "(8; 3; 4)",
        "8|3|4",
        "[ 8  3  4]",
        "[8. 3. 4.]",
        "[8.0, 3.0, 4.0]",
        "['8', '3', '4']",
        "8\N{NO-BREAK SPACE}3\t4",
    ],
)
@pytest.mark.parametrize("target", [20, 20.0, " 20", "20.00"])
def test_each_puzzle_notation_is_parsed(numbers, target):
    assert read_puzzle({"nums": numbers, "target": target}) == PUZZLE


@pytest.mark.parametrize(
    "record",
    [
        {"numbers": [8, 3, 4], "target": 20, "prompt": "the answer is (8 - 3) * 4"},
        {"reward_model": {"ground_truth": {"numbers": [8, 3, 4], "target": 20}}},
        {"reward_model": {"ground_truth": '{"nums": [8, 3, 4], "target": 20}'}},
        {"ground_truth": '{"numbers": [8, 3, 4], "target": 20}'},
        {"reward_model": {"ground_truth": {"nums": [8, 3, 4], "numbers": None, "target": 20}}},
        {"reward_model": "{'ground_truth': {'numbers': [8, 3, 4], 'target': 20}}"},
        {"answer": "(8 - 3) * 4", "metadata": {"source_dataset": "countdown", "numbers": [8, 3, 4], "target": 20}},
        {"metadata": '{"numbers": [8, 3, 4], "target": 20}'},
        {"reward_model": {"ground_truth": "20"}, "extra_info": {"nums": [8, 3, 4], "target": 20}},
        {"nums": [8, 3, 4], "target": 20, "reward_model": {"ground_truth": {"numbers": [3, 4, 8], "target": 20}}},
    ],
)
def test_each_puzzle_location_is_read(record):
    assert is_puzzle(record)
    assert read_puzzle(record) == PUZZLE


@pytest.mark.parametrize(
    "record", [{}, {"nums": [1, 2]}, {"reward_model": {"ground_truth": "42"}}, {"ground_truth": {"names": ["Ella"]}}]
)
def test_other_records_are_not_countdown(record):
    assert not is_puzzle(record)
    with pytest.raises(ValueError, match="needs `nums` or `numbers`"):
        read_puzzle(record)


@pytest.mark.parametrize(
    ("numbers", "target", "cause"),
    [
        (None, 20, "numbers are missing"),
        ("", 20, "numbers are missing"),
        ("834", 20, "Write 2 to 6"),
        ("1 2 3 4 5 6 7", 20, "has 7"),
        pytest.param("1 " * 1000, 20, "Write 2 to 6", id="long text"),
        ("3 -4 8", 20, "-4 is negative"),
        ("3 4.5 8", 20, "'4.5'"),
        ("3,,8", 20, "one of the numbers is missing"),
        ("[3, 4, 8", 20, r"'\[3'"),
        ("1,200 5 7", 20, "'200 5 7'"),
        ("1,200, 5, 7", 20, "two ways"),
        ([3, True, 8], 20, "True"),
        ([3, 1e17], 20, "1e"),
        ([3, 2**63], 20, "largest"),
        ([3, 4], None, "target is missing"),
        ([3, 4], float("nan"), "nan"),
        ([3, 4], "1.000", "1.000"),
        ([3, 4], "1,000", "1,000"),
    ],
)
def test_a_invalid_or_ambiguous_value_is_named(numbers, target, cause):
    with pytest.raises(ValueError, match=cause):
        read_puzzle({"nums": numbers, "target": target})


def test_a_record_that_disagrees_with_itself_is_refused():
    with pytest.raises(ValueError, match="two different puzzles"):
        read_puzzle({"nums": [8, 3, 4], "target": 20, "ground_truth": {"numbers": [8, 3, 4], "target": 21}})


def test_rows_keep_the_order_of_the_numbers_and_mark_the_unsolvable():
    table = create_table([PUZZLE, Puzzle((1, 1, 1), 50), PUZZLE], split="mine", prompt_style="chat")
    rows = table.to_pylist()
    assert "[8, 3, 4]" in rows[0]["prompt"][1]["content"]
    assert [row["extra_info"]["id"] for row in rows] == ["cd3:3-4-8=20", "cd3:1-1-1=50", "cd3:3-4-8=20"]
    assert rows[1]["extra_info"]["reference_expression"] is None
    assert count_unsolvable(table) == 1
