"""What training sees: batches from the source domains, a pure function of trial and step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mbdg_repro.data.benchmark import Domain
from mbdg_repro.seeding import stream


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

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device))

    def __getitem__(self, positions: Tensor) -> "Batch":
        return self._map(lambda tensor: tensor[positions])

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        fields = vars(self).items()
        changed: dict[str, Any] = {name: change(v) for name, v in fields if torch.is_tensor(v)}
        return replace(self, **changed)


class Sources:
    """The training splits of the source domains. Nothing else reaches an algorithm."""

    def __init__(self, domains: list[Domain], trial: int) -> None:
        self.splits = {domain.name: domain.train for domain in domains}
        self.trial = trial

    def batch(self, step: int, size: int) -> Batch:
        """`size` images from each domain, drawn with replacement."""
        drawn = [
            split[torch.randint(len(split), (size,), generator=stream(self.trial, name, step))]
            for name, split in self.splits.items()
        ]
        return Batch(
            images=torch.cat([split.images() for split in drawn]),
            labels=torch.cat([split.labels for split in drawn]),
            domains=torch.arange(len(drawn)).repeat_interleave(size),
            step=step,
        )
