"""What one training step is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from .tensors import move

Partners = bool | Literal["fixed"]
"""True: another image of the class, from any domain, drawn at every step. "fixed": one for good,
as in the DDG authors' code. That is the same digit at another angle, or else an image of its class
and domain."""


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
    """(K·B, C, H, W): for each image, another training image of its class. See `Partners`."""

    @classmethod
    def of(cls, domains: Sequence[Any], step: int = 0) -> "Batch":
        """Every image of `domains`, each of which has `images()` and `labels`."""
        sizes = torch.tensor([len(domain.labels) for domain in domains])
        return cls(
            images=torch.cat([domain.images() for domain in domains]),
            labels=torch.cat([domain.labels for domain in domains]),
            domains=torch.arange(len(domains)).repeat_interleave(sizes),
            step=step,
        )

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: move(tensor, device))

    def __getitem__(self, positions: Tensor | slice) -> "Batch":
        rows = move(positions, self.images.device) if torch.is_tensor(positions) else positions
        return self._map(lambda tensor: tensor[rows])

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        fields = vars(self).items()
        changed: dict[str, Any] = {name: change(v) for name, v in fields if torch.is_tensor(v)}
        return replace(self, **changed)
