"""Scoring a classifier. Nothing here flows back into training."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mbdg_repro.algorithms import Algorithm
from mbdg_repro.data import Domain, Split
from mbdg_repro.data.benchmark import NO_REGION
from mbdg_repro.record import Evaluation
from mbdg_repro.seeding import seeded, stream
from mbdg_repro.transformations import Transformation

PIXELS_AT_ONCE = 2**16
"""Small enough for a digit network's activations to stay in the processor's cache."""


@torch.no_grad()
def apply_to(
    function: Callable[[Tensor], Tensor],
    split: Split,
    device: torch.device,
    size: int | None = None,
) -> Tensor:
    """`function` of every image in `split`, joined on the CPU."""
    size = size or max(32, PIXELS_AT_ONCE // split.array.shape[-1] ** 2)
    return torch.cat([function(chunk.images().to(device)).cpu() for chunk in split.chunks(size)])


def predicted_labels(
    algorithm: Algorithm, split: Split, transformation: Transformation | None = None
) -> Tensor:
    """The class that `algorithm` gives each image of `split`, after `transformation` if given."""

    def predict(images: Tensor) -> Tensor:
        shown = images if transformation is None else transformation.sample(images)
        return algorithm.predict(shown).argmax(dim=1)

    if algorithm.context_size is None:
        return apply_to(predict, split, algorithm.device)
    # WILDS' splits are sorted by class, and a context of classmates would give the label away.
    order = torch.randperm(len(split), generator=stream("context"))
    labels = apply_to(predict, split[order], algorithm.device, algorithm.context_size)
    return labels[order.argsort()]


def evaluate(
    algorithm: Algorithm,
    domains: Sequence[Domain],
    transformation: Transformation | None,
    step: int,
) -> Evaluation:
    evaluation = Evaluation(step=step, validation={}, target={})
    for domain in domains:
        parts = [(domain.validation, evaluation.validation)]
        if domain.name in algorithm.spec.held_out:
            parts.append((domain.train, evaluation.target))
        for split, scores in parts:
            if not len(split):
                continue
            hits = predicted_labels(algorithm, split) == split.labels
            scores[domain.name] = int(hits.sum()) / len(split)
            worst = None if split.regions is None else worst_region(hits, split.regions)
            if worst is not None:
                evaluation.worst_region[domain.name] = worst
        if transformation and domain.name in algorithm.task.sources and len(domain.validation):
            evaluation.transformed[domain.name] = _after(transformation, algorithm, domain)
    return evaluation


def _after(transformation: Transformation, algorithm: Algorithm, domain: Domain) -> float:
    """Every checkpoint of a trial meets the same transformed images."""
    split = domain.validation
    with seeded(algorithm.spec.trial, "transformed", domain.name, device=algorithm.device):
        hits = predicted_labels(algorithm, split, transformation) == split.labels
    return int(hits.sum()) / len(split)


def worst_region(hits: Tensor, regions: Tensor) -> float | None:
    """The lowest accuracy among the regions that have images. Images of no region do not count."""
    present = [region for region in regions.unique().tolist() if region != NO_REGION]
    return min((hits[regions == each].double().mean().item() for each in present), default=None)
