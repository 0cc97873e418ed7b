"""A G made from a function of the user's."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.base import Seeded

ImageFunction = Callable[[Tensor], Tensor]
"""A batch (N, C, H, W) in [0, 1] → a batch of the same shape and range. It may draw at random."""
ROUNDING = 1e-3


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


def on_device(function: ImageFunction, device: torch.device) -> ImageFunction:
    """A module is copied, so that the user's own stays where it is."""
    return copy.deepcopy(function).to(device) if isinstance(function, nn.Module) else function
