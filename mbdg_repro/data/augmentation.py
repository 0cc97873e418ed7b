"""DomainBed's augmentation of training images, on a whole batch at once.

The draws are torchvision's, made for each image on the CPU. The rest is on the images' device.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import ColorJitter, RandomResizedCrop

from mbdg_repro.data.benchmark import from_rgb, to_rgb
from mbdg_repro.devices import send

FACTORS, HUES = [0.7, 1.3], [-0.3, 0.3]


@dataclass(frozen=True)
class Draw:
    box: tuple[int, int, int, int]
    """Top, left, height and width."""
    flip: bool
    order: list[int]
    strengths: list[float]
    """Of brightness, contrast, saturation and hue."""
    grey: bool

    @classmethod
    def for_image(cls, image: Tensor) -> "Draw":
        box = RandomResizedCrop.get_params(image, [0.7, 1.0], [3 / 4, 4 / 3])
        flip = bool(torch.rand(1) < 0.5)
        order, *strengths = ColorJitter.get_params(FACTORS, FACTORS, FACTORS, HUES)
        return cls(box, flip, order.tolist(), strengths, bool(torch.rand(1) < 0.1))


def domainbed_augmentation(images: Tensor) -> Tensor:
    """(N, C, H, W) in [0, 1]: a crop, a flip, a colour jitter and sometimes grey."""
    draws = [Draw.for_image(image) for image in images]
    result = _crop(to_rgb(images), draws)

    def change(chosen: list[bool], adjust: Callable[[Tensor, Tensor], Tensor], by: Tensor) -> None:
        if any(chosen):
            rows = torch.tensor(chosen).nonzero()[:, 0]
            strengths, rows = send(by[rows, None, None, None], result), send(rows, result)
            result[rows] = adjust(result[rows], strengths).clamp_(0, 1)

    strengths = torch.tensor([draw.strengths for draw in draws])
    for turn in range(len(ADJUSTMENTS)):
        for kind, adjust in enumerate(ADJUSTMENTS):
            change([draw.order[turn] == kind for draw in draws], adjust, strengths[:, kind])
    change([draw.grey for draw in draws], _saturation, torch.zeros(len(draws)))
    return from_rgb(result, images.shape[1])


def _crop(images: Tensor, draws: list[Draw]) -> Tensor:
    """Each box, enlarged bilinearly to the image's size and perhaps mirrored."""
    top, left, height, width = torch.tensor([draw.box for draw in draws]).T[:, :, None]

    def positions(start: Tensor, length: Tensor, size: int) -> Tensor:
        inside = ((torch.arange(size) + 0.5) * length / size - 0.5).clamp(min=0)
        return (2 * (start + inside.minimum(length - 1)) + 1) / size - 1

    down, across = positions(top, height, images.shape[2]), positions(left, width, images.shape[3])
    across = across.flip(1).where(torch.tensor([[draw.flip] for draw in draws]), across)
    axes = torch.broadcast_tensors(send(across, images)[:, None], send(down, images)[:, :, None])
    return F.grid_sample(images, torch.stack(axes, dim=-1), align_corners=False)


def _grey(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def _contrast(images: Tensor, factors: Tensor) -> Tensor:
    return _grey(images).mean(dim=(2, 3), keepdim=True).lerp(images, factors)


def _saturation(images: Tensor, factors: Tensor) -> Tensor:
    return _grey(images).lerp(images, factors)


def _hue(images: Tensor, turns: Tensor) -> Tensor:
    """Move each pixel around the colour hexagon, keeping its largest and smallest channel."""
    red, green, blue = images.split(1, dim=1)
    top = images.amax(dim=1, keepdim=True)
    chroma = top - images.amin(dim=1, keepdim=True)
    off_red = torch.where(top == green, 2 * chroma + blue - red, 4 * chroma + red - green)
    sixths = torch.where(top == red, green - blue, off_red) / chroma.clamp(min=1e-12) + 6 * turns
    # A channel is full within one sixth of its own hue, and empty from two sixths on.
    away = ((torch.cat([sixths + 3, sixths + 1, sixths - 1], dim=1) % 6) - 3).abs_()
    return top - chroma * (away - 1).clamp_(0, 1)


ADJUSTMENTS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    torch.mul,
    _contrast,
    _saturation,
    _hue,
)
