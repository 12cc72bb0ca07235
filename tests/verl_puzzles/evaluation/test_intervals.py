import numpy as np
import pytest
from scipy.stats import binomtest

from verl_puzzles.evaluation.intervals import compute_paired_difference, compute_proportion_interval

TRIALS = 600
MIN_COVERAGE = 0.925  # 95% less three standard errors of the simulation


@pytest.mark.parametrize(("correct_count", "problems"), [(0, 200), (1, 1), (3, 10), (44, 200), (200, 200)])
def test_one_sample_a_problem_gives_the_exact_interval(correct_count, problems):
    exact = binomtest(correct_count, problems).proportion_ci(method="exact")
    assert compute_proportion_interval([1] * correct_count + [0] * (problems - correct_count)) == pytest.approx(
        tuple(exact)
    )


def test_repeating_a_problems_answer_does_not_narrow_the_interval():
    fractions = [1, 0, 0, 0] * 10
    assert compute_proportion_interval(fractions, [64] * 40) == pytest.approx(compute_proportion_interval(fractions))


@pytest.mark.parametrize("problems", [30, 200])
@pytest.mark.parametrize("samples", [1, 16])
@pytest.mark.parametrize("mean", [0.02, 0.2, 0.5, 0.98])
@pytest.mark.parametrize(
    "concentration_parameter", [0.3, 100]
)  # low: a problem is nearly always solved or nearly never
def test_accuracy_intervals_cover(problems, samples, mean, concentration_parameter):
    rng = np.random.default_rng(0)
    probabilities = rng.beta(mean * concentration_parameter, (1 - mean) * concentration_parameter, (TRIALS, problems))
    low, high = np.transpose(
        [compute_proportion_interval(fractions) for fractions in rng.binomial(samples, probabilities) / samples]
    )
    assert np.mean((low <= mean) & (mean <= high)) >= MIN_COVERAGE
    assert np.mean(high - low) < 2.5 / np.sqrt(problems)  # a trivially wide interval would also cover


def test_intervals_of_a_fraction_of_some_samples_cover():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(TRIALS):
        well_formed = 1 + rng.binomial(15, rng.beta(0.3, 1, 100))
        low, high = compute_proportion_interval(
            rng.binomial(well_formed, rng.beta(0.3, 0.7, 100)) / well_formed, well_formed
        )
        covered.append(low <= 0.3 <= high)
    assert MIN_COVERAGE <= np.mean(covered) < 0.99


def test_greedy_pairs_get_mcnemars_exact_test():
    before, after = [0] * 12 + [1] * 3 + [1] * 85, [1] * 12 + [0] * 3 + [1] * 85
    difference = compute_paired_difference(before, after)
    assert difference.estimate == pytest.approx(0.09)
    assert difference.p_value == pytest.approx(binomtest(3, 15).pvalue)
    assert (difference.direction, compute_paired_difference(after, before).direction) == (1, -1)


def test_no_change_has_an_interval_of_nonzero_width():
    difference = compute_paired_difference([0] * 50, [0] * 50)
    assert difference.low < 0 < difference.high
    assert (difference.p_value, difference.direction) == (1, 0)


@pytest.mark.parametrize("problems", [30, 200])
@pytest.mark.parametrize("samples", [1, 8])
@pytest.mark.parametrize("gain", [0, 0.1])
@pytest.mark.parametrize(("seeds", "seed_deviation"), [(1, 0), (3, 0), (3, 0.04)])
def test_paired_intervals_cover(problems, samples, gain, seeds, seed_deviation):
    rng = np.random.default_rng(1)
    differences = []
    for _ in range(TRIALS):
        probabilities = 0.15 + 0.6 * rng.beta(0.3, 0.3, problems)
        before, after = (
            rng.binomial(samples, np.clip(probabilities + shift + rng.normal(0, seed_deviation, (seeds, 1)), 0, 1))
            / samples
            for shift in (0, gain)
        )
        differences.append(compute_paired_difference(before, after))
    assert np.mean([found.low <= gain <= found.high for found in differences]) >= MIN_COVERAGE
    claims = np.mean([found.direction != 0 for found in differences])
    if gain == 0:
        assert claims <= 1 - MIN_COVERAGE
    elif (problems, samples, seed_deviation) == (200, 8, 0):
        assert claims > 0.95


@pytest.mark.parametrize("seed_counts", [(1, 2), (1, 3), (5, 1), (2, 2), (2, 8), (3, 3)])
@pytest.mark.parametrize("variance_ratio", [1, 1.5])
def test_equal_methods_rarely_differ_with_any_seed_counts(seed_counts, variance_ratio):
    rng = np.random.default_rng(2)
    deviations = [0.08 * np.sqrt(variance_ratio if count == min(seed_counts) else 1) for count in seed_counts]
    directions = []
    for _ in range(TRIALS):
        sides = [
            rng.random((count, 300)) < rng.normal(0.5, deviation, (count, 1))
            for count, deviation in zip(seed_counts, deviations, strict=True)
        ]
        difference = compute_paired_difference(*sides)
        assert (difference.p_value < 0.05) == (not difference.low <= 0 <= difference.high)
        directions.append(difference.direction)
    assert np.count_nonzero(directions) / TRIALS <= 0.05


def test_an_untrained_model_borrows_no_seed_variance():
    base, trained = np.arange(500) < 150, [np.arange(500) < count for count in (230, 250, 270)]
    assert compute_paired_difference(base, trained).direction == 0
    assert compute_paired_difference(base, trained, has_fixed_side=True).direction == 1
