"""The transformations that really separate the digit domains. Using one is prior knowledge."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Batch
from ..tensors import send
from .base import Transformation
from .registry import register_transformation


class Recolouring(Transformation):
    """Puts the digit in channel e ∈ {0, 1}."""

    saved_as = "recolouring"

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        return images.amax(dim=1, keepdim=True) * F.one_hot(codes, 2)[:, :, None, None]

    def draw_codes(self, count: int) -> Tensor:
        return torch.randint(2, (count,))

    def codes_towards(self, batch: Batch, examples: Batch) -> Tensor:
        return examples.images.sum(dim=(2, 3)).argmax(dim=1)


class Rotation(Transformation):
    """Turns the image counter-clockwise by e degrees: equation (107) of MBDG.

    Codes are uniform in ±75°, which is just enough to take any domain to any other. The paper's
    whole circle would ask for the same prediction on a 6 and a 9.
    """

    saved_as = "rotation"
    LIMIT = 75.0

    def __init__(self, source_angles: Sequence[float] = ()) -> None:
        self.source_angles = list(source_angles)

    def sizes(self) -> dict[str, Any]:
        return {"source_angles": self.source_angles}

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        radians = codes.to(images.dtype).deg2rad()
        cos = radians.cos()
        sin = radians.sin()
        zero = torch.zeros_like(radians)
        matrices = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, align_corners=False).clamp(0, 1)

    def draw_codes(self, count: int) -> Tensor:
        return torch.empty(count).uniform_(-self.LIMIT, self.LIMIT)

    def codes_towards(self, batch: Batch, examples: Batch) -> Tensor:
        angles = send(torch.tensor(self.source_angles), batch.images)
        return angles[examples.domains] - angles[batch.domains]


@register_transformation(
    "known",
    benchmarks=("colored-mnist", "rotated-mnist"),
    aims=True,
    does="changes a digit as the benchmark's own domains do",
)
def known(dataset: str, sources: Sequence[str]) -> Transformation:
    if dataset.startswith("colored-mnist"):
        return Recolouring()
    return Rotation([float(name) for name in sources])
