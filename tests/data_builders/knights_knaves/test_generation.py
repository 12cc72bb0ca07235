import json
import sys
from collections import Counter
from itertools import pairwise, product

import pytest

from data_builders.errors import UserError
from data_builders.knights_knaves import generator
from data_builders.knights_knaves.cells import Cell, compute_capacity, compute_quotas, iter_row_cells, list_cells
from data_builders.knights_knaves.generator import create_record, generate_puzzle, import_library_module
from data_builders.knights_knaves.statements import find_unique_solution

SIZES = range(3, 13)
GRID = [cell for size in SIZES for cell in list_cells(size)]
stock = import_library_module()


def assert_equals_stock(cell, cell_seed, index):
    item = stock.KnightsKnavesDataset(stock.KnightsKnavesConfig(*cell, seed=cell_seed))[index]
    record = create_record(generate_puzzle(cell, cell_seed, index))
    expected = {"id": record.id, "question": item["question"], "answer": item["answer"], **item["metadata"]}
    assert json.loads(record.ground_truth) == json.loads(json.dumps(expected))


@pytest.fixture
def fast_stock_solver(monkeypatch):
    """The stock sampler and formatter, without the solver that takes 99% of their time."""

    def find_solutions(statements):
        return list(filter(None, [find_unique_solution(statements)]))

    monkeypatch.setattr(stock.KnightsKnavesDataset, "find_solution", staticmethod(find_solutions))


def test_the_grid_has_79_cells_with_far_apart_seeds():
    assert len(set(GRID)) == 79
    seeds = sorted(cell.get_seed(build_seed) for cell in GRID for build_seed in (0, 1, 2))
    assert min(b - a for a, b in pairwise(seeds)) > 10**7
    assert seeds[-1] < 2**53


# The stock solver takes up to seconds on a large cell. The next test covers those cells without it.
@pytest.mark.parametrize(
    "cell",
    [pytest.param(cell, marks=[pytest.mark.full] * (cell.n_people > 8 and cell[1:] != (2, 2))) for cell in GRID],
    ids=str,
)
def test_every_cell_equals_unmodified_reasoning_gym(cell):
    assert_equals_stock(cell, cell.get_seed(0), 0)


@pytest.mark.parametrize("size", [2, *SIZES, 13, 17, 20])
def test_more_items_equal_the_stock_sampler_and_formatter(size, fast_stock_solver):
    indices = (1, 2, 3, 77, 12345) if size < 17 else (1,)
    for cell, index in product(list_cells(size), indices):
        assert_equals_stock(cell, cell.get_seed(5), index)


@pytest.mark.parametrize("seed", [51589, 124586, 2424954, 3047683])
def test_a_word_that_numpy_discards_is_handled(seed, fast_stock_solver):
    """Each of these rare streams has an early word that NumPy rejects when it samples an integer below 6."""
    cell = Cell(12, 5, 4)
    with pytest.raises(generator._RejectedWordError):
        generator._create_fast_sampler(cell)(seed)
    [problem] = stock.KKProblemSampler(seed, *cell).sample_valid_problems(1)
    assert generator.sample_puzzle(cell, seed) == (problem["statements"], problem["solution"])


def test_the_solver_agrees_with_the_stock_one_on_any_number_of_solutions():
    found = Counter()
    for n_people in (2, 3, 4, 5):
        source = stock.KKProblemSampler(n_people, n_people, 3, 3)
        for _ in range(80):
            statements = source.sample()
            solutions = stock.KnightsKnavesDataset.find_solution(statements)
            found[min(len(solutions), 2)] += 1
            assert find_unique_solution(statements) == (solutions[0] if len(solutions) == 1 else None)
    assert min(found[0], found[1], found[2]) > 30


def test_the_smallest_cell_holds_975_puzzles():
    cell = Cell(2, 2, 3)
    assert compute_capacity(cell) == len({generator.sample_puzzle(cell, seed)[0] for seed in range(30_000)}) == 975


@pytest.mark.parametrize("rows", [1, 7, 100, 1001])
def test_rows_are_split_evenly_over_each_sizes_cells(rows):
    quotas = compute_quotas(SIZES, rows)
    assert Counter(iter_row_cells(SIZES, rows, seed=1)) == Counter(quotas)
    for size in SIZES:
        counts = [quotas[cell] for cell in list_cells(size)]
        assert sum(counts) == rows
        assert max(counts) - min(counts) <= 1


def test_unshuffled_batches_and_strides_see_every_size():
    order = list(iter_row_cells(SIZES, 300, seed=1))
    for start in range(len(order) - 20):
        window = order[start : start + 20]
        assert {cell.n_people for cell in window} == set(SIZES)
        assert {2, 3, 4} <= {cell.depth_constraint for cell in window}
    assert {cell.n_people for cell in order[::10]} == set(SIZES)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(UserError, match=r"verl-puzzles\[knights-knaves\]"):
        import_library_module.__wrapped__()
