import pytest

from data_builders.errors import UserError
from verl_puzzles.training.curriculum import order_rows, parse_stages

ROWS = [{"3", "easy"}] * 5 + [{"3", "hard"}] * 7 + [{"4", "hard"}] * 3


def test_a_stage_uses_all_its_rows_before_it_repeats_one():
    order = order_rows(ROWS, parse_stages("easy@3 4,easy", 7), batch_size=2, seed=0).tolist()
    assert sorted(order[:5]) == [0, 1, 2, 3, 4] and order[5] < 5
    assert sorted(order[6:]) == [0, 1, 2, 3, 4, 12, 13, 14]


def test_more_steps_keep_the_earlier_order_and_the_seed_changes_it():
    def order(steps, seed):
        return order_rows(ROWS, parse_stages("easy@3 hard", steps), 2, seed).tolist()

    assert order(40, 0)[:18] == order(9, 0) != order(9, 1)


@pytest.mark.parametrize("plan", ["easy hard", "easy@2 hard@4", "easy@x hard", "easy@3 3@3 hard", "easy@9 hard"])
def test_a_malformed_plan_or_a_stage_without_steps_is_refused(plan):
    with pytest.raises(UserError, match="curriculum stage"):
        parse_stages(plan, 9)
