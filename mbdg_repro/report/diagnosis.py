"""Scores that clinics report: AUROC, sensitivity and specificity, and intervals over groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.report.recall import scores_of, wilson

RESAMPLES = 400
NEGATIVE = {
    *("0", "false", "no", "none", "negative", "neg"),
    *("normal", "benign", "healthy", "control", "ok", "good", "background"),
}
"""Names of the class that a test is not looking for."""
INTERVALS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "auroc": "auroc",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
}
"""Each score, and how the names of its interval's ends begin."""
Array = NDArray[Any]


def positive_class(classes: Sequence[str], asked: str | None = None) -> int | None:
    """Of two classes: the one that is looked for. Without a telling name, it is the second."""
    if asked is None:
        return int(classes[1].casefold() not in NEGATIVE) if len(classes) == 2 else None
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
    """Those of the confusion matrix, and more. A score that the images cannot give is NaN.

    With `groups`, each interval is widened to cover that of resampling whole groups.
    """
    answers = logits.argmax(axis=1)
    size = len(classes)
    confusion = np.bincount(size * labels + answers, minlength=size**2).reshape(size, size)
    scores = scores_of(confusion, classes)
    counts = _resampled(np.arange(len(labels)) if groups is None else groups)
    of_resamples = _weighted_scores(labels, logits, counts, positive)
    scores["auroc"] = float(of_resamples["auroc"][0])
    if positive is not None:
        scores["positive"] = classes[positive]
        scores |= _with_interval("sensitivity", confusion, positive)
        scores |= _with_interval("specificity", confusion, 1 - positive)
    for name, values in of_resamples.items():
        if name == "auroc" or groups is not None:
            scores |= _widened(scores, INTERVALS[name], values[1:])
    scores["groups"] = None if groups is None else len(np.unique(groups))
    return scores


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
    # Log-probabilities, which keep the order of answers that are all but certain.
    evidence = logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
    recalls = np.full((logits.shape[1], len(counts)), np.nan)
    areas = recalls.copy()
    with np.errstate(invalid="ignore"):
        for label in np.unique(labels):
            is_it = labels == label
            recalls[label] = counts[:, is_it & hits].sum(axis=1) / counts[:, is_it].sum(axis=1)
            areas[label] = _area(evidence[:, label], is_it, counts)
        scores = {
            "accuracy": counts[:, hits].sum(axis=1) / counts.sum(axis=1),
            "balanced_accuracy": _mean_of_known(recalls),
            "auroc": _mean_of_known(areas),
        }
    if positive is not None:
        scores |= {"sensitivity": recalls[positive], "specificity": recalls[1 - positive]}
    return scores


def _area(evidence: Array, is_it: Array, counts: Array) -> Array:
    """The chance that an image of the class gets more evidence than another. A tie counts half."""
    order = np.argsort(evidence[~is_it])
    others = evidence[~is_it][order]
    up_to = np.pad(counts[:, ~is_it][:, order].cumsum(axis=1), [(0, 0), (1, 0)])
    below = up_to[:, np.searchsorted(others, evidence[is_it], "left")]
    not_above = up_to[:, np.searchsorted(others, evidence[is_it], "right")]
    wins = (counts[:, is_it] * (below + not_above) / 2).sum(axis=1, dtype=float)
    return wins / (counts[:, is_it].sum(axis=1, dtype=float) * up_to[:, -1])


def _mean_of_known(rows: Array) -> Array:
    return np.nansum(rows, axis=0) / (~np.isnan(rows)).sum(axis=0)
