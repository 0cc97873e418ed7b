"""The fingerprints and statistics that a run keeps of its training images.

`evaluate`, `audit` and `adapt` read them. The fingerprints stay in the store that made the run.
"""

import logging
import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mbdg_repro.applied.images.image_statistics import statistics_of
from mbdg_repro.applied.shipping.centring import Anchors
from mbdg_repro.core.errors import InputError
from mbdg_repro.core.seeding import stream
from mbdg_repro.experiments.datasets import Benchmark, Split
from mbdg_repro.experiments.datasets.images import ImageBenchmark
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.access import PRIVATE, store_folder
from mbdg_repro.experiments.store.folder import RunFolder

IMAGES = 192
"""About this many files are looked at, and this many images are classified."""
log = logging.getLogger(__name__)

REMEDY = "Repeat the command that made the run, which writes that list and takes no step."


def describe_training_images(run: Run, data: ImageBenchmark, device: str, afresh: bool) -> None:
    """Store their fingerprints and statistics. Unless `afresh`, only what is lacking is written."""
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
            name: statistics_of(data.some_files(name, per_domain), data.white) for name in trained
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


def traces_of(folder: RunFolder, images: str) -> dict[str, Tensor] | None:
    """The stored fingerprints, or None and a warning if the run was copied without them.

    Args:
        images: what they are of, such as "training images".
    """
    record = folder.read_record()
    key = folder.path.name if record is None else record.spec.key
    files = (place.images_file for place in (folder, RunFolder.of(key)))
    file = next((file for file in files if os.access(file, os.R_OK)), None)
    if file is None:
        log.warning(
            "%s has no list of its %s in this store, so it cannot check whether this data holds "
            "any of them, their copies or their groups. Those would flatter a score. %s",
            *(key, images, REMEDY),
        )
        return None
    traces = checkpoints.load(file)
    if traces is None:
        raise InputError(f"{file}, the list of the {images} of {key}, is damaged. {REMEDY}")
    return traces


def training_traces(run: Run, data: Benchmark) -> dict[str, Tensor] | None:
    """Fingerprints of the training images. If `data` is the run's own, its split gives them."""
    spec = run.members[0].record.spec
    if data.fingerprint != spec.fingerprint:
        return traces_of(run.training_folder(), "training images")
    return data.traces(Split.joined([domain.train for domain in data.sources_for(spec)]))
