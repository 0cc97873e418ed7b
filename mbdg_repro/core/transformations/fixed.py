"""Hand-written transformations as G: MBDG's appendix E.1, and H&E stain jitter.

The appendix names the operations and gives no strengths, so the ranges are ours.
"""

from collections.abc import Callable, Mapping
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from .. import operations as op
from ..tensors import from_rgb, to_rgb
from .base import Seeded
from .registry import register_transformation

Recipe = Callable[["Amounts", int, int], list[op.Step]]
"""From one image's source of random strengths, its height and its width, to its steps."""

STAIN_JITTER = 0.1
GREY = 0.5


class Amounts(Random):
    """One image's random amounts, which grow with `strength`."""

    def __init__(self, code: int, strength: float = 1.0) -> None:
        super().__init__(code)
        self.strength = strength

    def amount(self, low: float, high: float) -> float:
        return self.strength * self.uniform(low, high)

    def factor(self, spread: float) -> float:
        return max(0, 1 + self.amount(-spread, spread))

    def perhaps(self, *step: float) -> list[op.Step]:
        """Choose an operation that has no amount. A strength under 1 is its probability."""
        return [step if self.strength >= 1 or self.random() < self.strength else (op.NOTHING,)]


class Batched(Seeded):
    """A fixed G. Each image draws its steps on the host, and the device takes them together."""

    saved_as = "recipe"

    def __init__(self, name: str, strength: float = 1.0) -> None:
        self.name = name
        self.strength = strength

    def at_strength(self, strength: float) -> "Batched":
        return Batched(self.name, strength)

    def sizes(self) -> dict[str, Any]:
        return {"name": self.name, "strength": self.strength}

    @torch.no_grad()
    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        changed = to_rgb(images).clone()
        recipe, _ = RECIPES[self.name]  # Kept as an attribute, it could not be pickled.
        drawn = [recipe(Amounts(c, self.strength), *images.shape[2:]) for c in codes.tolist()]
        for steps in zip(*drawn, strict=True):
            op.carry_out(changed, op.plan_of(steps))
        return from_rgb(changed, images.shape[1])


def _enhance(kind: int, spread: float = 0.9) -> Recipe:
    return lambda draws, h, w: [(kind, draws.factor(spread))]


def _cut_out(draws: Amounts, height: int, width: int) -> list[op.Step]:
    side = min(height, width, max(1, round(draws.amount(0.1, 0.4) * width)))
    top, left = (draws.randint(0, length - side) for length in (height, width))
    return [(op.cut_out, top, left, side, GREY)]


COLOUR: dict[str, Recipe] = {
    "AutoContrast": lambda draws, h, w: draws.perhaps(op.autocontrast),
    "Equalize": lambda draws, h, w: draws.perhaps(op.equalize),
    "Invert": lambda draws, h, w: draws.perhaps(op.solarize, 0),
    "Posterize": lambda draws, h, w: draws.perhaps(op.posterize, 2 ** draws.randint(2, 6)),
    "Solarize": lambda draws, h, w: draws.perhaps(op.solarize, draws.random()),
    "SolarizeAdd": lambda draws, h, w: [(op.brighten_shadows, draws.amount(0, 110 / 255))],
    "Color": _enhance(op.saturation),
    "Contrast": _enhance(op.contrast),
    "Brightness": _enhance(op.brightness),
    "Sharpness": _enhance(op.sharpness),
}
GEOMETRY: dict[str, Recipe] = {
    "Rotate": lambda draws, h, w: [op.turn(draws.amount(-30, 30), w / h, GREY)],
    "ShearX": lambda draws, h, w: [op.shear(draws.amount(-0.3, 0.3), 0, w / h, GREY)],
    "ShearY": lambda draws, h, w: [op.shear(0, draws.amount(-0.3, 0.3), w / h, GREY)],
    "Cutout": _cut_out,
    "TranslateX": lambda draws, h, w: [op.shift(draws.amount(-0.3, 0.3), 0, GREY)],
    "TranslateY": lambda draws, h, w: [op.shift(0, draws.amount(-0.3, 0.3), GREY)],
}


def _rand_augment(recipes: Mapping[str, Recipe], draws: Amounts, *size: int) -> list[op.Step]:
    """Two operations. torchvision's RandAugment has another list of them, and no subsets."""
    chosen = draws.choices(list(recipes.values()), k=2)
    return [step for recipe in chosen for step in recipe(draws, *size)]


def _brightness_and_contrast(draws: Amounts, height: int, width: int) -> list[op.Step]:
    return [(kind, draws.factor(0.5)) for kind in (op.brightness, op.contrast)]


def _stain(draws: Amounts, height: int, width: int) -> list[op.Step]:
    noise = [draws.amount(-STAIN_JITTER, STAIN_JITTER) for _ in range(6)]
    return [(op.stains, *(1 + amount for amount in noise[:3]), *noise[3:])]


RECIPES: dict[str, tuple[Recipe, str]] = {
    "cj": (_enhance(op.saturation), "makes the colours stronger or paler"),
    "b+c": (_brightness_and_contrast, "changes brightness and contrast"),
    "ra": (partial(_rand_augment, COLOUR | GEOMETRY), "makes two changes of colour or geometry"),
    "ra-geom": (partial(_rand_augment, GEOMETRY), "turns, shears, shifts or covers an image"),
    "ra-color": (partial(_rand_augment, COLOUR), "makes two changes of colour or tone"),
    "stain": (_stain, "varies the amounts of a tissue slide's dyes"),
}
STRENGTH = "a factor on each random amount, and under 1 the chance of an operation without one"
for name, (_, does) in RECIPES.items():
    register_transformation(name, strength=STRENGTH, does=does)(Batched(name))
