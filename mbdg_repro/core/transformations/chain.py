"""Several G, one after another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..seeding import seeded
from .base import Transformation

EXACT_IN_FLOAT32 = 2**24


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
