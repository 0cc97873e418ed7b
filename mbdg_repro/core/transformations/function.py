"""A G made from a function of the user's."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..networks.classifiers import frozen_copy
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
        weights = next(self.parameters(), images)
        result = self.function(images.to(weights.dtype, copy=True))
        if isinstance(result, Tensor) and result.shape == images.shape:
            return result.to(images)
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"Given a tensor of shape {tuple(images.shape)}, the transformation must return one of "
            f"that shape, not {got}."
        )


class BatchFunction(OwnTransformation):
    """`sample` calls the function on the whole batch, unless its images would share one draw."""

    def __init__(self, function: ImageFunction) -> None:
        self.function = frozen_copy(function) if isinstance(function, nn.Module) else function
        self.shares_its_draws: bool | None = True if _is_of_torchvision(function) else None
        """None until the first batch shows it."""

    @torch.no_grad()
    def sample(self, images: Tensor) -> Tensor:
        before = torch.get_rng_state() if self.shares_its_draws is None else None
        parts = images.split(1) if self.shares_its_draws else [images]
        changed = torch.cat([self.applied_to(part) for part in parts])
        if before is not None:
            self.shares_its_draws = self._drew_once_for(images, before)
            if self.shares_its_draws:
                return self.sample(images)
        return _in_range(changed)

    def _drew_once_for(self, images: Tensor, before: Tensor) -> bool:
        """Whether it has drawn, and would draw no more for a batch of twice the size."""
        after = torch.get_rng_state()
        if torch.equal(before, after):
            return False
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(before)
            self.applied_to(torch.cat([images, images]))
            return torch.equal(torch.get_rng_state(), after)


def _is_of_torchvision(function: ImageFunction) -> bool:
    """Whether it is a torchvision transform, which takes a batch for the frames of one video."""
    parts = function.modules() if isinstance(function, nn.Module) else [function]
    return any(type(part).__module__.startswith("torchvision.transforms") for part in parts)


def _in_range(changed: Tensor) -> Tensor:
    if not is_in_range(changed):
        raise InputError(
            f"The transformation gave values from {changed.min():.3g} to {changed.max():.3g}. "
            "It must stay in [0, 1]: clamp its result, and leave normalising to the backbone."
        )
    return changed.clamp(0, 1)


def on_device(function: ImageFunction, device: torch.device) -> ImageFunction:
    """A module is copied and frozen, so that the user's own stays as it is."""
    return frozen_copy(function).to(device) if isinstance(function, nn.Module) else function
