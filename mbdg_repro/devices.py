"""Choosing the device that a run trains on, and sending tensors to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mbdg_repro.errors import InputError, require_choice

CPU = torch.device("cpu")


def choose_device(name: str = "auto") -> torch.device:
    """`auto` takes CUDA, then MPS, then the CPU. Any other name must be present."""
    # A card can be counted and still be unusable, as under a driver that is too old.
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = [f"cuda:{index}" for index in range(cards)]
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if name == "auto":
        return torch.device(present[0])
    wanted = "cuda:0" if name == "cuda" else name
    if wanted not in present and name.startswith(("cuda", "mps")):
        raise InputError(
            f"PyTorch finds no device {name!r} here. Choose from: auto, {', '.join(present)}."
        )
    require_choice("device", wanted, ["auto", *present])
    return torch.device(wanted)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """From the CPU to `device`, without waiting for the work queued there. MPS has to wait."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def send(tensor: Tensor, beside: Tensor) -> Tensor:
    """`move` to the device of `beside`. Floating-point numbers also take its type."""
    return move(tensor.to(beside.dtype) if tensor.is_floating_point() else tensor, beside.device)


@contextmanager
def in_precision(precision: str) -> Iterator[None]:
    """For "float32": no TF32, which CUDA's convolutions use by default, and which keeps 10 bits."""
    flags: Any = (torch.backends.cudnn, torch.backends.cuda.matmul)
    flags = flags if precision == "float32" else ()
    before = [each.allow_tf32 for each in flags]
    for each in flags:
        each.allow_tf32 = False
    try:
        yield
    finally:
        for each, allowed in zip(flags, before, strict=True):
            each.allow_tf32 = allowed
