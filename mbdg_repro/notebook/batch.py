"""Running notebooks through papermill, one after another."""

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import papermill
from ipykernel.kernelspec import make_ipkernel_cmd
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from mbdg_repro.errors import InputError, RunError, require_choice
from mbdg_repro.locations import default_figures, default_outputs
from mbdg_repro.notebook.catalog import declared_parameters, find_notebooks
from mbdg_repro.notebook.parameters import COST, Parameters
from mbdg_repro.progress import TO_TERMINAL
from mbdg_repro.validation import validate


class OwnKernel(AsyncKernelManager):
    """Starts this interpreter, whichever Python the user's "python3" kernel points to."""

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
        return KernelSpec(argv=command, language="python", env={TO_TERMINAL: "1"})


def reproduce_all(names: Sequence[str], parameters: Mapping[str, Any], output: Path | None) -> bool:
    """Run the notebooks and print their tables. Returns whether none of them failed.

    One that lacks its data is reported as skipped and the others go on, unless it was named.
    """
    notebooks = {path: declared_parameters(path) for path in find_notebooks(names)}
    for name in parameters:
        known = dict.fromkeys(name for declared in notebooks.values() for name in declared)
        require_choice("notebook parameter", name, known)
    given = validate(Parameters, {"output": "", **parameters})
    profile = given.profile
    folder = output.expanduser().absolute() if output else default_outputs(profile)
    figures = (None if output else default_figures(profile)) or folder / "figures"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError(f"Cannot create {folder}: {error.strerror}. Choose an --output.") from error

    succeeded = True
    seconds: dict[str, float] = {}
    for notebook, declared in notebooks.items():
        if given.dry_run and "dry_run" not in declared:
            continue
        print(f"Running {notebook.stem} at the {profile} profile", file=sys.stderr, flush=True)
        own = {name: value for name, value in parameters.items() if name in declared}
        executed = folder / ("dry-run.ipynb" if given.dry_run else notebook.name)
        try:
            shown = _execute(notebook, executed, {"output": str(figures)} | own)
        except papermill.PapermillExecutionError as error:
            missing = error.ename == "MissingDataError"
            if error.ename == "InputError" or (missing and names):
                raise InputError(f"{notebook.stem}: {error.evalue}") from None
            outcome = "skipped" if missing else f"failed with {error.ename} (see {executed})"
            print(f"{notebook.stem} {outcome}: {error.evalue}\n", flush=True)
            succeeded &= missing
            continue
        for table in shown:
            print(table["data"]["text/plain"], end="\n\n", flush=True)
            seconds |= table["metadata"].get(COST, {})
        if not given.dry_run:
            print(f"Figures and tables: {figures / notebook.stem}")
            print(f"Executed notebook:  {executed}\n", flush=True)
    if given.dry_run:
        print(
            f"In all: {len(seconds):,} runs to make, in about {sum(seconds.values()) / 3600:,.1f} "
            "hours for one worker on this machine. A run that notebooks share counts once, and "
            "skipped notebooks do not count."
        )
    return succeeded


def _execute(notebook: Path, executed: Path, parameters: dict[str, Any]) -> list[dict[str, Any]]:
    """Run one notebook, and return the outputs in which it displayed a table."""
    result = papermill.execute_notebook(
        notebook,
        executed,
        parameters,
        progress_bar=False,
        kernel_manager_class=f"{__name__}.{OwnKernel.__name__}",
    )
    shown = (item for cell in result.cells for item in cell.get("outputs", []))
    return [item for item in shown if "<table>" in item.get("data", {}).get("text/html", "")]
