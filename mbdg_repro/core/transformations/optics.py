"""Our G for sites whose cameras differ in sharpness or in scale."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import send
from .base import Transformation
from .registry import register_transformation

WIDEST = 0.02
"""The largest standard deviation, as a share of the image's side."""
REACH = 5
"""In standard deviations. What lies beyond is lost in float32's rounding."""
LEAST_EXPONENT = -30
"""Smaller weights would give subnormal products, which are slow."""
MOST_ZOOM = 1.3


@register_transformation(
    "blur", strength="a factor on the width of the blur", does="blurs an image a little"
)
@dataclass
class Blur(Transformation):
    """A Gaussian blur of e times the widest, with e uniform in [0, 1]."""

    saved_as = "blur"
    strength: float = 1.0

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        shares = WIDEST * self.strength * send(codes, images)
        return blurred(images, shares, WIDEST * self.strength).clamp(0, 1)

    def draw_codes(self, count: int) -> Tensor:
        return torch.rand(count)

    def sizes(self) -> dict[str, Any]:
        return {"strength": self.strength}

    def at_strength(self, strength: float) -> Self:
        return replace(self, strength=strength)


def blurred(images: Tensor, shares: Tensor, widest: float) -> Tensor:
    """`shares` has each image's standard deviation, as a share of its side, up to `widest`."""
    count, channels, height, width = images.shape
    shares = shares.flatten().repeat_interleave(channels)
    down, in_column = _kernels(shares, height, widest)
    across, in_row = _kernels(shares, width, widest)
    # Each channel of each image is one channel of a depthwise convolution.
    maps = images.reshape(1, -1, height, width).contiguous(memory_format=torch.channels_last)
    maps = F.conv2d(maps, down[:, None, :, None], padding="same", groups=count * channels)
    maps = F.conv2d(maps, across[:, None, None, :], padding="same", groups=count * channels)
    return (maps.contiguous() / (in_column[:, :, None] * in_row[:, None, :])).view(images.shape)


def _kernels(shares: Tensor, side: int, widest: float) -> tuple[Tensor, Tensor]:
    """(N,) → Gaussians (N, taps), and (N, side): how much of each falls inside the image."""
    radius = min(side - 1, math.ceil(REACH * widest * side))
    offsets = torch.arange(-radius, radius + 1, device=shares.device)
    deviations = (side * shares).clamp(min=1e-3)[:, None]
    kernels = (-(offsets / deviations).square() / 2).clamp(min=LEAST_EXPONENT).exp()
    places = torch.arange(side, device=shares.device) + offsets[:, None]
    return kernels, kernels @ ((places >= 0) & (places < side)).to(kernels.dtype)


@register_transformation("zoom", does="zooms in or out about the centre")
class Zoom(Transformation):
    """Zooms about the centre by `MOST_ZOOM` to the power of −e, with e uniform in ±1."""

    saved_as = "zoom"

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        factors = MOST_ZOOM ** send(codes, images)[:, None, None]
        matrices = send(torch.eye(2, 3), images) * factors
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        zoomed = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
        return zoomed.clamp(0, 1)

    def draw_codes(self, count: int) -> Tensor:
        return 2 * torch.rand(count) - 1
