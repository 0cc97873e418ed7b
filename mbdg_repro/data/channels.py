"""Between RGB and the digits' channels: one is grey, and two are red and green."""

import torch.nn.functional as F
from torch import Tensor


def to_rgb(images: Tensor) -> Tensor:
    """(N, C, H, W) → (N, 3, H, W)."""
    if images.shape[1] == 2:
        return F.pad(images, (0, 0, 0, 0, 0, 1))
    return images.expand(-1, 3, -1, -1)


def from_rgb(images: Tensor, channels: int) -> Tensor:
    """(N, 3, H, W) floats → (N, channels, H, W)."""
    return images.mean(dim=1, keepdim=True) if channels == 1 else images[:, :channels]
