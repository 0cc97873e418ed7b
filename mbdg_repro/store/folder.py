"""The run store: one folder for each run, named by its key."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mbdg_repro.errors import InputError, unreadable, unwritable_home
from mbdg_repro.store.record import Record
from mbdg_repro.system import PARTIAL, home_folder, write_atomically

log = logging.getLogger(__name__)


class RunFolder:
    """A run's files. `record.json` is written last, so it marks the run as finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "record.json"
        self.weights_file = path / "weights.pt"
        self.images_file = path / "images.pt"
        self.site_file = path / "site.pt"
        self.log_file = path / "log.txt"
        self.error_file = path / "error.txt"
        self.job_file = path / "slurm.json"

    @classmethod
    def of(cls, key: str) -> "RunFolder":
        return cls(home_folder() / "runs" / key)

    @classmethod
    def find(cls, run: str | Path) -> "RunFolder":
        """A finished run, by its name in the store or the path of its folder."""
        for folder in (cls(Path(run).expanduser()), cls.of(str(run))):
            if folder.record_file.is_file():
                return folder
        raise InputError(
            f"No finished run {str(run)!r}. Give the path of a run's folder, or the name of one "
            f"in {home_folder() / 'runs'}."
        )

    def read_record(self) -> Record | None:
        """None if the run is unfinished or its record is damaged."""
        if not self.record_file.is_file():
            return None
        try:
            return Record.parse(self.record_file.read_text(encoding="utf-8"), self.record_file)
        except InputError:
            raise
        except PermissionError as error:
            raise unreadable(self.record_file, error) from None
        except ValueError:
            return None

    def write_record(self, record: Record) -> None:
        write_atomically(self.record_file, record.model_dump_json().encode())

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

    def state(self) -> str:
        """Of a run that has not finished."""
        if self.is_locked():
            return "running"
        return "begun" if self.checkpoint_files() else "to do"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system releases the lock if the process dies."""
        lock = FileLock(self.path / "lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            log.warning("Another process is training %s. Waiting for it.", self.path.name)
            lock.acquire()
        except OSError as error:
            raise unwritable_home(self.path, error) from error
        try:
            for leftover in self.path.glob(f"*{PARTIAL}"):
                leftover.unlink()
            yield
        finally:
            lock.release()


def require_writable_store() -> None:
    runs = home_folder() / "runs"
    try:
        runs.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=runs).close()
    except OSError as error:
        raise unwritable_home(runs, error) from error


def open_record(run: str | Path) -> Record:
    """The record of a finished run, by its name or path."""
    folder = RunFolder.find(run)
    record = folder.read_record()
    if record is None:
        raise InputError(f"{folder.record_file} is damaged. Train the run again to rebuild it.")
    return record
