"""Listing the store's runs and caches, and removing them."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.experiments.failures import unwritable_home
from mbdg_repro.experiments.store.access import CACHE, DATASETS, RUNS, store_folder
from mbdg_repro.experiments.store.folder import RunFolder, stored_runs
from mbdg_repro.experiments.store.formats import LaterFormatError
from mbdg_repro.experiments.store.progress import Progress, progress_in
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.system import PARTIAL, PathLike, bytes_in, home_folder

COLUMNS = ["run", "algorithm", "status", "bytes", "dataset", "held_out", "profile", "trial"]
COLUMNS += ["step", "steps", "terms"]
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


def list_runs() -> pd.DataFrame:
    """A row for each run in the store, finished or not. What is unknown of one is None.

    Its status is "done", "running", "begun", "to do", "failed", "damaged", "unreadable" or "of a
    later format".
    """
    rows = []
    folders = stored_runs()
    if folders:
        with suppress(RunError):  # An older store is closed here, unless it can only be read.
            store_folder(RUNS)
    for folder in folders:
        status, found = _read(folder)
        name = folder.path.name
        row: dict[str, Any] = {"run": name, "algorithm": name.rpartition("-")[0], "status": status}
        row["bytes"] = bytes_in(folder.path) + bytes_in(folder.private)
        if found is not None:
            row |= found.spec.model_dump(include={"dataset", "profile", "trial", "steps"})
            row |= {"held_out": ", ".join(found.spec.held_out), "step": found.step}
        if isinstance(found, Progress):
            row["terms"] = {
                term: curve[-1] for term, curve in found.curves.items() if term != "step"
            }
        rows.append([row.get(column) for column in COLUMNS])
    return pd.DataFrame(rows, columns=COLUMNS, dtype=object)


def remove_runs(runs: PathLike | Iterable[PathLike]) -> None:
    """Delete runs from the store, by name or folder. If one is refused, none is removed."""
    stored = {folder.path.name: folder for folder in stored_runs()}
    doomed = {}
    for run in [runs] if isinstance(runs, str | os.PathLike) else runs:
        path = Path(run).expanduser().resolve()
        name = path.name if path.parent == (home_folder() / RUNS).resolve() else str(run)
        if name not in stored:
            raise InputError(f"The store has no run {name!r}. `mbdg-repro runs` lists them.")
        if stored[name].is_locked():
            raise InputError(f"{name} is being trained. Stop that first.")
        doomed[name] = stored[name].path
    others = {name: _read(folder)[1] for name, folder in stored.items() if name not in doomed}
    specs = {name: found.spec for name, found in others.items() if found}
    needs = {name: {run.key for run in spec.prerequisites} for name, spec in specs.items()}
    for name in doomed:
        users = [user for user, needed in needs.items() if name in needed]
        if users:
            raise InputError(
                f"{name} is needed by {', '.join(users)}. Remove those with it, or keep it."
            )
    for path in doomed.values():
        try:
            if RunFolder(path).private.exists():
                shutil.rmtree(RunFolder(path).private)
            if path.is_symlink():
                path.unlink()
            else:
                RunFolder(path).record_file.unlink(missing_ok=True)
                shutil.rmtree(path)
        except OSError as error:
            raise unwritable_home(path, error) from error


def _read(folder: RunFolder) -> tuple[str, Record | Progress | None]:
    """A run's status and record. One run that cannot be opened must not hide the others."""
    try:
        return _status_of(folder)
    except LaterFormatError:
        return "of a later format", None
    except (InputError, RunError, PermissionError):
        return "unreadable", None


def _status_of(folder: RunFolder) -> tuple[str, Record | Progress | None]:
    record = folder.read_record()
    if record is not None:
        return "done", record
    status = folder.state()
    if status != "running":
        with suppress(OSError, RunError):  # A store that is only read still serves.
            folder.move_private_files()
        if folder.record_file.exists():
            status = "damaged"
        elif folder.error_file.exists():
            status = "failed"
    return status, progress_in(folder)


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
