"""Giving a small generator's output the fine detail of a large image."""

import torch
from torch import Tensor

from .tensors import at_least_float32, resize

RIDGE = 1e-4
"""Added to the variance of each colour, so that colours which an image lacks map to nothing."""


def with_detail(images: Tensor, small: Tensor, redrawn: Tensor) -> Tensor:
    """`redrawn` at the size of `images`, plus what shrinking lost of those.

    The detail changes colour as its image did. Added as it was, it would tell a classifier the
    source's colours.

    Args:
        images: (N, C, H, W) in [0, 1].
        small: the same images at the generator's size, (N, C, h, w).
        redrawn: what the generator made of `small`.
    """
    size = images.shape[-2:]
    result = resize(redrawn, size)
    if max(size) > max(small.shape[-2:]):
        detail = images - resize(small, size)
        recoloured = colour_matrices(small, redrawn).to(detail) @ detail.flatten(2)
        result = result + recoloured.view(detail.shape).to(detail)
    return result.clamp(0, 1)


def colour_matrices(before: Tensor, after: Tensor) -> Tensor:
    """(N, C, C): for each image, the ridge regression of its centred pixels `after` on `before`."""
    x = _centred_pixels(at_least_float32(before))
    y = _centred_pixels(after.to(x.dtype))
    # These are no matrix products, which autocast and TF32 would round too coarsely to invert.
    variances = (x[:, :, None] * x[:, None]).mean(dim=3)
    covariances = (x[:, :, None] * y[:, None]).mean(dim=3)
    ridge = RIDGE * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    return torch.linalg.solve_ex(variances + ridge, covariances).result.mT


def _centred_pixels(images: Tensor) -> Tensor:
    """(N, C, H, W) → (N, C, H·W)."""
    pixels = images.flatten(2)
    return pixels - pixels.mean(dim=2, keepdim=True)
