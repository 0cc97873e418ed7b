"""Does a swap D(s(a), v(b)) show a's class in b's domain? Independent judges read it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mbdg_repro.algorithms.judge import Judges
from mbdg_repro.data import Batch, Benchmark
from mbdg_repro.errors import InputError
from mbdg_repro.seeding import stream

CHUNK = 128


def unseen_images(data: Benchmark, trial: int, pixels: int, per_domain: int = 1000) -> Batch:
    """Images from every domain's validation split, which no run of `trial` trains on."""
    splits = [data.domain(name, trial, pixels).validation[:per_domain] for name in data.domains]
    return Batch.of(splits)


def other_class_donors(labels: Tensor, trial: int) -> Tensor:
    """For each position, a random position with another label. So copying b never scores."""
    if len(labels.unique()) < 2:
        raise InputError("Swaps are scored across classes, but these images have only one.")
    draws = stream(trial, "donors")
    donors = torch.arange(len(labels))
    while (same := labels[donors] == labels).any():
        donors[same] = torch.randint(len(labels), (int(same.sum()),), generator=draws)
    return donors


@torch.no_grad()
def swap_scores(
    swap: Callable[[Tensor, Tensor], Tensor], judges: Judges, real: Batch
) -> dict[str, float]:
    """The judges' verdicts on `swap(a, b)`, with each image of `real` as a once."""
    donors = real[other_class_donors(real.labels, judges.spec.trial)]
    pairs = zip(real.images.split(CHUNK), donors.images.split(CHUNK), strict=True)
    swaps = torch.cat([swap(a.to(judges.device), b.to(judges.device)).cpu() for a, b in pairs])
    return verdicts(judges, swaps, real, donors)


@torch.no_grad()
def verdicts(judges: Judges, images: Tensor, semantic: Batch, variation: Batch) -> dict[str, float]:
    """How `images` agree with the true classes and domains of their donors.

    `class` and `domain` are the percentages read as the semantic donor's class and the variation
    donor's domain. If domains are named by angles, `angle` is Pearson's correlation of the
    judged angle, the mean under the judge's probabilities, with the variation donor's. The
    `_leak` entries compare with the other donor.
    """
    chunks = [chunk.to(judges.device) for chunk in images.split(CHUNK)]
    classes = torch.cat([judges.read_class(chunk).argmax(dim=1) for chunk in chunks]).cpu()
    domains = torch.cat([judges.read_domain(chunk).softmax(dim=1) for chunk in chunks]).cpu()
    scores = {
        "class": _percent(classes == semantic.labels),
        "class_leak": _percent(classes == variation.labels),
        "domain": _percent(domains.argmax(dim=1) == variation.domains),
        "domain_leak": _percent(domains.argmax(dim=1) == semantic.domains),
    }
    if all(name.isdecimal() for name in judges.task.sources):
        angles = torch.tensor([float(name) for name in judges.task.sources])
        for name, donor in {"angle": variation, "angle_leak": semantic}.items():
            scores[name] = float(np.corrcoef(domains @ angles, angles[donor.domains])[0, 1])
    return scores


def _percent(hits: Tensor) -> float:
    return 100 * hits.double().mean().item()
