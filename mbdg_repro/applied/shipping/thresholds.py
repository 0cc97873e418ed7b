"""Choosing, for two classes, the probability above which the answer is the positive one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

SMOOTHING = 0.25
"""In standard deviations of the log-odds. Without it, a few images would decide the threshold."""
MOST_LOG_ODDS = 15.0
Array = NDArray[Any]


def choose_threshold(
    log_odds: Array, is_positive: Array, domains: Array, sensitivity: float | None = None
) -> float:
    """For the best balanced accuracy, or else the highest that reaches `sensitivity`.

    Each domain counts the same, however many images it has.
    """
    weights = np.zeros(len(log_odds))
    for side in (is_positive, ~is_positive):
        _, places, counts = np.unique(domains[side], return_inverse=True, return_counts=True)
        weights[side] = 1 / (len(counts) * counts[places])
    if sensitivity is None:
        cut = _most_accurate(log_odds, np.where(is_positive, weights, -weights))
    else:
        cut = _sensitive_enough(log_odds[is_positive], weights[is_positive], sensitivity)
    return float(expit(np.clip(cut, -MOST_LOG_ODDS, MOST_LOG_ODDS)))


def _most_accurate(log_odds: Array, signed_weights: Array) -> float:
    width = SMOOTHING * log_odds.std() + 1e-9
    cuts = np.linspace(log_odds.min(), log_odds.max(), 201)
    gains = [signed_weights @ expit((log_odds - cut) / width) for cut in cuts]
    return float(cuts[np.argmax(gains)])


def _sensitive_enough(log_odds: Array, weights: Array, sensitivity: float) -> float:
    order = np.argsort(-log_odds)
    last = np.searchsorted(weights[order].cumsum(), sensitivity - 1e-9)
    return float(log_odds[order[last]]) - 1e-3
