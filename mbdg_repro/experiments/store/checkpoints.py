"""Saving and loading tensors: atomic, checked for damage, and without executing pickled code."""

import hashlib
import io
import logging
import math
import time
import zipfile
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mbdg_repro.core.errors import RunError
from mbdg_repro.experiments.failures import explaining_memory, unreadable
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.formats import FORMAT, require_known_format
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.system import read_stored, write_atomically

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 20.0
CHECKPOINTS_KEPT = 2
"""The newest, and one to fall back on if that is damaged."""
CHEAP_COPY, CHEAP_WRITE = 0.2, 2.0
"""Seconds. A checkpoint that costs more puts the next one off in proportion."""


def save(path: Path, content: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **content}, buffer)
    write_atomically(path, buffer.getbuffer())


def load(path: Path) -> dict[str, Any] | None:
    """The content of `path` on the CPU, or None if the file is missing or damaged."""
    stored = read_stored(path)  # In one piece, since zipfile takes a failed read for damage.
    if stored is None:
        return None
    try:
        # torch.load ignores the archive's checksums, and would accept a flipped bit.
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:
            if archive.testzip() is not None:
                return None
        with explaining_memory():
            content: dict[str, Any] = torch.load(io.BytesIO(stored), "cpu", weights_only=True)
        version = int(content["format"])
    except (MemoryError, RunError):
        raise
    except Exception as error:  # Damage surfaces as almost any exception of zipfile or torch.
        if isinstance(error, OSError) and error.errno:  # As when torch imports one of its parts.
            raise unreadable(path, error) from None
        return None
    require_known_format(version, path)
    return content


class Saver:
    """Writes a run's checkpoints on a thread. Training only waits for the state to be copied.

    The more a checkpoint costs, the longer until the next: at the usual `seconds`, copying takes
    at most 1% of the time, and writing goes on for at most 10%.
    """

    def __init__(self, folder: RunFolder, seconds: float) -> None:
        self.folder = folder
        self.seconds = seconds
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] | None = None
        self.saved_at = -math.inf
        self.blocked = 0.0
        self.written_at = -math.inf

    def is_due(self) -> bool:
        if self.pending is None:
            return True
        now = time.monotonic()
        if self.pending.done():
            self.wait()
        writing = (self.written_at if self.pending.done() else now) - self.saved_at
        cost = max(1, self.blocked / CHEAP_COPY, writing / CHEAP_WRITE)
        return now - self.saved_at >= self.seconds * cost

    def save(self, step: int, content: Mapping[str, Any]) -> None:
        started = time.monotonic()
        self.wait()
        copied = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), dict(content))
        self.saved_at = time.monotonic()
        self.blocked = self.saved_at - started
        self.pending = self.thread.submit(self._write, step, copied)

    def wait(self) -> None:
        """Wait until the last checkpoint is on the disk. If writing it failed, that is raised."""
        if self.pending is not None:
            self.pending.result()

    def close(self) -> None:
        self.thread.shutdown()
        self.wait()

    def _write(self, step: int, content: Mapping[str, Any]) -> None:
        save(self.folder.checkpoint_file(step), content)
        for old in self.folder.checkpoint_files()[CHECKPOINTS_KEPT:]:
            old.unlink()
        self.written_at = time.monotonic()


def newest_checkpoint(folder: RunFolder) -> dict[str, Any] | None:
    """The newest checkpoint that is whole. Damaged ones are renamed, so they are not met again."""
    for path in folder.checkpoint_files():
        content = load(path)
        if content is not None:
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


def verified_weights(folder: RunFolder, record: Record) -> dict[str, Tensor] | None:
    content = load(folder.weights_file)
    if content is None or digest(content["weights"]) != record.weights_sha256:
        return None
    return content["weights"]
