"""What every G has: a way to draw codes, and to redraw images by them."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets import Batch
from mbdg_repro.experiments.devices import send


class Transformation(ABC):
    """G(x, e): the image x as it would look in the domain with code e. Never trained further."""

    seen: tuple[str, ...] = ()
    """The domains whose images G was learned from."""

    @abstractmethod
    def __call__(self, images: Tensor, codes: Tensor) -> Tensor:
        """(N, C, H, W) in [0, 1] and N codes → (N, C, H, W) in [0, 1]."""

    @abstractmethod
    def draw_codes(self, count: int) -> Tensor:
        """`count` random codes, from torch's global CPU generator."""

    def codes_towards(self, batch: Batch, examples: Batch) -> Tensor:
        """Codes that take each image of `batch` to the domain of its row in `examples`."""
        raise NotImplementedError(f"{type(self).__name__} cannot aim at a given domain.")

    def at_strength(self, strength: float) -> "Transformation":
        """A milder G under 1, and a stronger one above."""
        raise InputError(f"{type(self).__name__} has no strength.")

    def sample(self, images: Tensor) -> Tensor:
        """GenerateImage of MBDG's Algorithm 1: each image under a fresh random code."""
        return self.with_drawn(images, self.draw_codes(len(images)))

    def with_drawn(self, images: Tensor, codes: Tensor) -> Tensor:
        """The call, for codes that are still on the CPU."""
        return self(images, send(codes, images))


class Seeded(Transformation):
    """A code is the seed of one image's draws. Python reads it, so it stays on the CPU."""

    def draw_codes(self, count: int) -> Tensor:
        return torch.randint(2**62, (count,))

    def with_drawn(self, images: Tensor, codes: Tensor) -> Tensor:
        return self(images, codes)
