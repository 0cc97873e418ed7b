"""Tests of whether colour or size tells the class, in which case no default G changes it.

A profile names a G. The links that those images do not support are taken out of it.
"""

from functools import cached_property

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from mbdg_repro.core.seeding import seeded, stream
from mbdg_repro.core.tensors import CPU, resize
from mbdg_repro.core.transformations.colour import OPPONENTS, colour_statistics
from mbdg_repro.core.transformations.optics import Zoom
from mbdg_repro.core.transformations.registry import links_of
from mbdg_repro.experiments.backbones.by_name import centre_of
from mbdg_repro.experiments.datasets import Benchmark, Split
from mbdg_repro.experiments.runs.predictor import apply_to
from mbdg_repro.experiments.spec import RunSpec

PIXELS = 32
FEWEST_IMAGES, MOST_IMAGES = 40, 1000
ZOOM, COLOUR = "a zoom", "a change of colour"
OF_LINKS = {"colour": (COLOUR,), "hue": (COLOUR,), "zoom": (ZOOM,)}
"""The changes that each of them makes."""
MILDEST_G = "blur"
"""It takes the place of a G's links of colour."""
SHOWN: dict[tuple[object, ...], bool] = {}
"""What has been found in this process. The runs of a sweep share their training images."""
FOLDS = 5
RIDGE = 0.3
FILTERS = 32
TELLING_ON_AVERAGE, TELLING_OF_ONE_CLASS = 0.15, 0.6
"""Of the way from guessing to a perfect score."""
LOST_ON_AVERAGE, LOST_OF_ONE_CLASS = 0.09, 0.25
"""Of recall."""
FEWEST_OF_A_CLASS = 20
"""The recall of a smaller class is too noisy to be judged alone."""


class Evidence:
    """What the training images of `spec` show. It reads no other, and none before it is asked."""

    def __init__(self, data: Benchmark, spec: RunSpec) -> None:
        self.data = data
        self.spec = spec

    def transformation(self, wanted: str) -> str:
        links = links_of(wanted)
        kept = [link for link in links if all(map(self.keeps_the_class, OF_LINKS.get(link, ())))]
        lost_colour = any(COLOUR in OF_LINKS[link] for link in links if link not in kept)
        return "+".join([MILDEST_G, *kept] if lost_colour else kept) or MILDEST_G

    def keeps_the_class(self, change: str) -> bool:
        spec = self.spec
        self.data.prepare(spec.pixels)
        split = (spec.held_out, spec.trial, spec.validation_share)
        key = (change, self.data.fingerprint, *split, spec.pixels, spec.crop)
        if key not in SHOWN:
            SHOWN[key] = self._test(change)
        return SHOWN[key]

    def _test(self, change: str) -> bool:
        images, labels, domains, units = self._sample
        if len(labels) < FEWEST_IMAGES or len(labels.unique()) < 2 or len(units.unique()) < 2:
            return False
        if change == COLOUR:
            return not colour_tells(images, labels, domains, units)
        return not size_tells(images, labels, units)

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Images, labels, domains and units, spread evenly over the classes of the domains."""
        spec = self.spec
        splits = [domain.train for domain in self.data.sources_for(spec)]
        images = Split.joined(splits)
        domains = torch.repeat_interleave(torch.tensor([len(own) for own in splits]))
        order = torch.randperm(len(images), generator=stream("evidence"))
        cells = pd.DataFrame({"domain": domains[order], "label": images.labels[order]})
        ranks = torch.tensor(cells.groupby(["domain", "label"]).cumcount().to_numpy())
        chosen = order[ranks.argsort(stable=True)[:MOST_IMAGES]]
        sample = images[chosen]
        small = apply_to(lambda some: resize(centre_of(some, spec.crop), PIXELS), sample, CPU)
        labels = sample.labels.unique(return_inverse=True)[1]
        units = torch.tensor(pd.factorize(self.data.units(sample))[0])
        return small, labels, domains[chosen], units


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
    """The confusion matrix of ridge regression, cross-validated by origin. Rows sum to 1."""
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
