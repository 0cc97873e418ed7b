"""Operations on a batch in which every image has its own, as augmentations and fixed G need.

The host decides what happens to each image. The device then runs each kind of operation once, on
all the images that drew it, and the host never waits. Images are (N, C, H, W) in [0, 1], with one
channel or three. Where torchvision has an operation, the result is its own up to rounding.
"""

import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import equalize as equalize_channels

from .tensors import send

Step = tuple[float, ...]
"""The number of an operation in `OPERATIONS`, and then its parameters."""
STEP_SIZE = 8
"""Of a row of a plan: a step, padded with zeros."""
NOTHING = -1
STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
"""The optical density of haematoxylin, eosin and DAB in RGB (Ruifrok and Johnston, 2001)."""
OPERATIONS: list[Callable[..., Tensor]] = []


def operation(function: Callable[..., Tensor]) -> int:
    """Register a function of images and of (N, 1, 1, 1) parameters. Its name becomes its number."""
    OPERATIONS.append(function)
    return len(OPERATIONS) - 1


def plan_of(steps: Iterable[Step]) -> Tensor:
    return torch.tensor([(*step, *[0.0] * (STEP_SIZE - len(step))) for step in steps]).float()


def carry_out(images: Tensor, plan: Tensor) -> Tensor:
    """Change `images` in place. `plan` is on the CPU, and has a row for each image."""
    kinds, order = plan[:, 0].long().sort(stable=True)
    present, counts = (part.tolist() for part in kinds.unique_consecutive(return_counts=True))
    rows = send(order, images).split(counts)
    parameters = send(plan[order, 1:], images).T[:, :, None, None, None].split(counts, dim=1)
    for kind, chosen, values in zip(present, rows, parameters, strict=True):
        if kind != NOTHING:
            arguments = values[: OPERATIONS[kind].__code__.co_argcount - 1].unbind()
            changed = OPERATIONS[kind](images.index_select(0, chosen), *arguments)
            images.index_copy_(0, chosen, changed.clamp_(0, 1))
    return images


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.chunk(3, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


@operation
def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return images * factor


@operation
def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return _grey(images).mean(dim=(2, 3), keepdim=True).lerp(images, factor)


@operation
def saturation(images: Tensor, factor: Tensor) -> Tensor:
    return _grey(images).lerp(images, factor)


@operation
def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Move each pixel around the colour hexagon, keeping its largest and smallest channel."""
    red, green, blue = images.chunk(3, dim=1)
    top = images.amax(dim=1, keepdim=True)
    chroma = top - images.amin(dim=1, keepdim=True)
    off_red = torch.where(top == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    sixths = torch.where(top == red, green - blue, off_red) / chroma.clamp(min=1e-12) + 6 * turns
    # A channel is full within one sixth of its own hue, and empty from two sixths on.
    away = ((torch.cat([sixths + 3, sixths + 1, sixths - 1], dim=1) % 6) - 3).abs_()
    return top - chroma * (away - 1).clamp_(0, 1)


@operation
def sharpness(images: Tensor, factor: Tensor) -> Tensor:
    """Blend with a smoothed copy, whose border is left as it is."""
    smooth = images.clone()
    inner = images[:, :, 1:-1, 1:-1]
    if inner.numel():
        smooth[:, :, 1:-1, 1:-1] = F.avg_pool2d(images, 3, 1).lerp_(inner, 4 / 13)
    return smooth.lerp_(images, factor)


@operation
def autocontrast(images: Tensor) -> Tensor:
    low = images.amin(dim=(2, 3), keepdim=True)
    high = images.amax(dim=(2, 3), keepdim=True)
    return torch.where(high > low, (images - low) / (high - low), images)


@operation
def equalize(images: Tensor) -> Tensor:
    return equalize_channels(images)


@operation
def posterize(images: Tensor, levels: Tensor) -> Tensor:
    return (images * levels).floor_().minimum(levels - 1) / levels


@operation
def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    return torch.where(images >= threshold, 1 - images, images)


@operation
def brighten_shadows(images: Tensor, amount: Tensor) -> Tensor:
    return torch.where(images < 0.5, images + amount, images)


@operation
def cut_out(images: Tensor, top: Tensor, left: Tensor, side: Tensor, fill: Tensor) -> Tensor:
    down, across = _places(images)
    inside = ((down >= top) & (down < top + side)) & ((across >= left) & (across < left + side))
    return torch.where(inside, fill, images)


@operation
def affine(
    images: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor, f: Tensor, fill: Tensor
) -> Tensor:
    """(x, y) is read from (ax + by + c, dx + ey + f). Both run from −1 to 1 across the image."""
    height, width = images.shape[2:]
    down, across = _places(images)
    y = (2 * down + 1) / height - 1
    x = (2 * across + 1) / width - 1
    grid = torch.stack([a * x + (b * y + c), d * x + (e * y + f)], dim=-1)[:, 0]
    return F.grid_sample(images - fill, grid, align_corners=False).add_(fill)


@operation
def stains(
    images: Tensor, h: Tensor, e: Tensor, d: Tensor, more_h: Tensor, more_e: Tensor, more_d: Tensor
) -> Tensor:
    """Split a pixel's optical density into three stains, scale and shift each, and recombine."""
    gains = torch.cat([h, e, d], dim=3)
    offsets = torch.cat([more_h, more_e, more_d], dim=3)
    density = -images.clamp(min=1 / 255).log().movedim(1, -1)
    amounts = density @ send(STAINS.inverse(), images) * gains + offsets
    return (-amounts @ send(STAINS, images)).exp().movedim(-1, 1)


def _places(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's number as (H, 1), and each column's as (W,)."""
    down, across = (torch.arange(length, device=images.device) for length in images.shape[2:])
    return down[:, None], across


def turn(degrees: float, aspect: float, fill: float) -> Step:
    """Clockwise about the centre. `aspect` is the width over the height."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    return affine, cos, sin / aspect, 0, -sin * aspect, cos, 0, fill


def shear(x: float, y: float, aspect: float, fill: float, about: float = 0.0) -> Step:
    """Shear by the slope `x` or `y`. `about` is 0 for the centre, and −1 for the top left."""
    x = x / aspect
    y = y * aspect
    return affine, 1, x, -x * about, y, 1, -y * about, fill


def shift(x: float, y: float, fill: float) -> Step:
    """Shift by shares of the width and of the height."""
    return affine, 1, 0, -2 * x, 0, 1, -2 * y, fill
