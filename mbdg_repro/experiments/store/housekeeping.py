"""Listing the store's runs, and removing some."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd

from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.experiments.failures import unwritable_home
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.access import RUNS, store_folder
from mbdg_repro.experiments.store.folder import RunFolder, stored_runs
from mbdg_repro.experiments.store.formats import LaterFormatError
from mbdg_repro.experiments.store.migrations import migrate_spec
from mbdg_repro.experiments.system import PathLike, bytes_in, home_folder

COLUMNS = ["run", "algorithm", "status", "bytes", "dataset", "held_out", "profile", "trial"]


def list_runs() -> pd.DataFrame:
    """A row for each run in the store, finished or not. What is unknown of one is None."""
    rows = []
    folders = stored_runs()
    if folders:
        with suppress(RunError):  # An older store is closed here, unless it can only be read.
            store_folder(RUNS)
    for folder in folders:
        status, spec = _read(folder)
        name = folder.path.name
        size = bytes_in(folder.path) + bytes_in(folder.private)
        about = [spec.dataset, ", ".join(spec.held_out), spec.profile, spec.trial] if spec else []
        rows.append([name, name.rpartition("-")[0], status, size, *(about or [None] * 4)])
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
    specs = {name: _read(folder)[1] for name, folder in stored.items() if name not in doomed}
    needs = {name: {run.key for run in spec.prerequisites} for name, spec in specs.items() if spec}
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


def _read(folder: RunFolder) -> tuple[str, RunSpec | None]:
    """One run that cannot be opened must not hide the others."""
    try:
        return _status_and_spec(folder)
    except LaterFormatError:
        return "of a later format", None
    except (InputError, RunError, PermissionError):
        return "unreadable", None


def _status_and_spec(folder: RunFolder) -> tuple[str, RunSpec | None]:
    record = folder.read_record()
    if record is not None:
        return "done", record.spec
    status = folder.state()
    spec = None
    if status != "running" and folder.record_file.exists():
        status = "damaged"
    elif status != "running" and folder.error_file.exists():
        status = "failed"
    for file in folder.checkpoint_files()[:1]:
        from mbdg_repro.experiments.store import (
            checkpoints,  # It loads torch, which finished runs spare us.
        )

        saved = checkpoints.load(file) or {}
        if "spec" in saved:
            spec = RunSpec.model_validate(migrate_spec(saved["spec"], saved["format"]))
    return status, spec
