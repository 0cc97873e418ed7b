"""Hand-written transformations as G: those of MBDG's appendix E.1, and H&E stain jitter.

The appendix names the operations and gives no strengths, so the ranges are ours.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from random import Random

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as vision

from mbdg_repro.data.benchmark import from_rgb, to_rgb
from mbdg_repro.devices import send
from mbdg_repro.transformations import Transformation

Operation = Callable[[Tensor, Random], Tensor]
"""One RGB image in [0, 1], and the source of its random strengths."""

STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
"""The optical density of haematoxylin, eosin and DAB in RGB (Ruifrok and Johnston, 2001)."""
STAIN_JITTER = 0.1
GREY = 0.5


class Fixed(Transformation):
    """A code is the seed of one image's draws, so every image of a batch gets its own."""

    codes_are_seeds = True

    def __init__(self, operation: Operation) -> None:
        self.operation = operation

    @torch.no_grad()
    def __call__(self, images: Tensor, codes: Tensor) -> Tensor:
        pairs = zip(to_rgb(images), codes.tolist(), strict=True)
        changed = torch.stack([self.operation(image, Random(code)) for image, code in pairs])
        return from_rgb(changed.clamp(0, 1), images.shape[1])

    def draw_codes(self, count: int) -> Tensor:
        return torch.randint(2**62, (count,))


def _enhance(adjust: Callable[[Tensor, float], Tensor], spread: float = 0.9) -> Operation:
    return lambda image, draws: adjust(image, 1 + draws.uniform(-spread, spread))


def _move(
    angle: float = 0, shear: tuple[int, int] = (0, 0), shift: tuple[int, int] = (0, 0)
) -> Operation:
    def operation(image: Tensor, draws: Random) -> Tensor:
        strength = draws.uniform(-1, 1)
        return vision.affine(
            image,
            angle=angle * strength,
            translate=[0.3 * strength * image.shape[-1] * axis for axis in shift],
            scale=1.0,
            shear=[math.degrees(math.atan(0.3 * strength)) * axis for axis in shear],
            interpolation=vision.InterpolationMode.BILINEAR,
            fill=[GREY],
        )

    return operation


def _cut_out(image: Tensor, draws: Random) -> Tensor:
    side = max(1, round(draws.uniform(0.1, 0.4) * image.shape[-1]))
    top, left = (draws.randint(0, length - side) for length in image.shape[-2:])
    return vision.erase(image, top, left, side, side, torch.tensor(GREY))


def _solarize_add(image: Tensor, draws: Random) -> Tensor:
    return torch.where(image < 0.5, image + draws.uniform(0, 110 / 255), image)


COLOUR: dict[str, Operation] = {
    "AutoContrast": lambda image, draws: vision.autocontrast(image),
    "Equalize": lambda image, draws: vision.equalize(image),
    "Invert": lambda image, draws: 1 - image,
    "Posterize": lambda image, draws: vision.posterize(image, draws.randint(2, 6)),
    "Solarize": lambda image, draws: vision.solarize(image, draws.random()),
    "SolarizeAdd": _solarize_add,
    "Color": _enhance(vision.adjust_saturation),
    "Contrast": _enhance(vision.adjust_contrast),
    "Brightness": _enhance(vision.adjust_brightness),
    "Sharpness": _enhance(vision.adjust_sharpness),
}
GEOMETRY: dict[str, Operation] = {
    "Rotate": _move(angle=30),
    "ShearX": _move(shear=(1, 0)),
    "ShearY": _move(shear=(0, 1)),
    "Cutout": _cut_out,
    "TranslateX": _move(shift=(1, 0)),
    "TranslateY": _move(shift=(0, 1)),
}


def _rand_augment(operations: Mapping[str, Operation], image: Tensor, draws: Random) -> Tensor:
    """Two operations. torchvision's RandAugment has another list of them, and no subsets."""
    for operation in draws.choices(list(operations.values()), k=2):
        image = operation(image, draws).clamp(0, 1)
    return image


def _brightness_and_contrast(image: Tensor, draws: Random) -> Tensor:
    image = _enhance(vision.adjust_brightness, 0.5)(image, draws)
    return _enhance(vision.adjust_contrast, 0.5)(image, draws)


def jitter_stains(image: Tensor, gains: Tensor, offsets: Tensor) -> Tensor:
    """Split a pixel's optical density into three stains, scale and shift each, and recombine."""
    density = -image.clamp(min=1 / 255).log().movedim(0, -1)
    amounts = density @ send(STAINS.inverse(), image) * send(gains, image) + send(offsets, image)
    return (-amounts @ send(STAINS, image)).exp().movedim(-1, 0)


def _stain(image: Tensor, draws: Random) -> Tensor:
    noise = torch.tensor([draws.uniform(-STAIN_JITTER, STAIN_JITTER) for _ in range(6)])
    return jitter_stains(image, 1 + noise[:3], noise[3:])


FIXED = {
    "cj": Fixed(_enhance(vision.adjust_saturation)),
    "b+c": Fixed(_brightness_and_contrast),
    "ra": Fixed(partial(_rand_augment, COLOUR | GEOMETRY)),
    "ra-geom": Fixed(partial(_rand_augment, GEOMETRY)),
    "ra-color": Fixed(partial(_rand_augment, COLOUR)),
    "stain": Fixed(_stain),
}
