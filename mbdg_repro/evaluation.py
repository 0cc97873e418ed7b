"""Scoring a classifier. Nothing here flows back into training."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mbdg_repro.algorithms import Algorithm
from mbdg_repro.data import Domain, Split
from mbdg_repro.data.benchmark import NO_REGION
from mbdg_repro.record import Evaluation

PIXELS_AT_ONCE = 2**16
"""Small enough for a digit network's activations to stay in the processor's cache."""


@torch.no_grad()
def apply_to(function: Callable[[Tensor], Tensor], split: Split, device: torch.device) -> Tensor:
    """`function` of every image in `split`, joined on the CPU."""
    size = max(32, PIXELS_AT_ONCE // split.array.shape[-1] ** 2)
    return torch.cat([function(chunk.images().to(device)).cpu() for chunk in split.chunks(size)])


def evaluate(algorithm: Algorithm, domains: Sequence[Domain], step: int) -> Evaluation:
    evaluation = Evaluation(step=step, validation={}, target={})
    for domain in domains:
        parts = [(domain.validation, evaluation.validation)]
        if domain.name in algorithm.spec.held_out:
            parts.append((domain.train, evaluation.target))
        for split, scores in parts:
            if not len(split):
                continue
            hits = (
                apply_to(algorithm.predict, split, algorithm.device).argmax(dim=1) == split.labels
            )
            scores[domain.name] = int(hits.sum()) / len(split)
            if (
                split.regions is not None
                and (worst := worst_region(hits, split.regions)) is not None
            ):
                evaluation.worst_region[domain.name] = worst
    return evaluation


def worst_region(hits: Tensor, regions: Tensor) -> float | None:
    """The lowest accuracy among the regions that have images. Images of no region do not count."""
    present = [region for region in regions.unique().tolist() if region != NO_REGION]
    return min((hits[regions == each].double().mean().item() for each in present), default=None)
