"""Choosing the device that a run trains on, and sending tensors to it."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from joblib import cpu_count

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.profiles import is_full_size

log = logging.getLogger(__name__)


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is faster than float32. On Intel's processors that takes AMX."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    able: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(able.get("amx_bf16" if "Intel" in able.get("cpu_name", "") else "avx512_bf16"))


def usable_gpus() -> list[str]:
    """A GPU can be counted and still be unusable, as under a driver that is too old."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"cuda:{index}" for index in range(count) if _has_kernels(index)]


def _has_kernels(index: int) -> bool:
    """A build's binaries serve later GPUs of their generation, and its PTX any later GPU."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # As with AMD's GPUs, whose architectures have other names.
        return True
    major, minor = torch.cuda.get_device_capability(index)
    return any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in built
    )


def choose_device(name: str = "auto") -> torch.device:
    """`auto` takes CUDA, then MPS, then the CPU. Any other name must be present."""
    _fit_threads_to_the_quota()
    present = usable_gpus() + (["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"])
    if torch.cuda.is_available() and not present[0].startswith("cuda"):
        _warn_of_the_gpu()
    if name == "auto":
        return torch.device(present[0])
    wanted = present[0] if name == "cuda" and present[0].startswith(name) else name
    if wanted not in present and name.startswith(("cuda", "mps")):
        raise InputError(
            f"PyTorch finds no device {name!r} here. Choose from: auto, {', '.join(present)}."
        )
    require_choice("device", wanted, ["auto", *present])
    return torch.device(wanted)


def require_a_gpu(profile: str, device: str) -> None:
    """Refuse to train at the papers' size on a CPU, which would take months, unless asked to."""
    if device != "auto" or not is_full_size(profile) or choose_device(device) != CPU:
        return
    cause = "PyTorch finds none. Check that nvidia-smi shows one, and that its driver is recent"
    if torch.cuda.is_available():
        cause = "this build of PyTorch has no kernels for the one here. Install one that has"
    elif not torch.backends.cuda.is_built():
        cause = "this build of PyTorch has no CUDA. Install one that has"
    raise InputError(
        f"The {profile} profile needs a GPU, and {cause}. To train on the processor all "
        'the same, give --device cpu (device="cpu" in Python).'
    )


@cache
def _fit_threads_to_the_quota() -> None:
    """torch starts a thread for each of the host's cores, even in a container that may use two."""
    if not os.environ.get("OMP_NUM_THREADS") and torch.get_num_threads() > cpu_count():
        torch.set_num_threads(cpu_count())


@cache
def _warn_of_the_gpu() -> None:
    log.warning(
        "This build of PyTorch has no kernels for the GPU here, so the GPU is not used. "
        "pytorch.org lists the builds for older and newer GPUs."
    )


@contextmanager
def in_precision(precision: str) -> Iterator[None]:
    """Forbid TF32 if `precision` is "float32". CUDA's convolutions use it, and it keeps 10 bits.

    torch has an older and a newer switch, and reading the older raises an error if the two
    disagree. Its compiler still reads that one, so both are set.
    """
    if precision != "float32":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    matmul: Any = torch.backends.cuda.matmul
    older = [(cudnn, _allows_tf32(cudnn, True)), (matmul, _allows_tf32(matmul, False))]
    newer = [(switch, switch.fp32_precision) for switch in (cudnn.conv, cudnn.rnn, matmul)]
    for switch, _ in older:
        switch.allow_tf32 = False
    for switch, _ in newer:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, allowed in older:
            switch.allow_tf32 = allowed
        for switch, value in newer:
            switch.fp32_precision = value


def _allows_tf32(switch: Any, by_default: bool) -> bool:
    try:
        return switch.allow_tf32
    except RuntimeError:
        return by_default
