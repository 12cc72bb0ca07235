import tracemalloc
from collections import Counter
from random import Random

import pytest

from data_builders.countdown.algebra import count_expressions
from data_builders.countdown.plan import build_plan
from data_builders.countdown.puzzle import Puzzle
from data_builders.countdown.solver import find_solving_patterns, reachable_targets, solve, solve_all
from reward_fns import compute_score
from tests.data_builders.countdown import oracle


def is_accepted(expression, numbers, target):
    truth = {"numbers": list(numbers), "target": target}
    return compute_score("countdown", f"<answer>{expression}</answer>", truth)["acc"] == 1.0


def sample_multisets():
    random = Random(0)
    for max_number in (3, 12, 100, 2**15, 2**31, 10**30):  # each integer type, and both sides of its limit
        for size in (2, 3, 3, 4):
            yield tuple(random.randint(0, max_number) for _ in range(size))


@pytest.mark.parametrize(
    "numbers",
    [
        *sample_multisets(),
        (7,),
        (0, 0, 0, 0),
        (0, 5, 5, 2),
        (3, 3, 8, 8),
        (1289, 1289, 1289),
        (1291, 1291, 1291),
        (2**21, 2**21, 2**21),
        (2**16, 2**16, 2**16, 2**16),
    ],
    ids=str,
)
def test_every_target_agrees_with_brute_force(numbers):
    expected = oracle.find_integer_targets(numbers)
    assert reachable_targets([numbers], -(10**200), 10**200) == [sorted(expected)]
    targets = sorted({target + step for target in expected for step in (0, 1)} | {-target for target in expected})
    for target, solution in zip(targets, solve_all([Puzzle(numbers, target) for target in targets]), strict=True):
        assert (solution and (solution.derivations, solution.needs_fractions)) == expected.get(target)
        assert solution is None or is_accepted(solution.expression, numbers, target)


def test_five_numbers_with_zeros_and_repeats_agree_with_brute_force():
    numbers = (0, 2, 2, 3, 7)
    expected = oracle.find_integer_targets(numbers)
    solutions = solve_all([Puzzle(numbers, target) for target in expected])
    assert [(found.derivations, found.needs_fractions) for found in solutions] == list(expected.values())
    assert reachable_targets([numbers], -1000, 1000) == [sorted(expected)]


def test_a_witness_uses_a_fraction_only_when_it_must():
    numbers = (3, 4, 6, 8)
    integral_expressions = {
        text.replace("(", "").replace(")", "") for text, _, integral in oracle.iter_expressions(numbers) if integral
    }
    assert solve((3, 3, 8, 8), 24) == ("8 / (3 - 8 / 3)", 4, True, "-/")
    assert solve((1, 3, 4, 6), 24).needs_fractions
    for target in reachable_targets([numbers], 1, 100)[0]:
        found = solve(numbers, target)
        assert found.needs_fractions or found.expression.translate(str.maketrans("", "", "() ")) in integral_expressions


@pytest.mark.parametrize(("size", "distinct"), [(1, 1), (2, 6), (3, 68), (4, 1170), (5, 27142), (6, 793002)])
def test_the_plan_holds_as_many_expressions_as_are_algebraically_distinct(size, distinct):
    plan = build_plan(size)  # the counts are OEIS A140606
    assert len(plan.operator) - plan.first_final + plan.has_minus[plan.first_final :].sum() == distinct


@pytest.mark.parametrize("max_number", [9, 100, 5000, 10**25])
@pytest.mark.parametrize("size", [5, 6])
def test_a_planted_solution_is_found(size, max_number):
    random = Random(size + max_number)
    numbers = [random.randint(1, max_number) for _ in range(size)]
    values = list(numbers)
    while len(values) > 1:
        random.shuffle(values)
        values.append(oracle.OPERATORS[random.choice("+-*")](values.pop(), values.pop()))
    assert is_accepted(solve(numbers, values[0]).expression, numbers, values[0])


def test_six_ones_reach_exactly_the_small_integers():
    assert reachable_targets([(1,) * 6], 0, 100) == [list(range(10))]
    assert solve([1] * 6, 10) is None


def test_a_product_that_overflows_is_no_solution():
    assert solve([2**32, 2**32], 0).expression == "4294967296 - 4294967296"
    assert solve([2**32, 2**32 + 1], 2**32) is None
    assert solve([0, 4], 2**30) is None  # 4 * 2**30 is 0 in 32 bits
    assert solve([2, 3], 10**40) is None


def test_a_mixed_batch_keeps_its_order():
    puzzles = [Puzzle((10**20, 1), 10**20 + 1), Puzzle((1, 1), 7), Puzzle((8, 3, 4), 20), Puzzle((2, 3), 6)] * 3000
    expected = Counter({(puzzle, solve(*puzzle)): 3000 for puzzle in set(puzzles)})
    assert Counter(zip(puzzles, solve_all(puzzles), strict=True)) == expected


def test_the_number_of_well_formed_expressions():
    assert [count_expressions(size) for size in (1, 2, 3, 4)] == [
        len(list(oracle.iter_expressions(range(size)))) for size in (1, 2, 3, 4)
    ]


def test_equal_numbers_give_a_pattern_for_each_order():
    assert find_solving_patterns([Puzzle((2, 9, 2), 9)])[0] >= {"c + b - a", "c + a - b", "c * b / a", "c * a / b"}


def test_the_longest_numbers_still_give_an_accepted_witness():
    numbers = [10**28 + step for step in (1, 7, 29, 131, 997, 4099)]
    a, b, c, d, e, f = numbers
    target = (a + b) * (c + d) * (e + f)
    assert is_accepted(solve(numbers, target).expression, numbers, target)


def test_solve_prints_only_the_expression(run_cli):
    assert run_cli("solve", 3, 3, 8, 8, "--target", 24) == (0, "8 / (3 - 8 / 3)\n", "")
    assert run_cli("solve", 3, 8, "--target", -5) == (0, "3 - 8\n", "")


def test_solve_exits_1_without_a_solution(run_cli):
    assert run_cli("solve", 1, 1, "--target", 5) == (1, "", "No expression makes 5 from 1, 1.\n")


@pytest.mark.parametrize(
    ("numbers", "cause"),
    [
        (range(7), "1 to 6 numbers"),
        ([3, -4], "-4 is negative"),
        ([10**100, 10**100], "175 digits"),
        (["2.5"], "integer"),
    ],
)
def test_solve_refuses_what_is_beyond_its_limits(run_cli, numbers, cause):
    status, stdout, stderr = run_cli("solve", *numbers, "--target", 1)
    assert (status, stdout) == (2, "")
    assert cause in stderr


def test_a_huge_target_takes_no_memory_for_its_digits():
    tracemalloc.start()
    solution = solve([2, 3, 5, 7, 11], -(10**4000))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (solution, peak_bytes < 5_000_000) == (None, True)
    assert solve([10**20, 10**20], 10**40) is not None
    assert solve([10**20, 1], 2 * 10**20 + 2) is None
