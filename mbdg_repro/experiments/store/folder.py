"""The run store: one folder for each run, named by its key.

That folder may be passed on. Whatever names or shows the run's images is in another, `private`.

`record.json` is written last, and so marks the run as finished. Beside it are `weights.pt`,
`weights-STEP.pt` for steps that a rule picks, `site.pt` with averages for `audit` and `adapt`, a
copy of any saved G, and `slurm.json` with its latest job. An unfinished run has `progress.json` and
its two newest checkpoints.
"""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.experiments.failures import unreadable, unwritable_home
from mbdg_repro.experiments.store.access import ENTRIES, PRIVATE, RUNS, store_folder
from mbdg_repro.experiments.store.formats import FORMAT
from mbdg_repro.experiments.store.record import Record, is_sealed
from mbdg_repro.experiments.system import PARTIAL, home_folder, read_stored, write_atomically

log = logging.getLogger(__name__)

IMAGES, LOG, ERROR = "images.pt", "log.txt", "error.txt"
"""The private files that lay in the run's own folder before format 3."""
PROGRESS = "progress.json"
G_FILE = "G.safetensors"
KEY = ENTRIES[RUNS]


class RunFolder:
    """A run's files. `record.json` is written last, so it marks the run as finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "record.json"
        self.weights_file = path / "weights.pt"
        self.site_file = path / "site.pt"
        self.transformation_file = path / G_FILE
        self.progress_file = path / PROGRESS
        self.job_file = path / "slurm.json"
        store = path.parent.parent if path.parent.name == RUNS else home_folder()
        self.private = store / PRIVATE / path.name
        self.skipped_file = self.private / "skipped.json"

    @property
    def images_file(self) -> Path:
        return self._private_file(IMAGES)

    @property
    def log_file(self) -> Path:
        return self._private_file(LOG)

    @property
    def error_file(self) -> Path:
        return self._private_file(ERROR)

    def _private_file(self, name: str) -> Path:
        """An older run that is not ours to change still has it in its own folder."""
        return (self.path if os.access(self.path / name, os.F_OK) else self.private) / name

    @classmethod
    def of(cls, key: str) -> "RunFolder":
        return cls(home_folder() / RUNS / key)

    @classmethod
    def find(cls, run: str | Path) -> "RunFolder":
        """A finished run, by its name in the store or the path of its folder."""
        for folder in (cls(Path(run).expanduser()), cls.of(str(run))):
            if read_stored(folder.record_file) is not None:
                return folder
        raise InputError(
            f"No finished run {str(run)!r}. Give the path of a run's folder, or the name of one "
            f"in {home_folder() / RUNS}."
        )

    def read_record(self) -> Record | None:
        """The run's record, or None if the run is unfinished or its record is damaged."""
        stored = read_stored(self.record_file)
        if stored is None:
            return None
        try:
            text = stored.decode()
            record = Record.parse(text, self.record_file)
        except InputError:
            raise
        except (ValueError, TypeError):
            return None
        if not is_sealed(text):
            # Its name is a digest of its spec, which is all that vouches for an older record.
            if KEY.fullmatch(self.path.name) and record.spec.key != self.path.name:
                return None
            with suppress(OSError, RunError):  # A store that is only read still serves.
                self._migrate(record, stored)
        return record.model_copy(update={"skipped": record.skipped or self._read_skipped()})

    def write_record(self, record: Record) -> None:
        self.move_private_files()
        if record.skipped:
            content = {"format": FORMAT, "skipped": record.skipped}
            write_atomically(self.skipped_file, json.dumps(content).encode())
        write_atomically(self.record_file, record.sealed())

    def copy_from(self, source: "RunFolder", record: Record) -> None:
        """Become a finished run with that record, and the files of `source`."""
        for old, new in zip(source._files(record), self._files(record), strict=True):
            if os.access(old, os.R_OK):
                write_atomically(new, old.read_bytes())
        self.write_record(record)

    def _files(self, record: Record) -> list[Path]:
        kept = map(self.kept_file, record.kept)
        return [
            self.weights_file,
            self.site_file,
            self.images_file,
            self.transformation_file,
            *kept,
        ]

    def _read_skipped(self) -> dict[str, str]:
        if not os.access(self.skipped_file, os.R_OK):
            return {}
        try:
            return dict(json.loads(read_stored(self.skipped_file) or b"")["skipped"])
        except (ValueError, LookupError, TypeError):
            log.warning("%s is damaged. `mbdg-repro inspect` lists the files.", self.skipped_file)
            return {}

    def _migrate(self, record: Record, stored: bytes) -> None:
        """Rewrite an older record that names files, if it is in the user's own store."""
        if not self.is_in_the_store:
            return
        self.move_private_files()
        if record.skipped or record.cautions:
            write_atomically(self.private / "earlier-record.json", stored)
            self.write_record(record)

    @property
    def is_in_the_store(self) -> bool:
        return self.path.resolve().parent == (home_folder() / RUNS).resolve()

    def move_private_files(self) -> None:
        """Move the private files out of the folder of a run from before format 3."""
        for name in (IMAGES, LOG, ERROR):
            if (self.path / name).exists():
                store_folder(PRIVATE, self.path.name)
                shutil.move(self.path / name, self.private / name)

    def kept_file(self, step: int) -> Path:
        return self.path / f"weights-{step:09d}.pt"

    def checkpoint_file(self, step: int) -> Path:
        return self.path / f"checkpoint-{step:09d}.pt"

    def checkpoint_files(self) -> list[Path]:
        """Newest first."""
        return sorted(self.path.glob("checkpoint-*.pt"), reverse=True)

    def is_locked(self) -> bool:
        """Whether a process is training the run now."""
        if not (self.path / "lock").exists():
            return False
        try:
            with FileLock(self.path / "lock", timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # The lock of a store that can only be read cannot be tried.
            return False

    def state(self) -> str:
        """The state of a run that has not finished."""
        if self.is_locked():
            return "running"
        return "begun" if self.checkpoint_files() else "to do"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system releases the lock if the process dies."""
        lock = FileLock(self.path / "lock")
        store_folder(RUNS, self.path.name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.warning("Another process is training %s. Waiting for it.", self.path.name)
            lock.acquire()
        except OSError as error:
            raise unwritable_home(self.path, error) from error
        try:
            for leftover in [*self.path.glob(f"*{PARTIAL}"), *self.private.glob(f"*{PARTIAL}")]:
                leftover.unlink()
            yield
        finally:
            lock.release()


def stored_runs() -> list[RunFolder]:
    """The folder `runs` may hold another program's too, such as TensorBoard's."""
    runs = home_folder() / RUNS
    try:
        folders = [RunFolder(path) for path in sorted(runs.iterdir()) if path.is_dir()]
        return [
            f for f in folders if KEY.fullmatch(f.path.name) or os.access(f.record_file, os.F_OK)
        ]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable(runs, error) from None


def require_writable_store() -> None:
    runs = store_folder(RUNS)
    try:
        tempfile.TemporaryFile(dir=runs).close()
    except OSError as error:
        raise unwritable_home(runs, error) from error


def open_record(run: str | Path) -> Record:
    """The record of a finished run, by its name or path."""
    folder = RunFolder.find(run)
    record = folder.read_record()
    if record is None:
        raise InputError(
            f"{folder.record_file} is damaged, or was changed. Restore it, or run the command that "
            "made the run again."
        )
    return record
