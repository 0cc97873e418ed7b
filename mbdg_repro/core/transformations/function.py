"""A G made from a function of the user's."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..seeding import seeded
from ..tensors import is_in_range
from .base import Seeded

ImageFunction = Callable[[Tensor], Tensor]
"""A batch (N, C, H, W) in [0, 1] → a batch of the same shape and range. It may draw at random."""


class OwnTransformation(Seeded):
    """Calls the function on one image at a time, with the global generators seeded by its code.

    So each image gets its own draw, even from a torchvision transform.
    """

    def __init__(self, function: ImageFunction) -> None:
        self.function = function

    @torch.no_grad()
    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        changed = []
        for image, code in zip(images.split(1), codes.tolist(), strict=True):
            with seeded(code, device=images.device):
                changed.append(self.applied_to(image))
        return _in_range(torch.cat(changed))

    def applied_to(self, images: Tensor) -> Tensor:
        result = self.function(images.clone())
        if isinstance(result, Tensor) and result.shape == images.shape:
            return result.to(images)
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"Given a tensor of shape {tuple(images.shape)}, the transformation must return one of "
            f"that shape, not {got}."
        )


class BatchFunction(OwnTransformation):
    """`sample` calls the function once, on the whole batch."""

    @torch.no_grad()
    def sample(self, images: Tensor) -> Tensor:
        return _in_range(self.applied_to(images))


def _in_range(changed: Tensor) -> Tensor:
    if not is_in_range(changed):
        raise InputError(
            f"The transformation gave values from {changed.min():.3g} to {changed.max():.3g}. "
            "It must stay in [0, 1]: clamp its result, and leave normalising to the backbone."
        )
    return changed.clamp(0, 1)


def on_device(function: ImageFunction, device: torch.device) -> ImageFunction:
    """A module is copied, so that the user's own stays where it is."""
    return copy.deepcopy(function).to(device) if isinstance(function, nn.Module) else function
