"""Two measurements: the A-distance between domains, and how much a G recolours and reshapes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import Tensor

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.seeding import seeded
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.predictor import apply_to
from mbdg_repro.experiments.runs.run import Run

IMAGES = 1000


@dataclass(frozen=True)
class ADistance:
    mean: float
    """Near 0 if the samples cannot be told apart, and 2 if they always can. Not clipped."""
    deviation: float
    """The standard deviation over the folds."""
    samples: int
    """The number taken from each side."""


def a_distance(
    source: ArrayLike, target: ArrayLike, *, folds: int = 5, samples: int = 1000, seed: int = 0
) -> ADistance:
    """2(1 − 2σ), where σ is the error on held-out folds of an RBF SVM that tells two sets apart.

    Both (N, features) sets are cut at random to one size, so that guessing gives σ = 1/2.
    Features are standardised within each training fold.
    """
    sides = [np.asarray(side, dtype=np.float64) for side in (source, target)]
    if any(side.ndim != 2 for side in sides) or sides[0].shape[1] != sides[1].shape[1]:
        shapes = " and ".join(str(side.shape) for side in sides)
        raise InputError(f"A-distance needs two (N, features) arrays of one width, not {shapes}.")
    if not all(np.isfinite(side).all() for side in sides):
        raise InputError("A-distance needs finite features, but some are NaN or infinite.")
    count = min(samples, *map(len, sides))
    if not 2 <= folds <= count:
        raise InputError(
            f"A-distance needs 2 or more folds and a sample for each from both sides. "
            f"Got {folds} folds and {count} samples."
        )
    draws = np.random.default_rng(seed)
    features = np.concatenate([draws.permutation(side)[:count] for side in sides])
    accuracies = cross_val_score(
        make_pipeline(StandardScaler(), SVC(kernel="rbf")),
        features,
        np.repeat([0, 1], count),
        cv=StratifiedKFold(folds, shuffle=True, random_state=seed),
    )
    distances = 2 * (1 - 2 * (1 - accuracies))
    return ADistance(float(distances.mean()), float(distances.std(ddof=1)), count)


def a_distances(runs: Sequence[Run], data: Benchmark, device: str) -> pd.DataFrame:
    """A row for each run, which holds out one domain: its name and its A-distance."""
    rows = []
    for run in runs:
        features = source_and_target_features(run, data, device)
        measured = a_distance(*features, seed=run.record.spec.trial)
        rows.append((run.record.spec.key, measured.mean, measured.deviation))
    return pd.DataFrame(rows, columns=["run", "distance", "fold_deviation"])


def source_and_target_features(
    run: Run, data: Benchmark, device: str = "cpu", per_domain: int = 1000
) -> tuple[torch.Tensor, torch.Tensor]:
    """The features of validation images: of the training domains, and of the held-out ones.

    Training images would differ from the target merely by having been trained on.
    """
    spec = run.record.spec
    if not spec.held_out:
        raise InputError(f"{spec.key} holds out no domain, so it has no target to compare with.")
    model = run.model(device)

    def features(names: tuple[str, ...]) -> torch.Tensor:
        splits = [data.domain(n, spec.trial, spec.pixels).validation[:per_domain] for n in names]
        featurizer = model.classifier.featurizer
        return torch.cat([apply_to(featurizer, split, model.device) for split in splits if split])

    return features(model.task.sources), features(spec.held_out)


@dataclass(frozen=True)
class Change:
    recoloured: float
    """The share of images whose brightest channel changed. A perfect G gives a half."""
    red: float
    """The share of G's images that are red. A G that paints all alike also recolours a half."""
    shape_error: float
    """The mean absolute change of a pixel, summed over its channels."""
    between_images: float
    """For scale: the same between each real image and its neighbour."""


def change_between(real: Tensor, restyled: Tensor) -> Change:
    before, after = (images.sum(dim=(2, 3)).argmax(dim=1) for images in (real, restyled))
    shape = real.sum(dim=1)
    return Change(
        recoloured=(before != after).double().mean().item(),
        red=(after == 0).double().mean().item(),
        shape_error=(restyled.sum(dim=1) - shape).abs().mean().item(),
        between_images=(shape.roll(1, 0) - shape).abs().mean().item(),
    )


def change_by(generator: Run, data: Benchmark, pixels: int | None = None) -> Change:
    """How much G changes validation images of a domain it has seen, by default at its own size."""
    spec = generator.record.spec
    transformation = generator.transformation()
    domain = data.domain(next(iter(generator.record.seen)), spec.trial, pixels or spec.pixels)
    real = domain.validation[:IMAGES].images()
    with seeded(spec.trial, "scores"):
        return change_between(real, transformation.sample(real))
