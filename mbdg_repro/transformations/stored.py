"""G on stored features: its draws were made beforehand, and are only looked up."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mbdg_repro.transformations import Transformation


@dataclass
class StoredDraws(Transformation):
    """An "image" is (1 + draws, F, 1): its own features, and then those of each draw."""

    draws: int

    def __call__(self, images: Tensor, codes: Tensor) -> Tensor:
        return images.take_along_dim(codes[:, None, None, None], dim=1).expand_as(images)

    def draw_codes(self, count: int) -> Tensor:
        return 1 + torch.randint(self.draws, (count,))
