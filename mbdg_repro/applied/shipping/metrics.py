"""Accuracy, recall, AUROC, sensitivity and specificity, with 95% intervals that respect groups."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq

from mbdg_repro.core.errors import InputError, require_choice

RESAMPLES = 400
INTERVALS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "auroc": "auroc",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
}
"""Each score, and how the names of its interval's ends begin."""
Array = NDArray[Any]
Z = NormalDist().inv_cdf(0.975)
COLUMNS = [
    *("images", "accuracy", "accuracy_low", "accuracy_high"),
    *("balanced_accuracy", "balanced_low", "balanced_high", "recall", "confusion"),
]


def positive_class(classes: Sequence[str], asked: str | None = None) -> int | None:
    """The position of the class that is looked for, of two. Only the user can say which."""
    if asked is None:
        return None
    if len(classes) != 2:
        raise InputError(f"A positive class needs two classes, and there are {len(classes)}.")
    require_choice("positive class", asked, classes)
    return list(classes).index(asked)


def all_scores(
    labels: Array,
    logits: Array,
    classes: Sequence[str],
    positive: int | None = None,
    groups: Array | None = None,
) -> dict[str, Any]:
    """Every score, with its interval. A score that the images cannot give is NaN.

    With `groups`, each interval is widened to cover that of resampling whole groups. The AUROC's
    is always.
    """
    answers = logits.argmax(axis=1)
    size = len(classes)
    confusion = np.bincount(size * labels + answers, minlength=size**2).reshape(size, size)
    scores = scores_of(confusion, classes)
    units = np.arange(len(labels)) if groups is None else groups
    counts = _resampled(units)
    areas = _areas(labels, logits, counts)
    scores |= _auroc(areas[:, 0], labels, units)
    of_resamples = _weighted_scores(labels, logits, counts, positive)
    of_resamples["auroc"] = _mean_of_known(areas)
    if positive is not None:
        scores["positive"] = classes[positive]
        scores |= _with_interval("sensitivity", confusion, positive)
        scores |= _with_interval("specificity", confusion, 1 - positive)
    for name, values in of_resamples.items():
        if name == "auroc" or groups is not None:
            scores |= _widened(scores, INTERVALS[name], values[1:])
    scores["groups"] = None if groups is None else len(np.unique(groups))
    return scores


def design_effect(labels: Array, groups: Array, balanced: bool = True) -> float:
    """How many times more a score varies if a model guesses once a group, and not once an image.

    Fifty images of one patient and one class are worth one. A group that has its classes evenly
    loses nothing, since a guess for all of it is as often right as wrong.
    """
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    weights = 1 / counts[classes] if balanced else np.ones(len(labels))
    _, places = np.unique(groups, return_inverse=True)
    size = max(2, len(counts))
    by_guess = np.zeros((places.max() + 1, size))
    np.add.at(by_guess, (places, classes), weights)
    of_images = np.square(weights).sum() * (size - 1) / size**2
    return max(1.0, float(by_guess.var(axis=1).sum() / of_images))


def effective_images(labels: Array, groups: Array, balanced: bool = True) -> float:
    """The number of independent images whose plain accuracy would be as sure as this score."""
    _, counts = np.unique(labels, return_counts=True)
    images = len(counts) ** 2 / (1 / counts).sum() if balanced else len(labels)
    return float(images / design_effect(labels, groups, balanced))


def _auroc(areas: Array, labels: Array, groups: Array) -> dict[str, float]:
    """The mean of each class's area against the rest. Their intervals are added in squares."""
    known = np.flatnonzero(~np.isnan(areas))
    if not len(known):
        return dict.fromkeys(["auroc", "auroc_low", "auroc_high"], np.nan)
    known = known[:1] if len(areas) == 2 else known  # Two classes have one area.
    reaches = []
    for label in known:
        is_it = labels == label
        sizes = np.bincount(is_it) / design_effect(is_it, groups)
        reaches.append([_reach(areas[label], *sizes), _reach(1 - areas[label], *sizes)])
    below, above = np.linalg.norm(reaches, axis=0) / len(known)
    mean = areas[known].mean()
    ends = {"auroc": mean, "auroc_low": mean - below, "auroc_high": mean + above}
    return {name: float(value) for name, value in ends.items()}


def _reach(area: float, first: float, second: float) -> float:
    """How far below `area` its interval ends, with these numbers of images on the two sides.

    As in Wilson's interval, the variance is that at the end, so a perfect score has one too. That
    variance is Hanley and McNeil's, in Newcombe's symmetric form (2006).
    """

    def beyond(end: float) -> float:
        shared = ((first + second) / 2 - 1) * ((1 - end) / (2 - end) + end / (1 + end))
        return area - end - Z * np.sqrt(end * (1 - end) * (1 + shared) / (first * second))

    top = min(area, 1 - 1e-12)
    return area - brentq(beyond, 0, top) if area > 0 and beyond(top) < 0 else 0.0


def _with_interval(name: str, confusion: Array, label: int) -> dict[str, float]:
    hits = confusion[label, label]
    count = confusion[label].sum()
    values = [hits / count, *wilson(hits, count)] if count else [np.nan] * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), map(float, values), strict=True))


def _widened(scores: dict[str, Any], name: str, values: Array) -> dict[str, float]:
    known = values[~np.isnan(values)]
    low, high = np.quantile(known, [0.025, 0.975]) if len(known) else (np.nan, np.nan)
    return {
        f"{name}_low": float(np.fmin(low, scores.get(f"{name}_low", np.nan))),
        f"{name}_high": float(np.fmax(high, scores.get(f"{name}_high", np.nan))),
    }


def _resampled(groups: Array) -> Array:
    """(1 + RESAMPLES, N): how often each image counts. The first row is the data as it is."""
    names, places = np.unique(groups, return_inverse=True)
    evenly = np.full(len(names), 1 / len(names))
    drawn = np.random.default_rng(0).multinomial(len(names), evenly, RESAMPLES)
    return np.vstack([np.ones(len(names)), drawn]).astype(np.float32)[:, places]


def _weighted_scores(
    labels: Array, logits: Array, counts: Array, positive: int | None
) -> dict[str, Array]:
    hits = logits.argmax(axis=1) == labels
    recalls = np.full((logits.shape[1], len(counts)), np.nan)
    with np.errstate(invalid="ignore"):
        for label in np.unique(labels):
            is_it = labels == label
            recalls[label] = counts[:, is_it & hits].sum(axis=1) / counts[:, is_it].sum(axis=1)
    scores = {
        "accuracy": counts[:, hits].sum(axis=1) / counts.sum(axis=1),
        "balanced_accuracy": _mean_of_known(recalls),
    }
    if positive is not None:
        scores |= {"sensitivity": recalls[positive], "specificity": recalls[1 - positive]}
    return scores


@np.errstate(invalid="ignore")
def _areas(labels: Array, logits: Array, counts: Array) -> Array:
    """(classes, resamples). A class with no images, or with all of them, has NaN."""
    # Log-probabilities, which keep the order of answers that are all but certain.
    evidence = logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
    if logits.shape[1] == 2:  # The log-odds keep it at both ends.
        evidence = evidence - evidence[:, ::-1]
    areas = np.full((logits.shape[1], len(counts)), np.nan)
    for label in np.unique(labels):
        areas[label] = _area(evidence[:, label], labels == label, counts)
    return areas


def _area(evidence: Array, is_it: Array, counts: Array) -> Array:
    """The chance that an image of the class gets more evidence than another. A tie counts half."""
    order = np.argsort(evidence[~is_it])
    others = evidence[~is_it][order]
    up_to = np.pad(counts[:, ~is_it][:, order].cumsum(axis=1), [(0, 0), (1, 0)])
    below = up_to[:, np.searchsorted(others, evidence[is_it], "left")]
    not_above = up_to[:, np.searchsorted(others, evidence[is_it], "right")]
    wins = (counts[:, is_it] * (below + not_above) / 2).sum(axis=1, dtype=float)
    return wins / (counts[:, is_it].sum(axis=1, dtype=float) * up_to[:, -1])


@np.errstate(invalid="ignore")
def _mean_of_known(rows: Array) -> Array:
    return np.nansum(rows, axis=0) / (~np.isnan(rows)).sum(axis=0)


def wilson(hits: ArrayLike, count: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    """Wilson's interval of a share, which holds for few images and near 0 and 1."""
    k = np.asarray(hits)
    n = np.asarray(count)
    centre = k + Z**2 / 2
    reach = Z * np.sqrt(k * (n - k) / n + Z**2 / 4)
    return ((centre - reach) / (n + Z**2)).clip(0, 1), ((centre + reach) / (n + Z**2)).clip(0, 1)


def scores_of(confusion: NDArray[Any], classes: Sequence[str]) -> dict[str, Any]:
    """`confusion[i, j]` counts the images of class i that were called j. Gives `COLUMNS`.

    The balanced accuracy's interval adds those of the recalls in squares (Zou and Donner, 2008).
    """
    present = confusion.sum(axis=1) > 0
    hits = confusion.diagonal()[present]
    counts = confusion.sum(axis=1)[present]
    names = [name for name, has_images in zip(classes, present, strict=True) if has_images]
    recall = hits / counts
    below, above = (np.linalg.norm(end - recall) / len(names) for end in wilson(hits, counts))
    rows = (dict(zip(classes, row, strict=True)) for row in confusion[present].tolist())
    shares = [hits.sum() / counts.sum(), *wilson(hits.sum(), counts.sum())]
    shares += [recall.mean(), recall.mean() - below, recall.mean() + above]
    by_class = [dict(zip(names, values, strict=True)) for values in (recall.tolist(), rows)]
    return dict(zip(COLUMNS, [int(counts.sum()), *map(float, shares), *by_class], strict=True))
