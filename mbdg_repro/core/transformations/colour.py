"""Our Gs of colour. The learned one is in the manner of Reinhard et al.'s transfer (2001).

It fits a Gaussian to the mean and log deviation of each channel, and moves an image to a sample of
it. A strength under 1 moves it that share of the way, and one above 1 widens the Gaussian.
"""

import copy
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Batch
from ..tensors import from_rgb, send, to_rgb
from .base import Transformation
from .registry import register_transformation

OPPONENTS = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
"""Orthonormal rows: brightness, red against blue, and purple against green."""
STATISTICS = 6
LEAST_DEVIATION = 0.01
"""So that a grey image has a finite logarithm, and its rounding is not blown up."""


def _opponents(images: Tensor) -> Tensor:
    return torch.einsum("oc,nchw->nohw", send(OPPONENTS, images), to_rgb(images))


def colour_statistics(images: Tensor) -> Tensor:
    """(N, C, H, W) → (N, 6): each opponent channel's mean, and then its log standard deviation."""
    variance, mean = torch.var_mean(_opponents(images), dim=(2, 3), correction=0)
    return torch.cat([mean, (variance + LEAST_DEVIATION**2).log() / 2], dim=1)


@register_transformation(
    "colour",
    learned_by="colour",
    learned_at_run_size=True,
    aims=True,
    does="gives an image the overall colour and contrast of another",
    strength="under 1 the share of the way that an image moves, and above 1 a wider spread",
)
class ColourShift(Transformation):
    """G(x, e) gives x the statistics `mean` + e · `deviation`, with e ~ N(0, I).

    Each channel is only scaled and shifted, so every detail is kept. With a `strength` under 1 an
    image goes that share of the way. Above 1, drawn codes are multiplied by it, and reach beyond
    the training domains.
    """

    saved_as = "colour"
    mean: Tensor
    deviation: Tensor

    def __init__(
        self, mean: Tensor, deviation: Tensor, seen: tuple[str, ...] | None, strength: float = 1.0
    ) -> None:
        self.register_buffer("mean", mean.clone())
        self.register_buffer("deviation", deviation.clone())
        self.seen = seen
        self.strength = strength

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        statistics = colour_statistics(images)
        drawn = self.mean + codes.to(statistics) * self.deviation
        move = min(1, self.strength) * (drawn - statistics)
        centre = statistics[:, :3, None, None]
        shift, log_scale = move[:, :, None, None].chunk(2, dim=1)
        moved = (_opponents(images) - centre) * log_scale.exp() + centre + shift
        colours = torch.einsum("oc,nohw->nchw", send(OPPONENTS, images), moved)
        return from_rgb(colours.clamp(0, 1), images.shape[1])

    def draw_codes(self, count: int) -> Tensor:
        return max(1, self.strength) * torch.randn(count, STATISTICS)

    def codes_towards(self, batch: Batch, examples: Batch) -> Tensor:
        return (colour_statistics(examples.images) - self.mean) / self.deviation

    def at_strength(self, strength: float) -> Self:
        changed = copy.deepcopy(self)
        changed.strength = strength
        return changed

    def sizes(self) -> dict[str, Any]:
        return {"strength": self.strength}

    @classmethod
    def from_sizes(cls, **sizes: Any) -> Self:
        return cls(torch.zeros(STATISTICS), torch.ones(STATISTICS), (), **sizes)


@register_transformation("hue", does="turns every colour round the colour wheel")
class HueTurn(Transformation):
    """Turns every colour about the grey axis by the angle e, and keeps each pixel's mean exactly.

    A colour that would leave the range is made paler, since clamping would change that mean.
    """

    saved_as = "hue"

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        rgb = to_rgb(images)
        angle = send(codes, images)[:, None, None, None]
        grey = rgb.mean(dim=1, keepdim=True)
        across = (rgb.roll(1, dims=1) - rgb.roll(-1, dims=1)) / 3**0.5
        colour = (rgb - grey) * angle.cos() + across * angle.sin()
        room = torch.where(colour > 0, 1 - grey, grey) / colour.abs().clamp(min=1e-6)
        turned = grey + colour * room.amin(dim=1, keepdim=True).clamp(max=1)
        return from_rgb(turned.clamp(0, 1), images.shape[1])

    def draw_codes(self, count: int) -> Tensor:
        return 2 * torch.pi * torch.rand(count)
