"""Domain transformations G(x, e): the interface, and beside it known, fixed and learned ones."""

from abc import ABC, abstractmethod

from torch import Tensor

from mbdg_repro.data import Batch
from mbdg_repro.devices import send
from mbdg_repro.errors import InputError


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
        raise InputError("Only the colour G and the built-in fixed ones have a strength.")

    def sample(self, images: Tensor) -> Tensor:
        """GenerateImage of MBDG's Algorithm 1: each image under a fresh random code."""
        return self(images, send(self.draw_codes(len(images)), images))
