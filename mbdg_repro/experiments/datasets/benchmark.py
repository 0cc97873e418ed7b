"""Named domains of labelled images, each split by the trial."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from torch import Tensor

from mbdg_repro.core.seeding import stream
from mbdg_repro.core.settings import Settings
from mbdg_repro.core.tensors import move, resize
from mbdg_repro.experiments.spec import OOD_VALIDATION, VALIDATION_SHARE, RunSpec

NO_REGION = -1


@dataclass(frozen=True)
class Split:
    """Some rows of an array of 8-bit images, with their labels."""

    array: NDArray[Any]
    """(M, C, H, W). Shared between splits, and may be memory-mapped.

    Stored features take the place of images as floats, (M, 1 + draws, F, 1).
    """
    rows: Tensor
    """(N,) positions in `array`."""
    labels: Tensor
    """(N,) class indices."""
    pixels: int | None = None
    """The size that `images` gives, if the array has another."""
    regions: Tensor | None = None
    """(N,) the groups of FMoW's worst-region accuracy."""

    @classmethod
    def joined(cls, splits: Sequence["Split"]) -> "Split":
        """One split, from several that share their array."""
        rows = torch.cat([split.rows for split in splits])
        labels = torch.cat([split.labels for split in splits])
        return cls(splits[0].array, rows, labels, splits[0].pixels)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, positions: Tensor | slice) -> "Split":
        rows = self.rows[positions]
        labels = self.labels[positions]
        regions = None if self.regions is None else self.regions[positions]
        return replace(self, rows=rows, labels=labels, regions=regions)

    def images(self, device: torch.device | None = None) -> Tensor:
        """(N, C, H, W) in [0, 1]. They travel to `device` as bytes."""
        stored = torch.from_numpy(self.array[self.rows.numpy()])
        return self.from_bytes(stored if device is None else move(stored, device))

    def from_bytes(self, stored: Tensor) -> Tensor:
        images = stored if stored.is_floating_point() else stored.float().div_(255)
        return images if self.pixels is None else resize(images, self.pixels)

    def chunks(self, size: int) -> Iterator["Split"]:
        return (self[start : start + size] for start in range(0, len(self), size))


@dataclass(frozen=True)
class Domain:
    """DomainBed's "in" and "out" splits. A held-out domain is scored on its `train` split."""

    name: str
    train: Split
    validation: Split
    test: Split | None = None
    """The images that the user set aside for testing. They are scored, and never selected on."""
    repeats: Mapping[str, int] = field(default_factory=dict)
    """By part: how many images were taken out, since a run knows them or their group."""
    redraw: Callable[[Sequence[str]], NDArray[Any]] | None = None
    """For rotated digits: its array, with each image as one of the named domains has it."""

    @property
    def parts(self) -> dict[str, Split]:
        parts = {"train": self.train, "validation": self.validation}
        return parts if self.test is None else parts | {"test": self.test}

    @property
    def whole(self) -> Split:
        return Split.joined(list(self.parts.values()))


class Origin(Settings):
    """The arguments of `load` with which another process opens the same data."""

    data: str
    class_map: dict[str, str]
    skip_unreadable: bool
    columns: dict[str, str] = Field(default_factory=dict)
    layout: str | None = None
    white: PositiveInt | Literal["own"] | None = None
    pool_splits: bool = False
    groups_by_domain: bool = False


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
    origin: Origin
    is_labelled = True
    white: int | Literal["own"] | None = None
    official_held_out: tuple[str, ...] = ()
    """If the benchmark's protocol fixes the test domains: those."""
    skipped: Mapping[str, str] = MappingProxyType({})
    """Files that are left out, each with the reason."""
    cautions: Sequence[str] = ()
    """What is amiss in the files, for whoever reads a score on them."""

    def sources(self, held_out: Sequence[str]) -> tuple[str, ...]:
        """The domains that a run which holds out `held_out` trains on."""
        unseen = [*held_out, OOD_VALIDATION] if self.official_held_out else held_out
        return tuple(name for name in self.domains if name not in unseen)

    def prepare(self, pixels: int) -> None:  # noqa: B027
        """Say which size is coming, so that one pass over the files serves the fingerprint too."""

    def identical(self, held_out: Sequence[str]) -> int:
        """How many images of those domains have the same pixels as one of a source domain."""
        return 0

    def require_fit(self, spec: RunSpec) -> None:  # noqa: B027
        """Raise `InputError` if `spec` would be left with nothing to train on or to score."""

    def domains_for(self, spec: RunSpec) -> list[Domain]:
        """Every domain as `spec` trains on it and scores it."""
        split = (spec.trial, spec.pixels, spec.validation_share)
        return [self.domain(name, *split) for name in self.domains]

    def sources_for(self, spec: RunSpec) -> list[Domain]:
        """The domains that `spec` trains on, with nothing left out."""
        split = (spec.trial, spec.pixels, spec.validation_share)
        return [self.domain(name, *split) for name in self.sources(spec.held_out)]

    def with_white(self, white: int | Literal["own"]) -> "Benchmark":
        """The same files, with that value as white. Only the user's own have over 8 bits."""
        return self

    def numbers(self, split: Split) -> list[int]:
        """A digest of each image's pixels. Only image files have them."""
        raise NotImplementedError

    def groups(self, split: Split) -> NDArray[np.int64] | None:
        """Each image's `units`, if the data has groups such as patients."""
        return None

    def units(self, split: Split) -> NDArray[np.int64]:
        """For each image, a number that it shares with its copies and its group."""
        return split.rows.numpy()

    def traces(self, split: Split) -> dict[str, Tensor]:
        """Fingerprints by which these images are recognised in other data. Digits have none."""
        return {}

    def repeats(self, split: Split, traces: Mapping[str, Tensor]) -> Tensor:
        """For each image: whether it is among those of `traces`, or a copy, or of their groups."""
        return torch.zeros(len(split), dtype=torch.bool)

    @abstractmethod
    def domain(self, name: str, trial: int, pixels: int, share: float = VALIDATION_SHARE) -> Domain:
        """The domain `name` as `trial` splits it, with images of `pixels` × `pixels`."""


def split_domain(name: str, everything: Split, trial: int, share: float) -> Domain:
    """Set a random `share` aside for validation."""
    order = torch.randperm(len(everything), generator=stream(trial, "split", name))
    cut = int(share * len(everything))
    return Domain(name, train=everything[order[cut:]], validation=everything[order[:cut]])
