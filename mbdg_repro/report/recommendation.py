"""Choosing among candidates by their scores on domains that they did not train on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Recommendation:
    best: int
    """The candidate with the highest mean."""
    chosen: int
    noise: list[float]
    """For each candidate: the standard error of its mean gap to the best."""
    within_noise: list[bool]


def recommend(scores: NDArray[Any], errors: NDArray[Any]) -> Recommendation:
    """The one-standard-error rule (Breiman et al., 1984): the simplest that is near the best.

    Args:
        scores: (candidates, domains), from the simplest candidate on.
        errors: the standard error of each score, from its number of images.

    A gap's standard error is that of its values over the domains. A few domains can agree by
    chance, so it is never taken for less than what the numbers of images alone give.
    """
    best = int(scores.mean(axis=1).argmax())
    domains = scores.shape[1]
    gaps = scores[best] - scores
    of_domains = gaps.std(axis=1, ddof=1) / np.sqrt(domains)
    of_images = np.sqrt((errors**2 + errors[best] ** 2).sum(axis=1)) / domains
    noise = np.maximum(of_domains, of_images)
    within = gaps.mean(axis=1) <= noise
    return Recommendation(best, int(within.argmax()), noise.tolist(), within.tolist())
