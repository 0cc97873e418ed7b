"""Whether colour is part of the class, as for forest and river, or size, as for calf and cow."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mbdg_repro.core.seeding import seeded, stream
from mbdg_repro.core.transformations.colour import OPPONENTS, colour_statistics
from mbdg_repro.core.transformations.zoom import Zoom

FOLDS = 5
RIDGE = 0.3
FILTERS = 32
TELLING_ON_AVERAGE, TELLING_OF_ONE_CLASS = 0.15, 0.6
"""Of the way from guessing to a perfect score."""
LOST_ON_AVERAGE, LOST_OF_ONE_CLASS = 0.09, 0.25
"""Of recall."""
FEWEST_OF_A_CLASS = 20
"""The recall of a smaller class is too noisy to be judged alone."""


def colour_tells(images: Tensor, labels: Tensor, domains: Tensor, units: Tensor) -> bool:
    """Whether colour alone finds the class: in another domain, if every class is in several.

    `labels` count from 0 without a gap, and `units` are shared by a group's images.
    """
    spread = all(len(domains[labels == label].unique()) > 1 for label in labels.unique())
    confusion = _confusion(_colours(images), labels, domains if spread else units)
    chance = 1 / len(confusion)
    recalls = confusion.diagonal()
    # A class that gets every answer has a high recall too, and a low precision.
    found = recalls / confusion.sum(dim=0).clamp(min=1)
    on_average = (recalls.mean() - chance) / (1 - chance)
    of_one_class = (_largest(found, labels) - chance) / (1 - chance)
    return bool(on_average > TELLING_ON_AVERAGE or of_one_class > TELLING_OF_ONE_CLASS)


def size_tells(images: Tensor, labels: Tensor, units: Tensor) -> bool:
    """Whether the classes are harder to learn once each image is zoomed by a random amount."""
    with seeded("size"):
        zoomed = Zoom().sample(images)
    before, after = (_confusion(_textures(each), labels, units) for each in (images, zoomed))
    lost = (before - after).diagonal()
    return bool(lost.mean() > LOST_ON_AVERAGE or _largest(lost, labels) > LOST_OF_ONE_CLASS)


def _largest(by_class: Tensor, labels: Tensor) -> Tensor:
    return by_class.where(labels.bincount() >= FEWEST_OF_A_CLASS, 0).max()


def _colours(images: Tensor) -> Tensor:
    """The overall colour, and the extremes of hue, which a small coloured thing decides."""
    hues = torch.einsum("oc,nchw->nohw", OPPONENTS[1:], images).flatten(2)
    return torch.cat([colour_statistics(images), *hues.aminmax(dim=2)], dim=1)


def _textures(images: Tensor) -> Tensor:
    """The responses of random filters: their means in the whole and the middle, and their peaks."""
    filters = torch.randn(FILTERS, images.shape[1], 3, 3, generator=stream("textures"))
    of_edges = filters[FILTERS // 4 :]
    of_edges -= of_edges.mean(dim=(2, 3), keepdim=True)
    found = F.conv2d(images - 0.5, filters).relu_()
    margin = found.shape[2] // 4
    middle = found[:, :, margin:-margin, margin:-margin]
    return torch.cat([found.mean((2, 3)), middle.mean((2, 3)), found.amax((2, 3))], dim=1).sqrt()


def _confusion(features: Tensor, labels: Tensor, origins: Tensor) -> Tensor:
    """Of ridge regression, by cross-validation with each origin on one side. Rows sum to 1."""
    folds = origins.unique(return_inverse=True)[1] % FOLDS
    targets = F.one_hot(labels).float()
    answers = torch.empty_like(targets)
    for fold in folds.unique():
        kept = folds != fold
        weights = 1 / labels[kept].bincount()[labels[kept]]
        weights /= weights.sum()
        spread = features[kept].std(dim=0, correction=0) + 1e-3
        inputs = (features - weights @ features[kept]) / spread
        weighted = inputs[kept].T * weights
        covariance = weighted @ inputs[kept] + RIDGE * torch.eye(inputs.shape[1])
        scores = inputs[~kept] @ torch.linalg.solve(covariance, weighted @ targets[kept])
        answers[~kept] = F.one_hot(scores.argmax(dim=1), targets.shape[1]).float()
    return F.normalize(targets.T @ answers, p=1)
