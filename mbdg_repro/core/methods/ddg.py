"""Disentanglement-constrained Domain Generalization (Zhang et al., 2022), as its paper prints it.

s is the classifier's featurizer, v the variation encoder and D the decoder. x̃ is another image of
the batch, and |·| is the mean absolute error of a pixel.

Nothing of ours is in this file. The authors' code, which differs, is followed in ddg_released.py.
"""

import torch
from torch import Tensor

from ..networks.ddg import Generator
from ..tensors import at_least_float32, send


def derangement(batch: Tensor) -> Tensor:
    """Positions for which x̃ is x[positions]. Each moves, if there are two or more."""
    order = torch.randperm(len(batch))
    return send(order.roll(1)[order.argsort()], batch)


def rebuilding_errors(generator: Generator, x: Tensor, s: Tensor, v: Tensor) -> Tensor:
    """D(s, v) − x."""
    return at_least_float32(generator.decode(s, v)) - x


def excess(errors: Tensor, margin: float) -> Tensor:
    """mean max(|errors| − γ, 0)."""
    return (errors.abs().flatten(1).mean(dim=1) - margin).relu().mean()


def printed_distance(
    generator: Generator, x: Tensor, s: Tensor, other_v: Tensor, margin: float
) -> tuple[Tensor, Tensor]:
    """The errors D(s(x), v(x̃)) − x, and Algorithm 1's d = mean max(|errors| − γ, 0)."""
    errors = rebuilding_errors(generator, x, s, other_v)
    return errors, excess(errors, margin)
