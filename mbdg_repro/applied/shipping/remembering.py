"""What a run keeps about its training images, for `evaluate`, `audit` and `adapt`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mbdg_repro.applied.shipping.centring import Anchors
from mbdg_repro.core.seeding import stream
from mbdg_repro.experiments.datasets import Split
from mbdg_repro.experiments.datasets.images import ImageBenchmark
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder

IMAGES = 192
"""About this many files are looked at, and this many images are classified."""


def remember_site(
    folder: RunFolder,
    data: ImageBenchmark,
    trained: dict[str, Split],
    logits_of: Callable[[Split], Tensor],
) -> None:
    """`trained` has each source domain's training images, in the form that `logits_of` reads."""
    per_domain = math.ceil(IMAGES / len(trained))
    samples = [_evenly(images, per_domain) for images in trained.values()]
    anchors = Anchors.of(torch.cat(list(map(logits_of, samples))), _labels_of(samples))
    content = {
        "looks": {name: data.looks(name, per_domain) for name in trained},
        "classes": _labels_of(list(trained.values())).bincount(minlength=len(data.classes)),
        "means": anchors.means,
        "within": anchors.within,
    }
    checkpoints.save(folder.site_file, content)


def _evenly(images: Split, count: int) -> Split:
    """About `count` of them, with as many of each class."""
    shuffled = images[torch.randperm(len(images), generator=stream("remember"))]
    classes = shuffled.labels.unique()
    each = math.ceil(count / len(classes))
    return Split.joined([shuffled[shuffled.labels == label][:each] for label in classes])


def _labels_of(splits: Sequence[Split]) -> Tensor:
    return torch.cat([split.labels for split in splits])
