"""Hand-written transformations as G: MBDG's appendix E.1, H&E stain jitter, and the user's own.

The appendix names the operations and gives no strengths, so the ranges are ours.
"""

from collections.abc import Callable, Mapping
from functools import partial
from random import Random
from typing import Any, TypeVar

import torch
from torch import Tensor

from mbdg_repro.data import operations as op
from mbdg_repro.data.benchmark import from_rgb, to_rgb
from mbdg_repro.errors import InputError
from mbdg_repro.plugins import note_code
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import LEARNED_BY
from mbdg_repro.transformations import Transformation
from mbdg_repro.transformations.colour import HueTurn

ImageFunction = Callable[[Tensor], Tensor]
"""A batch (N, C, H, W) in [0, 1] → a batch of the same shape and range. It may draw at random."""
Recipe = Callable[["Draws", int, int], list[op.Step]]
"""From one image's source of random strengths, its height and its width, to its steps."""

STAIN_JITTER = 0.1
GREY = 0.5
ROUNDING = 1e-3


class Draws(Random):
    """One image's random amounts, which grow with `strength`."""

    def __init__(self, code: int, strength: float = 1.0) -> None:
        super().__init__(code)
        self.strength = strength

    def amount(self, low: float, high: float) -> float:
        return self.strength * self.uniform(low, high)

    def factor(self, spread: float) -> float:
        return max(0, 1 + self.amount(-spread, spread))

    def perhaps(self, *step: float) -> list[op.Step]:
        """For an operation with no amount. A strength under 1 is its probability."""
        return [step if self.strength >= 1 or self.random() < self.strength else (op.NOTHING,)]


class Seeded(Transformation):
    """A code is the seed of one image's draws. Python reads it, so it stays on the CPU."""

    def draw_codes(self, count: int) -> Tensor:
        return torch.randint(2**62, (count,))

    def sample(self, images: Tensor) -> Tensor:
        return self(images, self.draw_codes(len(images)))


class Batched(Seeded):
    """Each image draws its steps on the host, and the device takes them for the whole batch."""

    def __init__(self, recipe: Recipe, strength: float = 1.0) -> None:
        self.recipe, self.strength = recipe, strength

    def at_strength(self, strength: float) -> "Batched":
        return Batched(self.recipe, strength)

    @torch.no_grad()
    def __call__(self, images: Tensor, codes: Tensor) -> Tensor:
        changed = to_rgb(images).clone()
        drawn = [self.recipe(Draws(c, self.strength), *images.shape[2:]) for c in codes.tolist()]
        for steps in zip(*drawn, strict=True):
            op.carry_out(changed, op.plan_of(steps))
        return from_rgb(changed, images.shape[1])


class Fixed(Seeded):
    """From a function of one RGB image in [0, 1] and of the source of its random strengths."""

    def __init__(self, operation: Callable[[Tensor, Random], Tensor]) -> None:
        self.operation = operation

    @torch.no_grad()
    def __call__(self, images: Tensor, codes: Tensor) -> Tensor:
        pairs = zip(to_rgb(images), codes.tolist(), strict=True)
        changed = torch.stack([self.operation(image, Random(code)) for image, code in pairs])
        return from_rgb(changed.clamp(0, 1), images.shape[1])


class OwnTransformation(Seeded):
    """Calls the function on one image at a time, with the global generators seeded by its code.

    So each image gets its own draw, even from a torchvision transform.
    """

    def __init__(self, function: ImageFunction) -> None:
        self.function = function

    @torch.no_grad()
    def __call__(self, images: Tensor, codes: Tensor) -> Tensor:
        changed = []
        for image, code in zip(images.split(1), codes.tolist(), strict=True):
            with seeded(code, device=images.device):
                changed.append(self._checked(self.function(image.clone()), image))
        joined = torch.cat(changed).to(images)
        if not ((joined > -ROUNDING) & (joined < 1 + ROUNDING)).all():
            raise InputError(
                f"The transformation gave values from {joined.min():.3g} to {joined.max():.3g}. "
                "It must stay in [0, 1]: clamp its result, and leave normalising to the backbone."
            )
        return joined.clamp(0, 1)

    @staticmethod
    def _checked(result: object, image: Tensor) -> Tensor:
        if isinstance(result, Tensor) and result.shape == image.shape:
            return result
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"Given a tensor of shape {tuple(image.shape)}, the transformation must return one of "
            f"that shape, not {got}."
        )


def _enhance(kind: int, spread: float = 0.9) -> Recipe:
    return lambda draws, h, w: [(kind, draws.factor(spread))]


def _cut_out(draws: Draws, height: int, width: int) -> list[op.Step]:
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


def _rand_augment(recipes: Mapping[str, Recipe], draws: Draws, *size: int) -> list[op.Step]:
    """Two operations. torchvision's RandAugment has another list of them, and no subsets."""
    chosen = draws.choices(list(recipes.values()), k=2)
    return [step for recipe in chosen for step in recipe(draws, *size)]


def _brightness_and_contrast(draws: Draws, height: int, width: int) -> list[op.Step]:
    return [(kind, draws.factor(0.5)) for kind in (op.brightness, op.contrast)]


def _stain(draws: Draws, height: int, width: int) -> list[op.Step]:
    noise = [draws.amount(-STAIN_JITTER, STAIN_JITTER) for _ in range(6)]
    return [(op.stains, *(1 + each for each in noise[:3]), *noise[3:])]


FIXED: dict[str, Transformation] = {
    "cj": Batched(_enhance(op.saturation)),
    "b+c": Batched(_brightness_and_contrast),
    "ra": Batched(partial(_rand_augment, COLOUR | GEOMETRY)),
    "ra-geom": Batched(partial(_rand_augment, GEOMETRY)),
    "ra-color": Batched(partial(_rand_augment, COLOUR)),
    "stain": Batched(_stain),
    "hue": HueTurn(),
}
Definition = TypeVar("Definition", bound=Callable[..., Any])


def register_transformation(name: str) -> Callable[[Definition], Definition]:
    """Decorates an `ImageFunction`, or a subclass of `Transformation` that takes no argument."""

    def register(definition: Definition) -> Definition:
        if not isinstance(name, str) or name in (*LEARNED_BY, "known") or ":" in name:
            raise InputError(f"A G cannot be called {name!r}. Give it a plain, new name.")
        made = definition() if isinstance(definition, type) else definition
        FIXED[name] = made if isinstance(made, Transformation) else OwnTransformation(made)
        note_code("G", name, definition)
        return definition

    return register
