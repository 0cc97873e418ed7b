"""Images as tensors: their device, precision, size, channels and normalisation."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import InputError

ROUNDING = 1e-3
TRUSTED = ContextVar("trusted", default=False)
CPU = torch.device("cpu")
PerChannel = float | Sequence[float] | Tensor | None
OVERSHOOT = 0.02
"""Half precision and cubic resizing take a pixel this far out of its range."""
STRAY_SHARE = 0.02
"""Of the values. Random erasing puts a few far outside, and a wrong mean or std puts many."""


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the CPU to `device`, without waiting for its queued work. MPS has to wait."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def send(tensor: Tensor, beside: Tensor) -> Tensor:
    """`move` to the device of `beside`. Floating-point numbers also take its type."""
    return move(tensor.to(beside.dtype) if tensor.is_floating_point() else tensor, beside.device)


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def require_shape_and_type(images: Tensor) -> None:
    if not (isinstance(images, Tensor) and images.ndim == 4 and len(images)):
        got = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"Images must be a tensor of shape (N, C, H, W), and not {got}.")
    if not images.is_floating_point():
        raise InputError(f"Images must be floats in [0, 1], not {images.dtype}. Divide by 255.")


def require_images(images: Tensor) -> None:
    """Refuse anything but (N, C, H, W) in [0, 1]."""
    require_shape_and_type(images)
    if TRUSTED.get() or images.is_meta or is_in_range(images):
        return
    raise InputError(
        f"Images must be in [0, 1], and these run from {images.min():.3g} to {images.max():.3g}. "
        "Scale them to that range. If your loader is normalising them, give its mean and std to "
        "the objective or to learn_transformation."
    )


def is_in_range(images: Tensor) -> bool:
    """The bounds are compared in float32. Half precision would round 1.001 to 1."""
    low, high = torch.stack(images.detach().aminmax()).float()
    slack = max(ROUNDING, 2 * torch.finfo(images.dtype).eps)
    return bool((low > -slack) & (high < 1 + slack))


@contextmanager
def trusting_images() -> Iterator[None]:
    """Skip the check of the images' range, since reading their values would stall a GPU."""
    token = TRUSTED.set(True)
    try:
        yield
    finally:
        TRUSTED.reset(token)


def resize(images: Tensor, size: int | Sequence[int]) -> Tensor:
    """Resize to a side, or a height and a width. Shrinking by a whole factor averages blocks."""
    height, width = images.shape[-2:]
    down, across = (size, size) if isinstance(size, int) else size
    if (height, width) == (down, across):
        return images
    factor = height // down
    if (height, width) == (factor * down, factor * across):
        return F.avg_pool2d(images, factor)
    shrinks = down < height or across < width
    return F.interpolate(images, (down, across), mode="bilinear", antialias=shrinks)


def to_rgb(images: Tensor) -> Tensor:
    """(N, C, H, W) → (N, 3, H, W)."""
    if images.shape[1] > 3:
        raise InputError(
            f"Images must be (N, C, H, W) with 1 to 3 channels, and not {tuple(images.shape)}."
        )
    if images.shape[1] == 2:
        return F.pad(images, (0, 0, 0, 0, 0, 1))
    return images.expand(-1, 3, -1, -1)


def from_rgb(images: Tensor, channels: int) -> Tensor:
    """(N, 3, H, W) floats → (N, channels, H, W)."""
    return images.mean(dim=1, keepdim=True) if channels == 1 else images[:, :channels]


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
