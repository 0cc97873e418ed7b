"""What every G has, and chains of several G."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..batch import Batch
from ..errors import InputError
from ..seeding import seeded
from ..tensors import at_least_float32, require_images, send, without_autocast
from . import saving

EXACT_IN_FLOAT32 = 2**24


class Transformation(nn.Module, ABC):
    """G(x, e): the image x as it would look in the domain with code e. It is frozen.

    A subclass writes `draw_codes` and `forward`. It need not call this class's `__init__`.
    """

    seen: tuple[str, ...] | None = ()
    """The domains whose images G was learned from, or None if nobody knows."""
    saved_as: str
    """The name of a built-in kind in a file, which may never change."""
    origin = ""
    """A name for those very images, if the caller that learned G had one."""

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # A dataclass calls no inherited __init__, and drops the hash that torch needs.
        cls.__hash__ = object.__hash__  # type: ignore[method-assign]
        G = super().__new__(cls)
        nn.Module.__init__(G)
        return G

    def __call__(self, images: Tensor, codes: Tensor) -> Tensor:
        """(N, C, H, W) in [0, 1] and N codes → (N, C, H, W) in [0, 1]."""
        require_images(images)
        weights = next(self.parameters(), None)
        if weights is not None:
            return super().__call__(images.to(weights.dtype), codes).to(images.dtype)
        # Half precision saves little without a network, and it would misplace a warp's pixels.
        with without_autocast(images.device):
            return super().__call__(at_least_float32(images), codes).to(images.dtype)

    @abstractmethod
    def draw_codes(self, count: int) -> Tensor:
        """`count` random codes, from torch's global CPU generator."""

    def codes_towards(self, batch: Batch, examples: Batch) -> Tensor:
        """Codes that take each image of `batch` to the domain of its row in `examples`."""
        raise NotImplementedError(f"{type(self).__name__} cannot aim at a given domain.")

    def at_strength(self, strength: float) -> "Transformation":
        """A milder G under 1, and a stronger one above."""
        raise InputError(f"{type(self).__name__} has no strength.")

    @torch.no_grad()
    def sample(self, images: Tensor) -> Tensor:
        """GenerateImage of MBDG's Algorithm 1: each image under a fresh random code."""
        return self.with_drawn(images, self.draw_codes(len(images)))

    def with_drawn(self, images: Tensor, codes: Tensor) -> Tensor:
        """The call, for codes that are still on the CPU."""
        return self(images, send(codes, images))

    def freeze(self) -> Self:
        """Turn off the gradients, the dropout and the running statistics of any layers it has."""
        for child in self.modules():
            child.training = False
        return self.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """G stays frozen when a module that holds it changes its mode."""
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, which `load_transformation` reads."""
        saving.save(self, Path(path).expanduser())

    def description(self) -> dict[str, Any]:
        """What its file holds besides the weights."""
        kind = vars(type(self)).get("saved_as")
        if kind is None:
            raise InputError(
                "This G is code of your own, which a file cannot hold. Register it under a name in "
                "a plug-in, or hand its function to fit."
            )
        return {"kind": kind, "sizes": self.sizes(), "seen": self.seen, "origin": self.origin}

    def sizes(self) -> dict[str, Any]:
        """All that `from_sizes` needs to build it again, but for its weights."""
        return {}

    @classmethod
    def from_sizes(cls, **sizes: Any) -> Self:
        return cls(**sizes)


class Seeded(Transformation):
    """A code is the seed of one image's draws. Python reads it, so it stays on the CPU."""

    def draw_codes(self, count: int) -> Tensor:
        return torch.randint(2**62, (count,))

    def with_drawn(self, images: Tensor, codes: Tensor) -> Tensor:
        return self(images, codes)


class Chain(Transformation):
    """A code is a row of floats, in which those of the links stand side by side."""

    def __init__(self, links: Sequence[Transformation]) -> None:
        self.links: Any = nn.ModuleList(links)
        names = dict.fromkeys(name for link in links for name in link.seen or ())
        self.seen = None if any(link.seen is None for link in links) else tuple(names)
        with seeded("the shapes of codes"):
            self.examples = [link.draw_codes(1) for link in links]

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        parts = codes.split([example.numel() for example in self.examples], dim=1)
        for link, part, example in zip(self.links, parts, self.examples, strict=True):
            own_codes = part.reshape(-1, *example.shape[1:]).to(example.dtype)
            images = link.with_drawn(images, own_codes)
        return images

    def draw_codes(self, count: int) -> Tensor:
        parts = []
        for link in self.links:
            codes = link.draw_codes(count)
            if not codes.is_floating_point():
                codes = codes.fmod(EXACT_IN_FLOAT32)
            parts.append(codes.reshape(count, -1).float())
        return torch.cat(parts, dim=1)

    def with_drawn(self, images: Tensor, codes: Tensor) -> Tensor:
        return self(images, codes)

    def description(self) -> dict[str, Any]:
        links = [link.description() for link in self.links]
        return {"kind": "chain", "links": links, "seen": self.seen}
