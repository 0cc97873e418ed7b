"""Choosing the device that a run trains on, and sending tensors to it."""

import torch
from torch import Tensor

from mbdg_repro.errors import InputError, require_choice


def choose_device(name: str = "auto") -> torch.device:
    """`auto` takes CUDA, then MPS, then the CPU. Any other name must be present."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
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
