"""What a run keeps about its training images, for `evaluate`, `audit` and `adapt`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbdg_repro.applied.images.looks import looks_of
from mbdg_repro.applied.shipping.centring import Anchors
from mbdg_repro.core.seeding import stream
from mbdg_repro.experiments.datasets import Split
from mbdg_repro.experiments.datasets.images import ImageBenchmark
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.access import PRIVATE, store_folder
from mbdg_repro.experiments.store.folder import RunFolder

IMAGES = 192
"""About this many files are looked at, and this many images are classified."""


def remember(run: Run, data: ImageBenchmark, device: str, afresh: bool) -> None:
    """After training. Unless `afresh`, only what is missing or damaged is written."""
    folder = RunFolder(run.path)
    store_folder(PRIVATE)
    trained = {domain.name: domain.train for domain in data.sources_for(run.record.spec)}
    if afresh or checkpoints.load(folder.images_file) is None:
        checkpoints.save(folder.images_file, data.traces(Split.joined(list(trained.values()))))
    if afresh or checkpoints.load(folder.site_file) is None:
        checkpoints.save(folder.site_file, _site(run, data, trained, device))


def _site(run: Run, data: ImageBenchmark, trained: dict[str, Split], device: str) -> dict[str, Any]:
    predictor = run.predictor(device)
    per_domain = math.ceil(IMAGES / len(trained))
    samples = [_evenly(images, per_domain) for images in trained.values()]
    logits = torch.cat([run.outputs(predictor, data, sample) for sample in samples])
    anchors = Anchors.of(logits, _labels_of(samples))
    return {
        "looks": {
            name: looks_of(data.some_files(name, per_domain), data.white) for name in trained
        },
        "classes": _labels_of(list(trained.values())).bincount(minlength=len(data.classes)),
        "means": anchors.means,
        "within": anchors.within,
    }


def _evenly(images: Split, count: int) -> Split:
    """About `count` of them, with as many of each class."""
    shuffled = images[torch.randperm(len(images), generator=stream("remember"))]
    classes = shuffled.labels.unique()
    each = math.ceil(count / len(classes))
    return Split.joined([shuffled[shuffled.labels == label][:each] for label in classes])


def _labels_of(splits: Sequence[Split]) -> Tensor:
    return torch.cat([split.labels for split in splits])
