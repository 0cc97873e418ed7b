"""What a confusion matrix says: accuracies, each class's recall, and their 95% intervals."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Z = NormalDist().inv_cdf(0.975)
COLUMNS = [
    *("images", "accuracy", "accuracy_low", "accuracy_high"),
    *("balanced_accuracy", "balanced_low", "balanced_high", "recall", "confusion"),
]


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
