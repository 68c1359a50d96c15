"""Confidence intervals on a probability or a bounded mean, and the verdict that an interval supports."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, logsumexp, xlogy

Verdict = Literal["certified", "refuted", "undecided"]
IntervalMethod = Literal["clopper_pearson", "hoeffding"]

_BET_FRACTIONS = 0.5 ** np.arange(10)
_BISECTION_STEPS = 30


def compute_hoeffding_interval(successes: ArrayLike, num_trials: int, delta: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the two-sided Hoeffding bounds at confidence `1 - delta`, each with the shape of `successes`."""
    mean, half_width = np.asarray(successes) / num_trials, math.sqrt(math.log(2 / delta) / (2 * num_trials))
    return np.maximum(mean - half_width, 0.0), np.minimum(mean + half_width, 1.0)


def compute_lower_bound(successes: ArrayLike, num_trials: int, delta: float) -> np.ndarray:
    """Return the one-sided Clopper-Pearson lower bound at confidence `1 - delta`, with the shape of `successes`."""
    successes = np.asarray(successes, float)
    return np.where(successes > 0, betaincinv(np.maximum(successes, 1), num_trials - successes + 1, delta), 0.0)


def compute_upper_bound(successes: ArrayLike, num_trials: int, delta: float) -> np.ndarray:
    """Return the one-sided Clopper-Pearson upper bound at confidence `1 - delta`, with the shape of `successes`."""
    return 1 - compute_lower_bound(num_trials - np.asarray(successes), num_trials, delta)


def compute_gain_lower_bound(gained_count: int, lost_count: int, num_pairs: int, delta: float) -> float:
    """Return a lower bound at confidence `1 - 2 * delta` on a difference of probabilities, from paired trials."""
    return float(
        compute_lower_bound(gained_count, num_pairs, delta) - compute_upper_bound(lost_count, num_pairs, delta)
    )


def compute_mean_upper_bound(samples: ArrayLike, delta: float) -> float:
    """Return an upper bound at confidence `1 - delta` on the expectation of independent `samples` in [0, 1].

    It is a betting bound (Waudby-Smith and Ramdas, 2024), which narrows with the variance. At the true mean `m`, the
    product of `1 - b + b * (1 - x) / (1 - m)` over the samples `x` has expectation 1 for every fraction `b`, and so
    has a mixture over `b`. It increases with `m`, so Markov's inequality excludes each `m` at which it is `1 / delta`.
    """
    values, counts = np.unique(samples, return_counts=True)
    bets, low, high = _BET_FRACTIONS[:, None], 0.0, 1.0
    for _ in range(_BISECTION_STEPS):
        mean = (low + high) / 2
        log_products = xlogy(counts, 1 - bets + bets * (1 - values) / (1 - mean)).sum(axis=1)
        is_excluded = logsumexp(log_products, b=_BET_FRACTIONS / _BET_FRACTIONS.sum()) >= -math.log(delta)
        low, high = (low, mean) if is_excluded else (mean, high)
    return high


def compute_clopper_pearson_interval(
    successes: ArrayLike, num_trials: int, delta: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two-sided Clopper-Pearson bounds at confidence `1 - delta`, each with the shape of `successes`."""
    return compute_lower_bound(successes, num_trials, delta / 2), compute_upper_bound(successes, num_trials, delta / 2)


INTERVAL_FUNCTIONS = {"clopper_pearson": compute_clopper_pearson_interval, "hoeffding": compute_hoeffding_interval}
"""The two-sided interval of each `IntervalMethod`."""


def decide_at_least(low: float, high: float, threshold: float, strict: bool = False) -> Verdict:
    """Decide the claim that a value in [low, high] is at least `threshold`, or above it if `strict`."""
    if low > threshold or (low == threshold and not strict):
        return "certified"
    if high < threshold or (high == threshold and strict):
        return "refuted"
    return "undecided"


def decide_at_most(low: float, high: float, threshold: float) -> Verdict:
    """Decide the claim that a value in [low, high] is at most `threshold`."""
    return decide_at_least(-high, -low, -threshold)
