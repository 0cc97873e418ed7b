"""Choosing among candidates by their scores on domains that they did not train on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

TEMPERATURE = 0.03
"""A candidate that scores this much less than another has 1 / e of its weight."""
LEAST_SHARE = 0.1
"""A member with less would add its size and its time, and hardly change an answer."""


@dataclass(frozen=True)
class Recommendation:
    best: int
    """The candidate with the highest mean."""
    chosen: int | None
    """None if no candidate is better than chance."""
    noise: list[float]
    """For each candidate: the standard error of its mean gap to the best."""
    within_noise: list[bool]


def recommend(
    scores: NDArray[Any], errors: NDArray[Any], chance: float = 0.0, favourite: int = 0
) -> Recommendation:
    """The one-standard-error rule (Breiman et al., 1984): the first choice that is near the best.

    Args:
        scores: (candidates, domains), from the simplest candidate on.
        errors: the standard error of each score, from its number of images.
        chance: what one answer to every image scores. A choice is two errors above that.
        favourite: the candidate that comes before all the others, such as their ensemble.

    A gap's standard error is that of its values over the domains. A few domains can agree by
    chance, so it is never taken for less than what the numbers of images alone give.
    """
    means = scores.mean(axis=1)
    best = int(means.argmax())
    domains = scores.shape[1]
    gaps = scores[best] - scores
    of_domains = gaps.std(axis=1, ddof=1) / np.sqrt(domains)
    of_images = np.sqrt((errors**2 + errors[best] ** 2).sum(axis=1)) / domains
    noise = np.maximum(of_domains, of_images)
    within = gaps.mean(axis=1) <= noise
    has_learned = means - 2 * np.sqrt((errors**2).sum(axis=1)) / domains > chance
    order = [favourite, *range(len(scores))]
    chosen = next((place for place in order if within[place] and has_learned[place]), None)
    return Recommendation(best, chosen, noise.tolist(), within.tolist())


def ensemble_shares(means: NDArray[Any]) -> NDArray[Any]:
    """Each candidate's weight, from its mean score. The best two are always members."""
    shares = softmax(means / TEMPERATURE)
    is_member = shares >= LEAST_SHARE
    is_member[np.argsort(-means, kind="stable")[:2]] = True
    shares = np.where(is_member, np.maximum(shares, LEAST_SHARE), 0)
    return (shares / shares.sum()).round(2)
