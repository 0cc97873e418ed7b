"""Saving and loading tensors: atomic, checked for damage, and without executing pickled code."""

import hashlib
import io
import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mbdg_repro.algorithms.base import Algorithm
from mbdg_repro.runs.record import FORMAT, require_known_format
from mbdg_repro.runs.store import RunFolder
from mbdg_repro.system import write_atomically

log = logging.getLogger(__name__)


CHECKPOINTS_KEPT = 2
"""The newest, and one to fall back on if that is damaged."""


def save(path: Path, content: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **content}, buffer)
    write_atomically(path, buffer.getbuffer())


def load(path: Path) -> dict[str, Any] | None:
    """The content of `path` on the CPU, or None if the file is missing or damaged."""
    try:
        # torch.load ignores the archive's checksums, and would accept a flipped bit.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                return None
        content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = int(content["format"])
    except (PermissionError, MemoryError):
        raise
    except Exception:  # Damage surfaces as almost any exception of zipfile, pickle or torch.
        return None
    require_known_format(version, path)
    return content


def state_of(algorithm: Algorithm) -> dict[str, Any]:
    optimizers = {name: each.state_dict() for name, each in algorithm.optimizers.items()}
    return {"weights": algorithm.state_dict(), "optimizers": optimizers}


def restore(algorithm: Algorithm, state: Mapping[str, Any]) -> None:
    """The state may come from a device with another memory layout and kind of Adam."""
    algorithm.load_state_dict(state["weights"])
    for name, optimizer in algorithm.optimizers.items():
        saved = {"state": state["optimizers"][name]["state"]}
        optimizer.load_state_dict(optimizer.state_dict() | saved)
        for weight, moments in optimizer.state.items():
            for moment in ("exp_avg", "exp_avg_sq"):
                moments[moment] = torch.empty_like(weight).copy_(moments[moment])


def save_checkpoint(folder: RunFolder, step: int, content: Mapping[str, Any]) -> None:
    save(folder.checkpoint_file(step), content)
    for old in folder.checkpoint_files()[CHECKPOINTS_KEPT:]:
        old.unlink()


def newest_checkpoint(folder: RunFolder) -> dict[str, Any] | None:
    """The newest checkpoint that is whole. Damaged ones are renamed, so they are not met again."""
    for path in folder.checkpoint_files():
        if (content := load(path)) is not None:
            return content
        log.warning("%s is damaged. Going on from an earlier step.", path)
        path.replace(path.with_suffix(".damaged"))
    return None


def digest(weights: Mapping[str, Tensor]) -> str:
    """SHA-256 over each tensor's name, type, shape and bytes, in order of name."""
    sha = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        sha.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        sha.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return sha.hexdigest()
