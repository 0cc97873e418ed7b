"""Choosing a model and its threshold, by scores on domains that it did not train on.

If a single model beats the ensemble beyond noise, the simplest one within a standard error of the
best is taken. Each fold scores the ensemble with weights from the other folds. The bar against luck
rises with the number of candidates, and a group of one class counts as one image.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, softmax

TEMPERATURE = 0.03
"""A candidate that scores this much less than another has 1 / e of its weight."""
LEAST_SHARE = 0.1
"""A member with less would add its size and its time, and hardly change an answer."""
FALSE_ALARMS = 0.05
"""How often candidates that only guess may be taken for better than chance."""
SMOOTHING = 0.25
"""In standard deviations of the log-odds. Without it, a few images would decide the threshold."""
MOST_LOG_ODDS = 15.0
Array = NDArray[Any]


@dataclass(frozen=True)
class Recommendation:
    best: int
    """The candidate with the highest mean."""
    chosen: int | None
    """None if no candidate is better than chance."""
    noise: list[float]
    """For each candidate: the standard error of its mean gap to the best."""
    within_noise: list[bool]
    needed: float
    """A mean that is no higher than this could be luck."""


def recommend(
    scores: NDArray[Any], sizes: NDArray[Any], chance: float = 0.0, favourite: int = 0
) -> Recommendation:
    """The one-standard-error rule (Breiman et al., 1984): the first choice that is near the best.

    Args:
        scores: (candidates, domains), from the simplest candidate on.
        sizes: for each domain, the number of independent images that its scores are worth.
        chance: what one answer to every image scores. A choice is above `beyond_luck`.
        favourite: the candidate that comes before all the others, such as their ensemble.

    A gap's standard error is that of its values over the domains. A few domains can agree by
    chance, so it is never taken for less than what the numbers of images alone give.
    """
    means = scores.mean(axis=1)
    best = int(means.argmax())
    domains = scores.shape[1]
    gaps = scores[best] - scores
    of_domains = gaps.std(axis=1, ddof=1) / np.sqrt(domains)
    variances = scores * (1 - scores) / sizes
    of_images = np.sqrt((variances + variances[best]).sum(axis=1)) / domains
    noise = np.maximum(of_domains, of_images)
    within = gaps.mean(axis=1) <= noise
    # Two folds each train on what the other scores, so their luck is shared, and counts twice.
    needed = beyond_luck(chance, sizes / 2, FALSE_ALARMS / len(scores))
    has_learned = means > needed
    order = [favourite, *range(len(scores))]
    chosen = next((place for place in order if within[place] and has_learned[place]), None)
    return Recommendation(best, chosen, noise.tolist(), within.tolist(), needed)


def beyond_luck(chance: float, sizes: NDArray[Any], how_often: float = FALSE_ALARMS) -> float:
    """The mean score over some domains that guessing passes only `how_often`.

    `sizes` are the domains' numbers of independent images.
    """
    error = np.sqrt((chance * (1 - chance) / sizes).sum()) / len(sizes)
    return float(chance + error * NormalDist().inv_cdf(1 - how_often))


def ensemble_shares(means: NDArray[Any]) -> NDArray[Any]:
    """Each candidate's weight, from its mean score. The best two are always members."""
    shares = softmax(means / TEMPERATURE)
    is_member = shares >= LEAST_SHARE
    is_member[np.argsort(-means, kind="stable")[:2]] = True
    shares = np.where(is_member, np.maximum(shares, LEAST_SHARE), 0)
    return (shares / shares.sum()).round(2)


def choose_threshold(
    log_odds: Array, is_positive: Array, domains: Array, sensitivity: float | None = None
) -> float:
    """The threshold with the best balanced accuracy, or the highest that reaches `sensitivity`.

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
