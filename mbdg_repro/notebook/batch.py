"""Running notebooks in a batch: `mbdg-repro reproduce`."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import papermill
from ipykernel.kernelspec import make_ipkernel_cmd
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from mbdg_repro.errors import InputError, RunError, require_choice
from mbdg_repro.notebook.parameters import (
    COST,
    FOLDED,
    RETRAIN,
    UNRECORDED,
    Parameters,
    declared_parameters,
    find_notebooks,
)
from mbdg_repro.spec import validate
from mbdg_repro.system import (
    TO_TERMINAL,
    bundled,
    capacity,
    committed_figures,
    default_outputs,
    write_atomically,
)

Tables = list[dict[str, Any]]
MOST_AT_ONCE = 8
NO_DATA = "MissingDataError"
UNFINISHED = "unfinished"
"""A file in a notebook's folder while it trains. Its records may then not all be of one batch."""
WHERE_IT_RUNS = {"profile", "device", "output", "executor", "slurm"}


@dataclass(frozen=True)
class Stop:
    """Why a notebook did not reach its end."""

    kind: str
    message: str


class OwnKernel(AsyncKernelManager):
    """Starts this interpreter, whichever Python the user's "python3" kernel points to."""

    environment: ClassVar[dict[str, str]] = {TO_TERMINAL: "1"}

    def __init__(self, **options: Any) -> None:
        # Sockets in a private folder, where there are such: no other user can listen in.
        if os.name == "posix":
            self._sockets = tempfile.TemporaryDirectory()
            options |= {"transport": "ipc", "ip": str(Path(self._sockets.name, "kernel"))}
        super().__init__(**options)

    @property
    def kernel_spec(self) -> KernelSpec:
        # Left uncaptured, the kernel's progress bars reach the terminal.
        options = ["--IPKernelApp.capture_fd_output=False"]
        # Shutting down interrupts the kernel, which it would sometimes log as an error.
        command = make_ipkernel_cmd(extra_arguments=[*options, "--log-level=CRITICAL"])
        return KernelSpec(argv=command, language="python", env=self.environment)


class SharingKernel(OwnKernel):
    """One of several at once. Each would otherwise take every core."""

    environment = OwnKernel.environment | {"OMP_NUM_THREADS": "1"}


class RetrainingKernel(OwnKernel):
    environment = OwnKernel.environment | {RETRAIN: "1"}


def reproduce_all(
    names: Sequence[str], parameters: Mapping[str, Any], output: Path | None, retrain: bool = False
) -> bool:
    """Run the notebooks and print their tables. Returns whether none of them failed.

    One that lacks its data is reported as skipped and the others go on, unless it was named.
    """
    notebooks = {path: declared_parameters(path) for path in find_notebooks(names)}
    for name in parameters:
        known = dict.fromkeys(name for declared in notebooks.values() for name in declared)
        require_choice("notebook parameter", name, known)
    checked = validate(Parameters, {"output": "", **parameters})
    profile = checked.profile
    folder = output.expanduser().absolute() if output else default_outputs(profile)
    figures = committed_figures() if profile == "laptop" and not output else folder / "figures"
    figures = Path(checked.output).expanduser() if checked.output else figures
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(f"Cannot create {folder}: {error.strerror}. Choose an --output.") from error

    # Real training and a dry run's timings need the whole machine, so only smoke checks share it.
    workers = min(capacity(), MOST_AT_ONCE) if profile == "smoke" and not checked.dry_run else 1
    kernel: type = RetrainingKernel if retrain else OwnKernel
    if workers > 1:
        kernel = SharingKernel
    rewrites = profile == "laptop" and figures == bundled("figures") and not checked.dry_run
    if rewrites:
        sys.stderr.write(f"Writing to {figures}. To leave it alone, give --output.\n")
    executed = {
        notebook: folder / ("dry-run.ipynb" if checked.dry_run else notebook.name)
        for notebook, declared in notebooks.items()
        if "dry_run" in declared or not checked.dry_run
    }

    def attempt(notebook: Path) -> Tables | Stop:
        sys.stderr.write(f"Running {notebook.stem} at the {profile} profile\n")
        values = {name: value for name, value in parameters.items() if name in notebooks[notebook]}
        values = {"output": str(figures)} | values
        try:
            if rewrites and "dry_run" in notebooks[notebook] and set(values) <= WHERE_IT_RUNS:
                return _bring_up_to_date(notebook, executed[notebook], values, kernel)
            return _execute(notebook, executed[notebook], values, kernel)
        except papermill.PapermillExecutionError as error:
            return Stop(error.ename, error.evalue)
        except DeadKernelError:
            return Stop("a dead kernel", "It may have run out of memory. Finished runs are kept.")

    succeeded = True
    seconds: dict[str, float] = {}
    with _mapping(workers) as each:
        for notebook, shown in zip(executed, each(attempt, executed), strict=True):
            if isinstance(shown, Stop):
                _report_stop(notebook, executed[notebook], shown, named=bool(names))
                succeeded &= shown.kind == NO_DATA
                continue
            for table in shown:
                print(table["data"]["text/plain"], end="\n\n", flush=True)
                seconds |= table["metadata"].get(COST, {})
            if not checked.dry_run:
                print(f"Figures and tables: {figures / notebook.stem}")
                print(f"Executed notebook:  {executed[notebook]}\n", flush=True)
    if checked.dry_run:
        print(
            f"In all: {len(seconds):,} runs to make, in about {sum(seconds.values()) / 3600:,.1f} "
            "hours for one worker on this machine. A run that notebooks share counts once, and "
            "skipped notebooks do not count."
        )
    return succeeded


def _bring_up_to_date(
    notebook: Path, executed: Path, values: dict[str, Any], kernel: type
) -> Tables:
    """If every run that it asks for is recorded, it is only redrawn, as a smoke check does."""
    mark = Path(values["output"], notebook.stem, UNFINISHED)
    if kernel is not RetrainingKernel and not mark.exists():
        costs = _execute(notebook, executed, values | {"dry_run": True}, kernel)
        missing = {run for table in costs for run in table["metadata"].get(UNRECORDED, [])}
        sys.stderr.write(f"Runs that its records lack: {len(missing)}\n")
        if not missing:
            return _execute(notebook, executed, values | {"profile": "smoke"}, kernel)
    write_atomically(mark, b"")
    try:
        tables = _execute(notebook, executed, values, kernel)
    except papermill.PapermillExecutionError as error:
        if error.ename == NO_DATA:
            mark.unlink()
        raise
    mark.unlink()
    return tables


@contextmanager
def _mapping(workers: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """`map`, over several threads if asked. Leaving early drops the calls that have not begun."""
    if workers == 1:
        yield map
        return
    pool = ThreadPoolExecutor(workers)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def _report_stop(notebook: Path, executed: Path, stop: Stop, named: bool) -> None:
    """Bad input is raised again."""
    missing = stop.kind == NO_DATA
    if stop.kind == "InputError" or (missing and named):
        raise InputError(f"{notebook.stem}: {stop.message}")
    outcome = "skipped" if missing else f"failed with {stop.kind} (see {executed})"
    print(f"{notebook.stem} {outcome}: {stop.message}\n", flush=True)


def _execute(notebook: Path, executed: Path, parameters: dict[str, Any], kernel: type) -> Tables:
    """Run one notebook, and return the outputs in which it displayed a table."""
    result = papermill.execute_notebook(
        notebook,
        executed,
        parameters,
        progress_bar=False,
        kernel_manager_class=f"{kernel.__module__}.{kernel.__name__}",
    )
    shown = (item for cell in result.cells for item in cell.get("outputs", []))
    tables = [item for item in shown if "<table>" in item.get("data", {}).get("text/html", "")]
    return [table for table in tables if not table["metadata"].get(FOLDED)]
