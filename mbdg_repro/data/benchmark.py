"""Named domains of labelled images, each split by the trial."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from mbdg_repro.seeding import stream

VALIDATION_SHARE = 0.2


@dataclass(frozen=True)
class Split:
    """Some rows of an array of 8-bit images, with their labels."""

    array: NDArray[np.uint8]
    """(M, C, H, W). Shared between splits, and may be memory-mapped."""
    rows: Tensor
    """(N,) positions in `array`."""
    labels: Tensor
    """(N,) class indices."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, positions: Tensor | slice) -> "Split":
        return replace(self, rows=self.rows[positions], labels=self.labels[positions])

    def images(self) -> Tensor:
        """(N, C, H, W) in [0, 1]."""
        return torch.from_numpy(self.array[self.rows.numpy()]).float().div_(255)

    def chunks(self, size: int) -> Iterator["Split"]:
        return (self[start : start + size] for start in range(0, len(self), size))


@dataclass(frozen=True)
class Domain:
    """DomainBed's "in" and "out" splits. A held-out domain is scored on its `train` split."""

    name: str
    train: Split
    validation: Split


class Benchmark(ABC):
    """A dataset of named domains. Images are only read when a domain is asked for."""

    name: str
    families: tuple[str, ...]
    """The parts of a profile that apply, from general to specific."""
    fingerprint: str
    """Changes when the content changes, and not when the files move."""
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    channels: int

    @abstractmethod
    def domain(self, name: str, trial: int, pixels: int) -> Domain:
        """The domain `name` as `trial` splits it, with images of `pixels` × `pixels`."""


def split_domain(name: str, everything: Split, trial: int) -> Domain:
    """Set a random fifth aside for validation."""
    order = torch.randperm(len(everything), generator=stream(trial, "split", name))
    cut = int(VALIDATION_SHARE * len(everything))
    return Domain(name, train=everything[order[cut:]], validation=everything[order[:cut]])


def resize(images: Tensor, pixels: int) -> Tensor:
    """(N, C, H, W) floats → (N, C, pixels, pixels). Shrinking by a whole factor averages blocks."""
    height, width = images.shape[-2:]
    if height == width == pixels:
        return images
    if height == width and height % pixels == 0:
        return F.avg_pool2d(images, height // pixels)
    return F.interpolate(images, (pixels, pixels), mode="bilinear", antialias=pixels < height)
