"""One run of a sweep, as any executor carries it out in another process."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from pydantic import BaseModel

import mbdg_repro
from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.experiments.datasets.benchmark import Benchmark, Origin
from mbdg_repro.experiments.datasets.catalog import reopened
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.access import PRIVATE, RUNS, store_folder
from mbdg_repro.experiments.store.folder import RunFolder, require_writable_store
from mbdg_repro.experiments.store.progress import note_as_begun
from mbdg_repro.experiments.system import data_folder, home_folder

HEARTBEAT_SECONDS = 0.5


class Job(BaseModel):
    spec: RunSpec
    origin: Origin
    device: str
    environment: dict[str, str]

    @classmethod
    def of(cls, spec: RunSpec, origin: Origin, device: str) -> "Job":
        """A job with one thread unless the user says otherwise, so that every executor agrees."""
        environment = {
            "MBDG_HOME": str(home_folder()),
            "MBDG_DATA": str(data_folder()),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or "1",
        }
        return cls(spec=spec, origin=origin, device=device, environment=environment)


def is_finished(spec: RunSpec) -> bool:
    """Whether it has a record. Reading the weights of thousands of runs would take too long."""
    return RunFolder.of(spec.key).read_record() is not None


def unfinished(classifiers: Iterable[RunSpec]) -> list[RunSpec]:
    """The runs still to make, generators first and each once."""
    waiting = [spec for spec in classifiers if not is_finished(spec)]
    generators = {run.key: run for spec in waiting for run in spec.prerequisites}
    return [run for run in generators.values() if not is_finished(run)] + waiting


def carry_out(job: Job) -> bool:
    """Train the run with its output in its log. An error is left beside that.

    Returns whether this process is fit for another job. After a CUDA error it may not be.
    """
    os.environ.update(job.environment)
    folder = RunFolder.of(job.spec.key)
    require_writable_store()
    for place in (RUNS, PRIVATE):
        store_folder(place, job.spec.key)
    with _logged_to(folder):
        try:
            note_as_begun(folder, job.spec)
            for generator in job.spec.prerequisites:
                if not is_finished(generator):
                    raise RunError(f"Its generator, {generator.key}, did not finish.")
            mbdg_repro.train(job.spec, _load(job.origin.model_dump_json()), device=job.device)
        except Exception as error:
            traceback.print_exc()
            foreseen = isinstance(error, InputError | RunError)
            kind = "" if foreseen else f"{type(error).__name__}: "
            with suppress(OSError):
                folder.error_file.write_text(f"{kind}{error}", "utf-8", "backslashreplace")
            return foreseen
    return True


def error_of(spec: RunSpec) -> str | None:
    """What `carry_out` caught. A process that was killed leaves nothing."""
    file = RunFolder.of(spec.key).error_file
    return file.read_text("utf-8") if file.is_file() else None


def forget_error(spec: RunSpec) -> None:
    RunFolder.of(spec.key).error_file.unlink(missing_ok=True)


@lru_cache(maxsize=1)
def _load(origin: str) -> Benchmark:
    return reopened(Origin.model_validate_json(origin))


@contextmanager
def _logged_to(folder: RunFolder) -> Iterator[None]:
    """Send all output to the run's log, by descriptor, which catches C libraries too."""
    saved = {number: os.dup(number) for number in (1, 2)}
    with folder.log_file.open("ab") as file:
        for number in saved:
            os.dup2(file.fileno(), number)
    try:
        yield
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        for number, original in saved.items():
            os.dup2(original, number)
            os.close(original)


def main() -> None:
    """A local worker: a job on each line of its input, and a line in answer to each.

    It learns that the sweep is gone when nobody reads its answers. A thread that waited on the
    input for that could hang the import of NumPy on Windows.
    """
    answers = os.dup(1)
    os.dup2(2, 1)

    def watch() -> None:
        with suppress(OSError):
            while os.write(answers, b" "):
                time.sleep(HEARTBEAT_SECONDS)
        os._exit(0)  # A run resumes from its checkpoint.

    threading.Thread(target=watch, daemon=True).start()
    for line in sys.stdin.buffer:
        if not carry_out(Job.model_validate_json(line)):
            os._exit(1)  # The sweep starts another worker.
        os.write(answers, b"\n")


if __name__ == "__main__":
    main()
