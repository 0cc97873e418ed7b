"""Running notebooks in a batch: `mbdg-repro reproduce`."""

import math
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from unittest.mock import patch

import papermill
from nbclient.exceptions import DeadKernelError

from mbdg_repro.core.errors import InputError, RunError, require_choice
from mbdg_repro.core.settings import validate
from mbdg_repro.experiments.profiles import is_full_size
from mbdg_repro.experiments.system import (
    capacity,
    committed_figures,
    default_outputs,
    staging_folder,
)
from mbdg_repro.notebook.kernels import OwnKernel, RetrainingKernel, SharingKernel
from mbdg_repro.notebook.parameters import (
    FAILED,
    FOLDED,
    RETRAIN,
    Parameters,
    declared_parameters,
    find_notebooks,
)

if TYPE_CHECKING:
    from mbdg_repro.experiments.tables.tables import Table
    from mbdg_repro.notebook.planning import Plan

Tables = list[dict[str, Any]]
MOST_AT_ONCE = 8
NO_DATA = "MissingDataError"
WHERE_IT_RUNS = {"profile", "device", "output", "executor", "slurm"}


@dataclass(frozen=True)
class Stop:
    """Why a notebook did not reach its end."""

    kind: str
    message: str


@dataclass(frozen=True)
class Reproduction:
    """Some notebooks, their parameters, and where their results go."""

    notebooks: dict[Path, dict[str, Any]]
    """Each with the values of the parameters that it has."""
    checked: Parameters
    folder: Path
    figures: Path

    @classmethod
    def of(cls, names: Sequence[str], parameters: Mapping[str, Any], output: Path | None) -> Self:
        declared = {path: declared_parameters(path) for path in find_notebooks(names)}
        known = dict.fromkeys(name for own in declared.values() for name in own)
        for name in parameters:
            require_choice("notebook parameter", name, known)
        checked = validate(Parameters, {"output": "", **parameters})
        folder = output.expanduser().absolute() if output else default_outputs(checked.profile)
        figures = folder / "figures"
        if checked.output:
            figures = Path(checked.output).expanduser()
        elif checked.profile == "laptop" and not output:
            figures = committed_figures()
        given = {"output": str(figures), **parameters}
        notebooks = {
            path: {name: value for name, value in given.items() if name in own}
            for path, own in declared.items()
        }
        return cls(notebooks, checked, folder, figures)

    def require_a_gpu(self) -> None:
        """Require a GPU if the batch trains on this machine at the papers' size."""
        trains = any("dry_run" in declared_parameters(notebook) for notebook in self.notebooks)
        if trains and self.checked.executor == "local" and is_full_size(self.checked.profile):
            from mbdg_repro.experiments.devices import require_a_gpu

            require_a_gpu(self.checked.profile, self.checked.device)

    def plans(self, retrain: bool) -> list["Plan"]:
        """The plans of the notebooks that train, from the smallest on."""
        from mbdg_repro.notebook.planning import plan_of  # It loads torch.

        with patch.dict(os.environ, {RETRAIN: "1"} if retrain else {}):
            plans = [
                plan_of(notebook, values)
                for notebook, values in self.notebooks.items()
                if "dry_run" in declared_parameters(notebook)
            ]
        return sorted(plans, key=lambda plan: plan.size)


def plan_all(
    names: Sequence[str],
    parameters: Mapping[str, Any],
    output: Path | None,
    retrain: bool = False,
    tflops: float | None = None,
    gigabytes: float | None = None,
) -> "Table":
    """What `reproduce_all` would train, and its cost."""
    from mbdg_repro.experiments.devices import choose_device
    from mbdg_repro.experiments.sweeps.estimate import Estimator
    from mbdg_repro.notebook.planning import summary_of

    if tflops is not None and not 0 < tflops < math.inf:
        raise InputError(f"--speed must be a number of TFLOP/s above 0, and not {tflops}.")
    if gigabytes is not None and not 0 < gigabytes < math.inf:
        raise InputError(f"--memory must be a number of GB above 0, and not {gigabytes}.")
    batch = Reproduction.of(names, parameters, output)
    profile = batch.checked.profile
    device = batch.checked.device if batch.checked.executor == "local" else "auto"
    estimator = Estimator(profile, choose_device(device), tflops)
    return summary_of(batch.plans(retrain), profile, estimator, gigabytes)


def reproduce_all(
    names: Sequence[str], parameters: Mapping[str, Any], output: Path | None, retrain: bool = False
) -> bool:
    """Run the notebooks and print their tables. Returns whether none of them failed.

    Cheap notebooks come first, and those that only read others' records last. One that lacks its
    data is reported as skipped and the others go on, unless it was named.
    """
    batch = Reproduction.of(names, parameters, output)
    if batch.checked.dry_run:
        print(plan_all(names, parameters, output, retrain))
        return True
    profile = batch.checked.profile
    batch.require_a_gpu()
    try:
        batch.folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=batch.folder).close()
    except OSError as error:
        reason = f"Cannot write to {batch.folder}: {error.strerror}. Choose an --output."
        raise RunError(reason) from error

    # Real training needs the whole machine, so only smoke checks share it.
    workers = min(capacity(), MOST_AT_ONCE) if profile == "smoke" else 1
    kernel: type = RetrainingKernel if retrain else OwnKernel
    if workers > 1:
        kernel = SharingKernel
    rewrites = profile != "smoke" and batch.figures == committed_figures()
    if rewrites:
        sys.stderr.write(f"Writing to {batch.figures}. To leave it alone, give --output.\n")
    plans = {} if profile == "smoke" else {p.notebook: p for p in batch.plans(retrain)}
    places = {name: place for place, name in enumerate(plans)}
    notebooks = sorted(batch.notebooks, key=lambda path: places.get(path.stem, len(places)))
    outputs = dict.fromkeys(notebooks, batch.figures)
    for notebook in notebooks if rewrites else ():
        plan = plans.get(notebook.stem)
        if profile != "laptop" or (plan and plan.has_other_data):
            outputs[notebook] = batch.folder / "figures"
            sys.stderr.write(f"{notebook.stem} would not repeat its records, so they stay.\n")

    def attempt(notebook: Path) -> Tables | Stop:
        sys.stderr.write(f"Running {notebook.stem} at the {profile} profile\n")
        values = batch.notebooks[notebook] | {"output": str(outputs[notebook])}
        executed = batch.folder / notebook.name
        try:
            if rewrites and outputs[notebook] == batch.figures:
                return _rewrite(plans.get(notebook.stem), notebook, executed, values, kernel)
            return _execute(notebook, executed, values, kernel)
        except papermill.PapermillExecutionError as error:
            return Stop(error.ename, error.evalue)
        except DeadKernelError:
            return Stop("a dead kernel", "It may have run out of memory. Finished runs are kept.")

    succeeded = True
    with _mapping(workers) as each:
        for notebook, shown in zip(notebooks, each(attempt, notebooks), strict=True):
            executed = batch.folder / notebook.name
            if isinstance(shown, Stop):
                _report_stop(notebook, executed, shown, named=bool(names))
                succeeded &= shown.kind == NO_DATA
                continue
            for table in shown:
                print(table["data"]["text/plain"], end="\n\n", flush=True)
            succeeded &= not _has_failures(shown)
            place = outputs[notebook] / notebook.stem
            if rewrites and _has_failures(shown) and staging_folder(notebook.stem).exists():
                print(f"Some runs failed, so {place} stays as it was.")
                place = staging_folder(notebook.stem)
            print(f"Figures and tables: {place}")
            print(f"Executed notebook:  {executed}\n", flush=True)
    return succeeded


def _rewrite(
    plan: "Plan | None", notebook: Path, executed: Path, values: dict[str, Any], kernel: type
) -> Tables:
    """The notebook writes to a new folder, which replaces its own only if no run failed.

    If every run that it asks for is recorded, it is only redrawn, as a smoke check does.
    """
    if plan and kernel is not RetrainingKernel and set(values) <= WHERE_IT_RUNS:
        missing = {spec.key for request in plan.requests for spec in request.unrecorded}
        sys.stderr.write(f"Runs that its records lack: {len(missing)}\n")
        if not missing:
            return _execute(notebook, executed, values | {"profile": "smoke"}, kernel)
    folder = committed_figures() / notebook.stem
    staged = staging_folder(notebook.stem)
    shutil.rmtree(staged, ignore_errors=True)
    tables = _execute(notebook, executed, values, kernel)
    if staged.exists() and not _has_failures(tables):
        _replace(folder, staged)
    return tables


def _replace(folder: Path, staged: Path) -> None:
    """What the notebook did not write again is kept. The last two steps need no room on a disk."""
    for file in filter(Path.is_file, folder.rglob("*")):
        kept = staged / file.relative_to(folder)
        if not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file, kept)
    earlier = staged.with_suffix(".earlier")
    shutil.rmtree(earlier, ignore_errors=True)
    if folder.exists():
        folder.rename(earlier)
    staged.rename(folder)
    shutil.rmtree(earlier, ignore_errors=True)


def _has_failures(tables: Tables) -> bool:
    return any(table["metadata"].get(FAILED) for table in tables)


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
