from itertools import product
from random import Random

import pytest

from data_builders.knights_knaves.cells import Cell, list_cells
from data_builders.knights_knaves.generator import sample_puzzle
from data_builders.knights_knaves.isomorphism import IsomorphSet, compute_canonical_form
from data_builders.knights_knaves.statements import encode_json
from tests.data_builders.knights_knaves.puzzles import compute_brute_force_form, shuffle_puzzle


def create_claim(person):
    return "telling-truth", person


def create_cycles(*lengths):
    """Each person calls the next in their cycle truthful, so no neighbor count distinguishes two people."""
    statements = []
    for length in lengths:
        first = len(statements)
        statements += [create_claim(first + (index + 1) % length) for index in range(length)]
    return statements


def assert_same_classes_as_brute_force(puzzles):
    pairs = {(compute_canonical_form(puzzle), compute_brute_force_form(puzzle)) for puzzle in puzzles}
    ours, theirs = map(set, zip(*pairs, strict=True))
    assert len(ours) == len(theirs) == len(pairs)
    assert 1 < len(pairs) < len(set(puzzles)), "the sample must hold isomorphs and non-isomorphs"


@pytest.mark.parametrize("cell", [Cell(2, 2, 3), Cell(2, 3, 2), Cell(3, 2, 3), Cell(4, 2, 3)], ids=str)
def test_generated_puzzles_fall_into_brute_forces_classes(cell):
    puzzles = [sample_puzzle(cell, seed)[0] for seed in range(4000 // cell.n_people)]
    assert_same_classes_as_brute_force(puzzles + [shuffle_puzzle(puzzle, Random(1)) for puzzle in puzzles[:100]])


def test_every_puzzle_of_four_plain_claims():
    claims = list(product(("telling-truth", "lying"), range(4)))
    assert_same_classes_as_brute_force(list(product(claims, repeat=4)))


@pytest.mark.parametrize("operator", ["and", "->"])
def test_regular_puzzles_where_refinement_alone_decides_nothing(operator):
    rng = Random(0)

    def create_regular_puzzle():
        neighbors = zip(rng.sample(range(5), 5), rng.sample(range(5), 5), strict=True)
        return tuple((operator, create_claim(left), create_claim(right)) for left, right in neighbors)

    assert_same_classes_as_brute_force([create_regular_puzzle() for _ in range(150)])


@pytest.mark.parametrize("cell", list_cells(12), ids=str)
def test_shuffled_copies_of_large_puzzles_match_and_nothing_else_does(cell):
    rng = Random(0)
    puzzles = [sample_puzzle(cell, seed)[0] for seed in range(40)]
    held_out = IsomorphSet()
    for puzzle in puzzles[:20]:
        held_out.add(encode_json(puzzle))
    copies = [shuffle_puzzle(puzzle, rng) for puzzle in puzzles]
    assert list(map(compute_canonical_form, copies)) == list(map(compute_canonical_form, puzzles))
    assert [encode_json(copy) in held_out for copy in copies] == [True] * 20 + [False] * 20


def test_highly_symmetric_puzzles_are_distinguished_without_trying_every_order():
    rng = Random(0)
    shapes = [(12,), (6, 6), (4, 4, 4), (3, 3, 6), (3, 4, 5), (2,) * 6, (1,) * 12, (2, 2, 2, 3, 3), (1,) * 20]
    puzzles = [create_cycles(*shape) for shape in shapes]
    puzzles.append([("and", *map(create_claim, range(12)))] * 12)
    chain = create_claim(0)
    for person in range(1, 12):
        chain = ("->", create_claim(person), chain)
    puzzles.append([chain] + [create_claim(0)] * 11)  # eleven people differ only in what is said about them
    forms = [compute_canonical_form(puzzle) for puzzle in puzzles]
    assert len(set(forms)) == len(puzzles)
    assert [compute_canonical_form(shuffle_puzzle(puzzle, rng)) for puzzle in puzzles] == forms


def test_equal_word_counts_are_not_enough():
    held_out = IsomorphSet()
    held_out.add(encode_json(create_cycles(6, 6)))
    assert encode_json(create_cycles(12)) not in held_out
    assert encode_json(shuffle_puzzle(create_cycles(6, 6), Random(0))) in held_out


@pytest.mark.parametrize(("operator", "same"), [("and", True), ("or", True), ("<=>", True), ("->", False)])
def test_only_implication_keeps_its_order(operator, same):
    forward, backward = ([(operator, create_claim(a), create_claim(b)), ("lying", 0)] for a, b in ((0, 1), (1, 0)))
    assert (compute_canonical_form(forward) == compute_canonical_form(backward)) is same
