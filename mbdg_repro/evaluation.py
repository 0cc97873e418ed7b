"""Scoring a classifier. Nothing here flows back into training."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mbdg_repro.algorithms import Algorithm
from mbdg_repro.data import Domain, Split
from mbdg_repro.record import Evaluation

PIXELS_AT_ONCE = 2**16
"""Small enough for a digit network's activations to stay in the processor's cache."""


@torch.no_grad()
def apply_to(function: Callable[[Tensor], Tensor], split: Split, device: torch.device) -> Tensor:
    """`function` of every image in `split`, joined on the CPU."""
    size = max(32, PIXELS_AT_ONCE // split.array.shape[-1] ** 2)
    return torch.cat([function(chunk.images().to(device)).cpu() for chunk in split.chunks(size)])


def accuracy(algorithm: Algorithm, split: Split) -> float:
    predictions = apply_to(algorithm.predict, split, algorithm.device).argmax(dim=1)
    return int((predictions == split.labels).sum()) / len(split)


def evaluate(algorithm: Algorithm, domains: Sequence[Domain], step: int) -> Evaluation:
    held_out = [domain for domain in domains if domain.name in algorithm.spec.held_out]
    return Evaluation(
        step=step,
        validation={
            d.name: accuracy(algorithm, d.validation) for d in domains if len(d.validation)
        },
        target={domain.name: accuracy(algorithm, domain.train) for domain in held_out},
    )
