"""DomainBed's augmentation, quarter turns and AugMix, each drawn for a whole batch at once.

The draws have the distributions of torchvision's, and are made on the CPU. The rest is on the
images' device.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from . import operations as op
from .tensors import from_rgb, send, to_rgb

JITTERS = (op.brightness, op.contrast, op.saturation, op.hue)
CROP_ATTEMPTS = 10
CHAINS, LONGEST_CHAIN = 3, 3


@dataclass(frozen=True)
class Draws:
    """What DomainBed's augmentation does to each of N images."""

    boxes: Tensor
    """(N, 4): top, left, height and width."""
    flips: Tensor
    orders: Tensor
    """(N, 4): the positions in `JITTERS`, in the order of use."""
    strengths: Tensor
    """(N, 4): of each of `JITTERS`."""
    greys: Tensor

    @classmethod
    def of(cls, count: int, height: int, width: int) -> Self:
        flips = torch.rand(count) < 0.5
        greys = torch.rand(count) < 0.1
        strengths = 0.6 * torch.rand(count, 4) + torch.tensor([0.7, 0.7, 0.7, -0.3])
        orders = torch.rand(count, 4).argsort(dim=1)
        return cls(_boxes(count, height, width), flips, orders, strengths, greys)


def _boxes(count: int, height: int, width: int) -> Tensor:
    """Random boxes of 70% to 100% of the area and 3:4 to 4:3, or the middle if none fits."""
    areas = height * width * torch.empty(count, CROP_ATTEMPTS).uniform_(0.7, 1)
    ratios = torch.empty(count, CROP_ATTEMPTS).uniform_(-math.log(4 / 3), math.log(4 / 3)).exp()
    tried = torch.stack([areas / ratios, areas * ratios], dim=2).sqrt().round()
    whole = torch.tensor([height, width])
    fits, first = (tried <= whole).all(dim=2, keepdim=True).max(dim=1)
    middle = torch.tensor([min(height, round(4 / 3 * width)), min(width, round(4 / 3 * height))])
    sizes = tried[torch.arange(count), first[:, 0]].where(fits, middle)
    corners = (torch.rand(count, 2) * (whole - sizes + 1)).where(fits, (whole - sizes) / 2)
    return torch.cat([corners.floor(), sizes], dim=1)


def domainbed_augmentation(images: Tensor, draws: Draws | None = None) -> Tensor:
    """(N, C, H, W) in [0, 1]: a crop, a flip, a colour jitter and sometimes grey."""
    draws = draws or Draws.of(len(images), *images.shape[2:])
    result = _crop(to_rgb(images), draws)
    kinds = torch.tensor(JITTERS)[draws.orders]
    strengths = draws.strengths.gather(1, draws.orders)
    for plan in torch.stack([kinds, strengths], dim=2).unbind(1):
        op.carry_out(result, plan)
    to_grey = torch.where(draws.greys, op.saturation, op.NOTHING)
    return from_rgb(op.carry_out(result, F.pad(to_grey[:, None].float(), (0, 1))), images.shape[1])


def _crop(images: Tensor, draws: Draws) -> Tensor:
    """Each box, enlarged bilinearly to the image's size and perhaps mirrored."""
    top, left, height, width = draws.boxes.T[:, :, None]

    def positions(start: Tensor, length: Tensor, size: int) -> Tensor:
        inside = ((torch.arange(size) + 0.5) * length / size - 0.5).clamp(min=0)
        return (2 * (start + inside.minimum(length - 1)) + 1) / size - 1

    down = positions(top, height, images.shape[2])
    across = positions(left, width, images.shape[3])
    across = across.flip(1).where(draws.flips[:, None], across)
    axes = torch.broadcast_tensors(send(across, images)[:, None], send(down, images)[:, :, None])
    return F.grid_sample(images, torch.stack(axes, dim=-1), align_corners=False)


def turns(images: Tensor) -> Tensor:
    """One of a square's eight symmetries for each image: for those with no up or down."""
    choices = send(torch.rand(3, len(images), 1, 1, 1) < 0.5, images).bool()
    images = images.flip(2).where(choices[0], images)
    images = images.flip(3).where(choices[1], images)
    return images.transpose(2, 3).where(choices[2], images).contiguous()


AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor] | None] = {
    "none": None,
    "domainbed": domainbed_augmentation,
    "turns": turns,
}


def augmix(images: Tensor, severity: int = 3, images_per_draw: int = 1) -> Tensor:
    """Each image, blended with three copies that went through one to three random operations."""
    count, channels, height, width = images.shape
    images = images if channels == 1 else to_rgb(images)
    steps = augmix_steps(severity, height, width)
    # Shuffled, so that the images which share a draw come from different domains.
    groups = torch.randperm(count) // images_per_draw
    chosen = torch.randint(len(steps), (LONGEST_CHAIN, CHAINS, count))[:, :, groups]
    lengths = torch.randint(1, LONGEST_CHAIN + 1, (CHAINS, count))[:, groups]
    copies = images.repeat(CHAINS, 1, 1, 1)
    for position, plan in enumerate(steps[chosen]):
        plan[:, :, 0].masked_fill_(lengths <= position, op.NOTHING)
        op.carry_out(copies, plan.flatten(0, 1))

    shares = (-torch.rand(CHAINS, count)).log1p()  # Normalised, a flat Dirichlet's draw.
    kept = torch.rand(1, count)
    weights = send(torch.cat([kept, (1 - kept) * shares / shares.sum(dim=0)]), images)
    mixed = weights[0, :, None, None, None] * images
    for weight, copy in zip(weights[1:, :, None, None, None], copies.chunk(CHAINS), strict=True):
        mixed.addcmul_(weight, copy)
    return mixed[:, :channels].clamp_(0, 1)


@cache
def augmix_steps(severity: int, height: int, width: int) -> Tensor:
    """A plan with each of AugMix's 13 operations, at each level under `severity` and each sign."""
    steps: list[op.Step] = []
    aspect = width / height
    enhancers = (op.brightness, op.saturation, op.contrast, op.sharpness)
    for share in (sign * level / 9 for level in range(severity) for sign in (1, -1)):
        steps += [
            op.shear(0.3 * share, 0, aspect, fill=0, about=-1),
            op.shear(0, 0.3 * share, aspect, fill=0, about=-1),
            op.shift(int(share * width / 3) / width, 0, fill=0),
            op.shift(0, int(share * height / 3) / height, fill=0),
            op.turn(-30 * share, aspect, fill=0),
            (op.posterize, 2 ** round(4 - 4 * abs(share))),
            (op.solarize, 1 - abs(share)),
            (op.autocontrast,),
            (op.equalize,),
            *((enhancer, 1 + 0.9 * share) for enhancer in enhancers),
        ]
    return op.plan_of(steps)
