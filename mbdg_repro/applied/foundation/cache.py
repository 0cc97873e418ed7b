"""The cache of a frozen backbone's outputs. It can be deleted whenever nothing is running.

It knows an image by its pixels, the backbone and what G did to it, so algorithms, trials and
datasets share it. A fixed G's copies serve all held-out domains, and a learned one's never do.
"""

import hashlib
import json
import logging
import uuid
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock
from torch import Tensor

from mbdg_repro.core.seeding import seed_of
from mbdg_repro.experiments.failures import unwritable_home
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.access import CACHE, store_folder
from mbdg_repro.experiments.system import home_folder

log = logging.getLogger(__name__)


class FeatureCache:
    """Rows of features by a number for each image, in files that are only ever added.

    Args:
        identity: all else that decides a row, such as the digest of the backbone's weights.
    """

    def __init__(self, *identity: object) -> None:
        name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
        self.folder = home_folder() / CACHE / "features" / name
        self.rows: dict[int, Tensor] = {}
        self._unsaved: list[int] = []
        self._files_read: set[Path] = set()

    def read(self) -> None:
        """What has been saved since the last call, by this process or another."""
        for file in sorted(set(self.folder.glob("*.pt")) - self._files_read):
            content = checkpoints.load(file)
            self._files_read.add(file)
            if content is None:
                log.warning("%s is damaged. Its features are computed again.", file)
                file.unlink(missing_ok=True)
            else:
                self.rows.update(zip(content["keys"].tolist(), content["rows"], strict=True))

    def add(self, keys: Sequence[int], rows: Tensor) -> None:
        self.rows.update(zip(keys, rows, strict=True))
        self._unsaved += keys

    def save(self) -> None:
        if not self._unsaved:
            return
        file = self.folder / f"{uuid.uuid4().hex}.pt"
        rows = torch.stack([self.rows[key] for key in self._unsaved])
        checkpoints.save(file, {"keys": torch.tensor(self._unsaved), "rows": rows})
        self._files_read.add(file)
        self._unsaved = []

    def lock(self, keys: Sequence[int]) -> BaseFileLock:
        """For the process that computes these, so that a sweep's workers share the work."""
        store_folder(CACHE, "features")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable_home(self.folder, error) from error
        return FileLock(self.folder / f"{seed_of(*keys):x}.lock")
