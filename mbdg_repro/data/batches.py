"""What training sees: batches from the source domains, a pure function of trial and step."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mbdg_repro.data.augmentation import domainbed_augmentation
from mbdg_repro.data.benchmark import Domain, Split
from mbdg_repro.devices import move
from mbdg_repro.seeding import seeded, stream


@dataclass(frozen=True)
class Batch:
    """B images from each of K domains, one domain after another."""

    images: Tensor
    """(K·B, C, H, W) in [0, 1]."""
    labels: Tensor
    """(K·B,) class indices."""
    domains: Tensor
    """(K·B,) positions in the list of source domains."""
    step: int = 0
    """How many updates came before this one."""
    partners: Tensor | None = None
    """(K·B, C, H, W): for each image, another training image of its class, from any domain."""

    @classmethod
    def of(cls, splits: Sequence[Split], step: int = 0) -> "Batch":
        """Every image of `splits`, which stand for one domain each."""
        sizes = torch.tensor([len(split) for split in splits])
        return cls(
            images=torch.cat([split.images() for split in splits]),
            labels=torch.cat([split.labels for split in splits]),
            domains=torch.arange(len(splits)).repeat_interleave(sizes),
            step=step,
        )

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: move(tensor, device))

    def pinned(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def __getitem__(self, positions: Tensor | slice) -> "Batch":
        rows = move(positions, self.images.device) if torch.is_tensor(positions) else positions
        return self._map(lambda tensor: tensor[rows])

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        fields = vars(self).items()
        changed: dict[str, Any] = {name: change(v) for name, v in fields if torch.is_tensor(v)}
        return replace(self, **changed)


class Sources:
    """The training splits of the source domains. Nothing else reaches an algorithm."""

    def __init__(
        self, domains: list[Domain], trial: int, partners: bool = False, augment: bool = False
    ) -> None:
        self.augment = augment
        self.splits = {domain.name: domain.train for domain in domains}
        self.trial = trial
        self.classmates = Classmates(list(self.splits.values())) if partners else None

    def batch(self, step: int, size: int) -> Batch:
        """`size` images from each domain, drawn with replacement."""
        return self.augmented(self.plain_batch(step, size))

    def plain_batch(self, step: int, size: int) -> Batch:
        """Before augmentation. It touches no global generator, so any thread may call it."""
        splits = list(self.splits.values())
        positions = [
            torch.randint(len(split), (size,), generator=stream(self.trial, name, step))
            for name, split in self.splits.items()
        ]
        batch = Batch.of([split[own] for split, own in zip(splits, positions, strict=True)], step)
        if self.classmates is None:
            return batch
        draws = stream(self.trial, "partners", step, 0)
        partners = self.classmates.draw(batch.domains, torch.cat(positions), draws)
        return replace(batch, partners=partners)

    def augmented(self, batch: Batch) -> Batch:
        changed: dict[str, Any] = {}
        for role in ("images", "partners"):
            if self.augment and (images := getattr(batch, role)) is not None:
                with seeded(self.trial, "augment", role, batch.step):
                    changed[role] = domainbed_augmentation(images)
        return replace(batch, **changed)


class Classmates:
    """Finds, for an image of the pooled splits, another image of the same class."""

    def __init__(self, splits: list[Split]) -> None:
        self.splits = splits
        sizes = torch.tensor([len(split) for split in splits])
        self.offsets = sizes.cumsum(0) - sizes
        self.labels = torch.cat([split.labels for split in splits])
        self.by_class = self.labels.argsort(stable=True)
        self.ranks = self.by_class.argsort()
        self.counts = self.labels.bincount()
        self.starts = self.counts.cumsum(0) - self.counts

    def draw(self, domains: Tensor, positions: Tensor, draws: torch.Generator) -> Tensor:
        """Uniform over the rest of the class. Only an image alone in its class gets itself."""
        own = self.offsets[domains] + positions
        start, count = self.starts[self.labels[own]], self.counts[self.labels[own]]
        jump = 1 + torch.randint(2**62, own.shape, generator=draws) % (count - 1).clamp(min=1)
        return self._images(self.by_class[start + (self.ranks[own] - start + jump) % count])

    def _images(self, pooled: Tensor) -> Tensor:
        domains = torch.searchsorted(self.offsets, pooled, right=True) - 1
        parts = [
            split[pooled[domains == domain] - self.offsets[domain]].images()
            for domain, split in enumerate(self.splits)
        ]
        return torch.cat(parts)[domains.argsort(stable=True).argsort()]


def feed(
    sources: Sources, steps: range, size: int, device: torch.device, prefetch: bool
) -> Generator[Batch, None, None]:
    """With `prefetch`, a thread reads the next batch into pinned memory while a step trains."""

    def read(step: int) -> Batch:
        batch = sources.plain_batch(step, size)
        if device.type != "cuda":
            return batch
        with torch.cuda.device(device):
            return batch.pinned()

    if not prefetch:
        yield from (sources.augmented(read(step).to(device)) for step in steps)
        return
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(read, steps.start)
        for step in steps:
            batch, coming = coming.result(), thread.submit(read, step + 1)
            # Augmentation draws from the global generators, so it stays on this thread.
            yield sources.augmented(batch.to(device))
