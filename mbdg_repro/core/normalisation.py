"""Between the images of a loader that normalises them, and images in [0, 1]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .errors import InputError
from .tensors import at_least_float32, require_images, require_shape_and_type, send

PerChannel = float | Sequence[float] | Tensor | None
OVERSHOOT = 0.02
"""Half precision and cubic resizing take a pixel this far out of its range."""
STRAY_SHARE = 0.02
"""Of the values. Random erasing puts a few far outside, and a wrong mean or std puts many."""


class Normalisation:
    """(x − mean) / std, as torchvision's Normalize. Without either, images stay as they are."""

    def __init__(self, mean: PerChannel, std: PerChannel) -> None:
        if (mean is None) != (std is None):
            raise InputError("Give both mean and std, as your loader's Normalize has them.")
        self.is_used = mean is not None
        self.mean = _per_channel(0.0 if mean is None else mean)
        self.std = _per_channel(1.0 if std is None else std)
        if not (self.mean.isfinite().all() and self.std.isfinite().all() and self.std.min() > 0):
            raise InputError(f"mean must be finite and std above 0, and they are {mean} and {std}.")

    def undo(self, images: Tensor) -> Tensor:
        """The loader's images in [0, 1], or an error that says why they are not."""
        if not self.is_used:
            require_images(images)
            return images
        require_shape_and_type(images)
        if {len(self.mean), len(self.std)} - {1, images.shape[1]}:
            raise InputError(
                f"The images have {images.shape[1]} channels, mean has {len(self.mean)} values and "
                f"std has {len(self.std)}. Give one value, or one for each channel."
            )
        precise = at_least_float32(images)
        plain = torch.addcmul(send(self.mean, precise), precise, send(self.std, precise))
        _require_nearly_in_range(plain)
        return plain.clamp(0, 1).to(images.dtype)

    def redo(self, images: Tensor) -> Tensor:
        """Images in [0, 1], as the loader would give them."""
        if not self.is_used:
            return images
        precise = at_least_float32(images)
        return ((precise - send(self.mean, precise)) / send(self.std, precise)).to(images.dtype)


def _per_channel(values: float | Sequence[float] | Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu").reshape(-1, 1, 1)


def _require_nearly_in_range(images: Tensor) -> None:
    low, high = map(float, images.detach().aminmax())
    if low > -OVERSHOOT and high < 1 + OVERSHOOT:
        return
    strays = ((images < -OVERSHOOT) | (images > 1 + OVERSHOOT)).float().mean()
    if strays > STRAY_SHARE or not images.isfinite().all():
        raise InputError(
            f"With this mean and std undone, the images run from {low:.3g} to {high:.3g}, and must "
            "be in [0, 1]. Give the mean and std of your loader's Normalize, for images in [0, 1]."
        )
