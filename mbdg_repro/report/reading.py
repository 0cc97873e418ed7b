"""Finding the finished runs under a folder."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from mbdg_repro.errors import InputError
from mbdg_repro.record import Record
from mbdg_repro.report import domainbed
from mbdg_repro.report.outcomes import Outcome, outcome_of

log = logging.getLogger(__name__)


def read_outcomes(folder: Path) -> list[Outcome]:
    """Of a run store, a notebook's records or DomainBed's output. Damaged files are reported."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    outcomes: list[Outcome] = []
    for file in _record_files(folder):
        try:
            outcomes += _read(file)
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            log.warning("Leaving out %s, which cannot be read (%s).", file, reason)
    if not (tested := [outcome for outcome in outcomes if outcome.held_out]):
        raise InputError(
            f"{folder} holds no finished run with a held-out domain. Give MBDG_HOME, a notebook's "
            "folder under figures, or DomainBed's output folder."
        )
    return tested


def _record_files(folder: Path) -> Iterator[Path]:
    # A store's other folders hold datasets, with files by the hundred thousand.
    is_store = (folder / "runs").is_dir() and any(folder.glob("runs/*/record.json"))
    visited = set()
    for parent, folders, files in os.walk(
        folder / "runs" if is_store else folder, followlinks=True
    ):
        place = os.stat(parent)  # noqa: PTH116  (a Path for each of 10,000 folders is slow)
        if (place.st_dev, place.st_ino) in visited:
            folders.clear()
            continue
        visited.add((place.st_dev, place.st_ino))
        folders.sort()
        kept = parent.endswith("records")
        for name in sorted(files):
            if name in ("record.json", domainbed.RESULTS) or (kept and name.endswith(".jsonl")):
                yield Path(parent, name)


def _read(file: Path) -> list[Outcome]:
    if file.name == domainbed.RESULTS:
        return [domainbed.read_run(file)]
    text = file.read_text(encoding="utf-8")
    parts = text.rstrip("\n").split("\n") if file.suffix == ".jsonl" else [text]
    records = [Record.parse(part, file) for part in parts]
    return [outcome_of(record) for record in records if record.evaluations]
