"""Listing and clearing what the store keeps of the user's images, besides its runs."""

import os
import shutil
from pathlib import Path

import pandas as pd

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.failures import unwritable_home
from mbdg_repro.experiments.store.access import CACHE, DATASETS
from mbdg_repro.experiments.store.folder import stored_runs
from mbdg_repro.experiments.system import PARTIAL, bytes_in, home_folder

DIGEST = "[0-9a-f]" * 16
TRANSFORMATIONS_FOLDER = "transformations"
KINDS = {
    f"{CACHE}/{DIGEST}/": "decoded images",
    f"{CACHE}/features/{DIGEST}/": "features",
    f"{CACHE}/{TRANSFORMATIONS_FOLDER}/{DIGEST}/": "copy of a G",
    f"{DATASETS}/{DIGEST}/": "copy of torch Datasets",
    f"{DATASETS}/*{PARTIAL}/": "unfinished copy of torch Datasets",
}
"""By the pattern of their folders. Nothing else under MBDG_HOME is ours to delete."""
SOURCE = "source.txt"
"""In a cache of decoded images: the path of the folder or manifest that they are from."""


def list_caches() -> pd.DataFrame:
    """A row for each cache: its folder, what it holds, its source if that is known, its size."""
    rows = [
        [str(folder), kind, _source_of(folder), bytes_in(folder)]
        for pattern, kind in KINDS.items()
        for folder in sorted(home_folder().glob(pattern))
    ]
    return pd.DataFrame(rows, columns=["folder", "holds", "source", "bytes"], dtype=object)


def clear_caches() -> None:
    """Delete every cache. No run is lost, and each cache is made again when it is needed."""
    for run in stored_runs():
        if run.is_locked():
            raise InputError(f"{run.path.name} is being trained, and reads them. Stop that first.")
    for folder in list_caches()["folder"]:
        try:
            shutil.rmtree(folder)
        except OSError as error:
            raise unwritable_home(Path(folder), error) from error


def _source_of(folder: Path) -> str | None:
    file = folder / SOURCE
    if not os.access(file, os.R_OK):
        return None
    return file.read_text("utf-8", "backslashreplace")
