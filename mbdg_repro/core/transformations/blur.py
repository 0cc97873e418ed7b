"""Our G for sites whose images differ in sharpness."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..tensors import send
from .base import Transformation
from .registry import register_transformation

WIDEST = 0.02
"""The largest standard deviation, as a share of the image's side."""


@register_transformation(
    "blur", strength="a factor on the width of the blur", does="blurs an image a little"
)
@dataclass
class Blur(Transformation):
    """A Gaussian blur of e times the widest, with e uniform in [0, 1]."""

    strength: float = 1.0

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        shares = WIDEST * self.strength * send(codes, images)
        return blurred(images, shares).clamp(0, 1)

    def draw_codes(self, count: int) -> Tensor:
        return torch.rand(count)

    def sizes(self) -> dict[str, Any]:
        return {"strength": self.strength}

    def at_strength(self, strength: float) -> Self:
        return replace(self, strength=strength)


def blurred(images: Tensor, shares: Tensor) -> Tensor:
    """`shares` has each image's standard deviation, as a share of its side."""
    down = _smoothing(shares.flatten(), images.shape[2])
    across = _smoothing(shares.flatten(), images.shape[3])
    return down @ images @ across.mT


def _smoothing(shares: Tensor, side: int) -> Tensor:
    """(N,) → (N, 1, side, side), whose row i holds the weights of the pixels about i."""
    places = torch.arange(side, device=shares.device, dtype=shares.dtype)
    deviations = (side * shares).clamp(min=1e-3)[:, None, None, None]
    return (-((places[:, None] - places) / deviations).square() / 2).softmax(dim=-1)
