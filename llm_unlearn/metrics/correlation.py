"""How well scores order rows: Spearman's correlation, and what makes one readable."""

import math
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
lazy from scipy import stats

Array = NDArray[np.float64]

RESAMPLES = 1000


def spearman(scores: Array, target: Array) -> Array:
    """Along the last axis, with ties at their mean rank. NaN where either side is constant."""
    x, y = (stats.rankdata(values, axis=-1) for values in (scores, target))
    x, y = x - x.mean(-1, keepdims=True), y - y.mean(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))


def p_value(score: Array, target: Array) -> float:
    """Two-sided, against no correlation."""
    return float(stats.spearmanr(score, target).pvalue)


def bootstrap(scores: Array, target: Array) -> Array:
    """(scores, resamples) correlations. All scores see the same resampled rows, so they pair."""
    rows, generator = len(target), np.random.default_rng(0)
    at_once = max(1, 2**20 // rows)
    parts = []
    for done in range(0, RESAMPLES, at_once):
        drawn = generator.integers(rows, size=(min(at_once, RESAMPLES - done), rows))
        parts.append(spearman(scores[:, drawn], target[drawn]))
    return np.concatenate(parts, axis=1)


def interval(resampled: Array) -> tuple[float, float]:
    """The 95% percentile interval, over the resamples in which a correlation is defined."""
    defined = resampled[~np.isnan(resampled)]
    low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (math.nan, math.nan)
    return float(low), float(high)


def top_precision(score: Array, target: Array, share: float = 0.1) -> float:
    """The part of the rows ranked in the top `share` that belong there. Ties count by chance."""
    top = math.ceil(share * len(target))

    def membership(values: Array) -> Array:
        edge = np.sort(values)[-top]
        above, tied = values > edge, values == edge
        return above + tied * (top - above.sum()) / tied.sum()

    return float(membership(score) @ membership(target) / top)


def seed_agreement(targets: Array) -> float:
    """The mean correlation between two of the (seeds, rows) `targets`."""
    pairs = [spearman(first, second) for first, second in combinations(targets, 2)]
    return float(np.mean(pairs)) if pairs else math.nan


def ceiling(agreement: float, seeds: int) -> float:
    """The best that a score blind to the seed can do against a mean of `seeds` runs.

    It is the root of that mean's reliability (Spearman-Brown): √(k r / (1 + (k − 1) r)).
    """
    if not agreement > 0:
        return math.nan
    return math.sqrt(seeds * agreement / (1 + (seeds - 1) * agreement))


def calibration(score: Array, target: Array) -> dict[str, float]:
    """For a score in the target's unit: the target's slope on it, its bias and its mean error."""
    return {
        "slope": float(stats.linregress(score, target).slope),
        "bias": float(np.mean(score - target)),
        "mean_error": float(np.mean(np.abs(score - target))),
    }
