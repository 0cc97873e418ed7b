"""Our G that keeps an image's shapes, and redraws its texture, tone and colour.

Each image is redrawn in one of the `MANNERS`. A manner takes (N, 3, H, W) images and (N, AMOUNTS)
random amounts in [0, 1]. Lengths are shares of the image's side, so every size looks alike.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import from_rgb, send, to_rgb
from .base import Seeded
from .optics import blurred
from .registry import register_transformation

FILTER = (3, 3, 3, 3)
"""The shape of one image's random convolution."""
AMOUNTS = 2 + 3**4
TINY = 1e-3


def between(low: float, high: float, amounts: Tensor) -> Tensor:
    """(N,) or (N, C) amounts → (N, C, 1, 1) values from `low` to `high`."""
    return (low + (high - low) * amounts).reshape(len(amounts), -1, 1, 1)


def textured(images: Tensor, amounts: Tensor) -> Tensor:
    """A random convolution, mixed with the image (Xu et al., 2021)."""
    count, _, height, width = images.shape
    filters = (2 * amounts[:, 2:] - 1).reshape(-1, *FILTER[1:])
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate").flatten(0, 1)
    filtered = F.conv2d(padded[None], filters, groups=count).view(count, 3, height, width)
    variance, mean = torch.var_mean(filtered, dim=(1, 2, 3), keepdim=True)
    redrawn = torch.sigmoid((filtered - mean) / (variance.sqrt() + TINY))
    return images.lerp(redrawn, between(0.5, 1, amounts[:, 0]))


def flattened(images: Tensor, amounts: Tensor) -> Tensor:
    """A few flat tones, with dark outlines where the edges were."""
    smooth = _blurred_between(images, 0.004, 0.012, amounts[:, 0])
    tones = between(2, 5, amounts[:, 1]).round()
    flat = (smooth * tones).round() / tones
    return flat * (1 - _strokes(images, amounts[:, 2:]))


def inked(images: Tensor, amounts: Tensor) -> Tensor:
    """Dark strokes on white. Some shading stays, since bare lines often lose the class."""
    shading = (1 - images.mean(dim=1, keepdim=True)) * between(0, 0.4, amounts[:, 0])
    drawing = (1 - shading) * (1 - _strokes(images, amounts[:, 2:]))
    return drawing.expand_as(images)


def outlined(images: Tensor, amounts: Tensor) -> Tensor:
    """Thin black lines on white, along the strongest edges between large shapes."""
    smooth = _blurred_between(images, 0.008, 0.016, amounts[:, 0])
    slopes = torch.gradient(smooth, dim=(2, 3))
    down, across = (part.square().sum(dim=1, keepdim=True) for part in slopes)
    slope = (down + across).sqrt()
    peak_down = F.max_pool2d(slope, (3, 1), 1, (1, 0))
    peak_across = F.max_pool2d(slope, (1, 3), 1, (0, 1))
    on_ridge = slope >= torch.where(down > across, peak_down, peak_across)
    usual = slope.square().mean(dim=(2, 3), keepdim=True).sqrt()
    least = between(0.5, 1.1, amounts[:, 1])
    is_strong = (3 * (slope / (usual + TINY**2) - least)).clamp(0, 1)
    lines = _blurred_between(on_ridge * is_strong, 0.002, 0.005, amounts[:, 2])
    return (1 - 1.5 * lines).expand_as(images)


def tinted(images: Tensor, amounts: Tensor) -> Tensor:
    """Another saturation, and another curve of tones in each channel."""
    grey = images.mean(dim=1, keepdim=True)
    coloured = grey.lerp(images, between(0, 2, amounts[:, 0])).clamp(TINY, 1)
    exponents = between(-0.8, 0.8, amounts[:, 1]) + between(-0.5, 0.5, amounts[:, 2:5])
    return coloured ** exponents.exp()


def _blurred_between(images: Tensor, narrowest: float, widest: float, amounts: Tensor) -> Tensor:
    return blurred(images, between(narrowest, widest, amounts), widest)


def _strokes(images: Tensor, amounts: Tensor) -> Tensor:
    """(N, 1, H, W) in [0, 1]: where an image is darker than its surroundings."""
    grey = images.mean(dim=1, keepdim=True)
    surroundings = _blurred_between(grey, 0.008, 0.02, amounts[:, 0])
    darker = surroundings - _blurred_between(grey, 0.004, 0.01, amounts[:, 0])
    usual = darker.square().mean(dim=(2, 3), keepdim=True).sqrt()
    least = between(0.2, 0.8, amounts[:, 1])
    return (darker / (usual + TINY) - least).clamp(min=0).tanh()


MANNERS = (textured, flattened, inked, outlined, tinted)


@register_transformation("style", does="keeps the shapes, and redraws texture, tone and colour")
class Style(Seeded):
    """A code, divided by the number of manners, leaves its manner. It also seeds the amounts."""

    saved_as = "style"

    @torch.no_grad()
    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        redrawn = to_rgb(images).clone()
        amounts = torch.stack([_amounts_of(code) for code in codes.tolist()])
        manners = codes.cpu() % len(MANNERS)
        for manner in manners.unique().tolist():
            (rows,) = torch.where(manners == manner)
            chosen = send(rows, images)
            redrawn[chosen] = MANNERS[manner](redrawn[chosen], send(amounts[rows], images))
        return from_rgb(redrawn.clamp(0, 1), images.shape[1])


def _amounts_of(code: int) -> Tensor:
    return torch.rand(AMOUNTS, generator=torch.Generator().manual_seed(code))
