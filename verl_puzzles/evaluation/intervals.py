"""95% intervals whose unit is the problem, because the samples of one problem are not independent.

Both intervals add pseudo-observations at the two extremes before they estimate a variance. Without them, a sample in
which every problem behaves alike (nothing solved, nothing changed) would get an interval of zero width.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

SIGNIFICANCE = 0.05
MIN_P_VALUE = 1e-12
BORROWED_VARIANCE_FACTOR = 1.5  # a margin, because one seed cannot show that its side's variance equals the other's


def compute_proportion_interval(fractions: ArrayLike, weights: ArrayLike | None = None) -> tuple[float, float]:
    """Return an interval for the mean of `fractions` (a fraction from 0 to 1 for each problem), weighted by `weights`.

    This is the Clopper-Pearson interval at the effective sample size (Korn and Graubard), and exactly that interval
    when every fraction is 0 or 1. Wilson's is narrower, but covers only 93% at 2% of 200 problems.
    """
    values = np.asarray(fractions, dtype=float)
    weight = np.ones_like(values) if weights is None else np.asarray(weights, dtype=float)
    mean = float(np.average(values, weights=weight))
    problem_count = weight.sum() ** 2 / (weight**2).sum()  # Kish's effective sample size
    padded = np.append(values, [0.0, 1.0])
    padded_weight = np.append(weight**2 / (weight**2).sum() * problem_count, [2.0, 2.0])
    padded_mean = np.average(padded, weights=padded_weight)
    variance = np.average((padded - padded_mean) ** 2, weights=padded_weight)
    effective_size = float(problem_count * padded_mean * (1 - padded_mean) / variance)

    successes, failures = effective_size * mean, effective_size * (1 - mean)
    low = special.betaincinv(successes, failures + 1, SIGNIFICANCE / 2) if successes > 0 else 0.0
    high = special.betaincinv(successes + 1, failures, 1 - SIGNIFICANCE / 2) if failures > 0 else 1.0
    return float(low), float(high)


@dataclass(frozen=True)
class Difference:
    estimate: float
    low: float
    high: float
    p_value: float

    @property
    def direction(self) -> int:
        """1 for an increase and -1 for a decrease on which the interval and the test agree; otherwise 0."""
        return (self.low > 0) - (self.high < 0) if self.p_value < SIGNIFICANCE else 0


def compute_paired_difference(before: ArrayLike, after: ArrayLike, *, has_fixed_side: bool = False) -> Difference:
    """Return `after` minus `before`, as fractions for each problem. Each is (problems,) or (seeds, problems).

    One 0/1 outcome a side gives the Bonett-Price interval (with Student's t) and McNemar's exact test. Several
    seeds add the variance between them. A side with one seed borrows the other side's variance, unless
    `has_fixed_side` says that it is an untrained model.
    """
    sides = [np.atleast_2d(np.asarray(side, dtype=float)) for side in (before, after)]
    changes = sides[1].mean(axis=0) - sides[0].mean(axis=0)
    padded = np.append(changes, [-1.0, 1.0])
    center = float(padded.mean())
    components = [(float(padded.var()) / len(padded), max(len(changes) - 1, 1))]
    seed_means = [side.mean(axis=1) for side in sides if len(side) > 1]
    borrowed = BORROWED_VARIANCE_FACTOR if len(seed_means) == 1 and not has_fixed_side else 0
    components += [(float(means.var(ddof=1)) * (1 / len(means) + borrowed), len(means) - 1) for means in seed_means]

    if seed_means:
        p_value = _compute_p_value(components, abs(center))
    elif all(np.isin(side, (0, 1)).all() for side in sides):
        gained, lost = int((changes > 0).sum()), int((changes < 0).sum())
        p_value = 2 * special.bdtr(min(gained, lost), gained + lost, 0.5)
    else:
        ((variance, degrees),) = components
        p_value = 2 * special.stdtr(degrees, -abs(center) / math.sqrt(variance))
    half_width = _compute_half_width(components, SIGNIFICANCE)
    return Difference(
        estimate=float(changes.mean()),
        low=max(-1.0, center - half_width),
        high=min(1.0, center + half_width),
        p_value=min(1.0, float(p_value)),
    )


def compute_score_difference(before: np.ndarray, after: np.ndarray, *, has_fixed_side: bool = False) -> Difference:
    """Return `compute_paired_difference` for scores of any scale, whose observed range takes the place of 0 to 1."""
    low = min(before.min(), after.min())
    scale = float(max(before.max(), after.max()) - low) or 1.0
    scaled = compute_paired_difference((before - low) / scale, (after - low) / scale, has_fixed_side=has_fixed_side)
    return Difference(scaled.estimate * scale, scaled.low * scale, scaled.high * scale, scaled.p_value)


def _compute_half_width(components: list[tuple[float, int]], significance: float) -> float:
    """Banerjee's interval for a sum of (variance, degrees of freedom) components, each with its own t quantile.

    Satterthwaite's pooled degrees of freedom give too many false positives when a few seeds agree by chance.
    """
    return math.sqrt(
        sum(variance * special.stdtrit(degrees, significance / 2) ** 2 for variance, degrees in components)
    )


def _compute_p_value(components: list[tuple[float, int]], half_width: float) -> float:
    """The p-value: the significance level at which the interval has this `half_width`."""
    from scipy.optimize import brentq  # slow to import, and only needed with several seeds

    def compute_excess(significance: float) -> float:
        return _compute_half_width(components, significance) - half_width

    if compute_excess(1.0) >= 0:
        return 1.0
    return MIN_P_VALUE if compute_excess(MIN_P_VALUE) <= 0 else float(brentq(compute_excess, MIN_P_VALUE, 1.0))
