"""What training sees: batches from the source domains, a pure function of trial and step."""

import math
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mbdg_repro.core.batch import Batch, Partners
from mbdg_repro.core.seeding import seeded, stream
from mbdg_repro.core.tensors import CPU, move
from mbdg_repro.experiments.datasets.benchmark import Domain, Split


class Sources:
    """The training splits of the source domains. Nothing else reaches an algorithm.

    An image is known by its position in the splits laid end to end. Redrawn splits come last.
    It reaches the device as bytes, and is made into floats and augmented there.
    """

    def __init__(
        self,
        domains: list[Domain],
        trial: int,
        partners: Partners = False,
        augment: Callable[[Tensor], Tensor] | None = None,
        balance_classes: bool = False,
    ) -> None:
        self.splits = {domain.name: domain.train for domain in domains}
        self.trial = trial
        self.augment = augment
        redrawn = _redrawn_splits(domains) if partners == "fixed" else []
        self.parts = [*self.splits.values(), *redrawn]
        sizes = torch.tensor([len(split) for split in self.parts])
        self.offsets = sizes.cumsum(0) - sizes
        self.labels = torch.cat([split.labels for split in self.parts])
        self.rows = torch.cat([split.rows for split in self.parts])
        self.classmates = Classmates(self.labels) if partners is True else None
        self.fixed_partners = self._fix_partners(redrawn) if partners == "fixed" else None
        self.balanced = {n: Classmates(s.labels) for n, s in self.splits.items() if balance_classes}
        self.first = domains[0].train
        self.resident = torch.empty(0)
        self.dtype = torch.from_numpy(np.empty(0, self.first.array.dtype)).dtype

    def keep_on(self, device: torch.device, room: int) -> bool:
        """Copy every image to `device`, if they take at most `room` bytes. Returns whether."""
        shape = (len(self.labels), *self.first.array.shape[1:])
        fits = math.prod(shape) * self.dtype.itemsize <= room
        if fits:
            resident = torch.empty(shape, dtype=self.dtype, device=device)
            for positions in torch.arange(len(resident)).split(1024):
                resident[positions[0] : positions[-1] + 1] = self._gather(positions, pinned=False)
            self.resident = resident
        return fits

    def batch(self, step: int, size: int, device: torch.device = CPU) -> Batch:
        """`size` images from each domain, drawn with replacement."""
        return self.finish(self.read(step, size, device), device)

    def read(self, step: int, size: int, device: torch.device) -> Batch:
        """Bytes: the images, and then their partners. Any thread may call it."""
        drawn = [self._draw(name, size, stream(self.trial, name, step)) for name in self.splits]
        positions = originals = (torch.stack(drawn) + self.offsets[: len(drawn), None]).flatten()
        if self.fixed_partners is not None:
            positions = torch.cat([originals, self.fixed_partners[originals]])
        if self.classmates is not None:
            draws = stream(self.trial, "partners", step, 0)
            positions = torch.cat([originals, self.classmates.draw(originals, draws)])
        if len(self.resident):
            stored = self.resident.index_select(0, move(positions, device))
        else:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                stored = self._gather(positions, pinned=device.type == "cuda")
        domains = torch.arange(len(drawn)).repeat_interleave(size)
        return Batch(stored, self.labels[originals], domains, step)

    def finish(self, stored: Batch, device: torch.device) -> Batch:
        """A batch, from what `read` gave. It draws from the global generators."""
        batch = stored.to(device)
        count = len(stored.labels)
        images = self.first.from_bytes(batch.images)
        if self.augment is not None:
            with seeded(self.trial, "augment", batch.step):
                images = self.augment(images)
        partners = images[count:] if len(images) > count else None
        return replace(batch, images=images[:count], partners=partners)

    def _fix_partners(self, redrawn: Sequence[Split]) -> Tensor:
        """For each position in the splits, that of its partner."""
        if redrawn:
            return torch.arange(len(self.labels) // 2, len(self.labels))
        partners = []
        for offset, (name, split) in zip(self.offsets, self.splits.items(), strict=True):
            draws = stream(self.trial, "fixed partners", name)
            partners.append(offset + Classmates(split.labels).draw(torch.arange(len(split)), draws))
        return torch.cat(partners)

    def _draw(self, domain: str, size: int, draws: torch.Generator) -> Tensor:
        if self.balanced:
            return self.balanced[domain].draw_evenly(size, draws)
        return torch.randint(len(self.splits[domain]), (size,), generator=draws)

    def _gather(self, positions: Tensor, pinned: bool) -> Tensor:
        shape = (len(positions), *self.first.array.shape[1:])
        stored = torch.empty(shape, dtype=self.dtype, pin_memory=pinned)
        domains = torch.searchsorted(self.offsets, positions, right=True) - 1
        arrays = [np.asarray(split.array) for split in self.parts]
        places = zip(domains.tolist(), self.rows[positions].tolist(), strict=True)
        np.stack([arrays[domain][row] for domain, row in places], out=stored.numpy())
        return stored


def _redrawn_splits(domains: Sequence[Domain]) -> list[Split]:
    """Each training split, with every image redrawn as another of these domains would have it."""
    redrawn = []
    for domain in domains:
        others = [other.name for other in domains if other is not domain]
        if domain.redraw is not None and others:
            redrawn.append(replace(domain.train, array=domain.redraw(others)))
    return redrawn


class Classmates:
    """Draws images among `labels` by their class."""

    def __init__(self, labels: Tensor) -> None:
        self.labels = labels
        self.by_class = labels.argsort(stable=True)
        self.ranks = self.by_class.argsort()
        self.counts = labels.bincount()
        self.starts = self.counts.cumsum(0) - self.counts

    def draw(self, positions: Tensor, draws: torch.Generator) -> Tensor:
        """Uniform over the rest of the class. Only an image alone in its class gets itself."""
        start = self.starts[self.labels[positions]]
        count = self.counts[self.labels[positions]]
        jump = 1 + torch.randint(2**62, positions.shape, generator=draws) % (count - 1).clamp(min=1)
        return self.by_class[start + (self.ranks[positions] - start + jump) % count]

    def draw_evenly(self, size: int, draws: torch.Generator) -> Tensor:
        """Deal the classes that are present in turn, from a random order. Then an image of each."""
        present = self.counts.nonzero().flatten()
        order = torch.randperm(len(present), generator=draws)
        classes = present[order[torch.arange(size) % len(present)]]
        within = torch.randint(2**62, (size,), generator=draws) % self.counts[classes]
        return self.by_class[self.starts[classes] + within]


def feed(
    sources: Sources, steps: range, size: int, device: torch.device, prefetch: bool
) -> Generator[Batch, None, None]:
    """The batches of these steps. With `prefetch`, a thread reads the next while one trains."""
    if not prefetch:
        yield from (sources.batch(step, size, device) for step in steps)
        return
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(sources.read, steps.start, size, device)
        for step in steps:
            stored = coming.result()
            coming = thread.submit(sources.read, step + 1, size, device)
            yield sources.finish(stored, device)
