"""`sweep`: plan the runs, make the missing ones here or on a cluster, and tabulate them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
from pydantic import Field, PositiveInt

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.loop import progress_bar
from mbdg_repro.core.settings import Settings, validate
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.datasets.catalog import opened
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.failures import explaining_interrupts
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.runs.trainer import as_asked, require_a_gpu_for
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.folder import RunFolder, require_writable_store
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.sweeps.estimate import Estimator
from mbdg_repro.experiments.sweeps.grid import Grid, plan_grid
from mbdg_repro.experiments.sweeps.jobs import unfinished
from mbdg_repro.experiments.sweeps.local import run_locally, slots
from mbdg_repro.experiments.sweeps.slurm import Cluster, SlurmOptions, check_options
from mbdg_repro.experiments.system import PathLike
from mbdg_repro.experiments.tables.accuracy import tabulate
from mbdg_repro.experiments.tables.selection import outcome_of, planned
from mbdg_repro.experiments.tables.tables import Table
from mbdg_repro.experiments.tables.warnings import warn_of

log = logging.getLogger(__name__)

RUN_COLUMNS = ["run", "algorithm", "held_out", "trial", "draw", "state", "seconds"]


@dataclass(frozen=True)
class Failure:
    run: str
    cause: str
    log: Path

    def __str__(self) -> str:
        return f"{self.run} failed: {self.cause} Log: {self.log}"


@dataclass(frozen=True)
class Sweep:
    table: Table
    records: list[Record] = field(repr=False)
    """Of the classifiers that have finished."""
    failures: list[Failure]
    runs: pd.DataFrame = field(repr=False)
    """Every run and its state, generators first. A dry run also estimates the `seconds` of each."""
    pace: str = ""
    """The speed behind those estimates."""


def sweep(
    data: Benchmark | PathLike,
    algorithms: str | Sequence[str],
    selection: str,
    *,
    hold_out: str | Sequence[str] | None = (),
    profile: str = "laptop",
    draws: int | None = None,
    trials: int | None = None,
    first_trial: int = 0,
    settings: Mapping[str, Any] | None = None,
    executor: str = "local",
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    device: str = "auto",
    dry_run: bool = False,
    progress: bool = True,
) -> Sweep:
    """Make the runs that `selection` needs and the store lacks. A failed one spares the others.

    Args:
        hold_out: the domains to report, each held out in its turn. By default, all.
        draws, trials: how many of each. By default, the profile's numbers.
        settings: as for `plan`. Each algorithm takes those that it has, and they are not searched.
        executor: "local" or "slurm".
        workers: the most runs at once.
        slurm: long options of sbatch, such as {"partition": "gpu", "gpus": 1, "time": 120}.
        dry_run: train nothing, and estimate roughly the time of each missing run.
    """
    data = opened(data)
    hold_out = () if hold_out is None else hold_out
    execution = Execution.of(executor, workers, slurm or {}, device)
    size = {"draws": draws, "trials": trials, "first_trial": first_trial}
    grid = plan_grid(data, algorithms, selection, hold_out, profile, size, settings or {})
    if dry_run:
        seconds, pace = execution.estimate(grid.classifiers, data, profile)
        return replace(_collect(grid, data, [], seconds), pace=pace)
    result = _collect(grid, data, execution.make(grid.classifiers, data, progress), {})
    warn_of(result.records)
    return result


def _collect(
    grid: Grid, data: Benchmark, failures: list[Failure], seconds: Mapping[str, float]
) -> Sweep:
    generators = {run.key: run for spec in grid.classifiers for run in spec.prerequisites}
    failed = {failure.run for failure in failures}
    rows = []
    records = []
    outcomes = []
    for spec in [*generators.values(), *grid.classifiers]:
        key = spec.key
        folder = RunFolder.of(key)
        record = folder.read_record()
        if record is not None:
            state = "done"
        elif key in failed:
            state = "failed"
        else:
            state = folder.state()
        identity = (key, spec.algorithm, ", ".join(spec.held_out), spec.trial, spec.draw)
        rows.append((*identity, state, seconds.get(key, 0.0)))
        if key in generators:
            continue
        if record is None:
            outcomes.append(planned(spec, data.domains))
        else:
            records.append(as_asked(record, spec, data))
            outcomes.append(outcome_of(records[-1]))
    runs = pd.DataFrame(rows, columns=RUN_COLUMNS)
    return Sweep(tabulate(outcomes, grid.rule, grid.targets), records, failures, runs)


class Execution(Settings):
    executor: Literal["local", "slurm"]
    workers: PositiveInt | None
    device: str = Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    options: SlurmOptions

    @classmethod
    def of(cls, executor: str, workers: int | None, slurm: Mapping[str, Any], device: str) -> Self:
        fields = {"executor": executor, "workers": workers, "device": device}
        checked = validate(cls, fields | {"options": {}})
        if slurm and executor != "slurm":
            raise InputError("Slurm options are given, but the executor is local. Choose slurm.")
        options = check_options(({"array_parallelism": workers} if workers else {}) | dict(slurm))
        return checked.model_copy(update={"options": options})

    @property
    def device_here(self) -> str:
        """The device of this process. With Slurm, `device` is the jobs' alone."""
        return self.device if self.executor == "local" else "auto"

    def estimate(
        self, specs: Sequence[RunSpec], data: Benchmark, profile: str
    ) -> tuple[dict[str, float], str]:
        """The rough seconds of each run that `make` would train, by name, and at what speed."""
        estimator = Estimator(profile, choose_device(self.device_here))
        seconds = {run.key: estimator.cost(run, data).seconds for run in unfinished(specs)}
        return seconds, estimator.pace

    def make(self, specs: Sequence[RunSpec], data: Benchmark, progress: bool) -> list[Failure]:
        """Train what is missing of `specs` and their generators. A failed run spares the others."""
        missing = unfinished(specs)
        failures = []
        on_slurm = self.executor == "slurm"
        require_a_gpu_for([] if on_slurm else missing, self.device)
        cluster = Cluster(data.origin, self.device, self.options) if on_slurm else None
        devices = [] if cluster else slots(missing, self.device, self.workers)
        if missing:
            require_writable_store()
        for spec in missing if progress else ():
            for file in RunFolder.of(spec.key).checkpoint_files()[:1]:
                log.warning("Resuming %s at step %d.", spec.key, int(file.stem.split("-")[1]))
        # Once, here: compute nodes are often offline, and one clear error beats one for each run.
        fetch_for(missing)
        with progress_bar("Sweep", len(missing), 0, "run", progress and bool(missing)) as bar:

            def report(spec: RunSpec, cause: str | None) -> None:
                if cause is not None:
                    failures.append(Failure(spec.key, cause, RunFolder.of(spec.key).log_file))
                    log.warning("%s", failures[-1])
                bar.update()

            if cluster:
                cluster.run(missing, report)
            else:
                with explaining_interrupts():
                    run_locally(missing, data.origin, devices, report)
        return failures


def fetch_for(specs: Sequence[RunSpec]) -> None:
    """What their backbones take from the Hub."""
    kinds = {(type(inputs_of(s)), s.backbone, s.backbone_weights): s for s in specs}
    for spec in kinds.values():
        inputs_of(spec).fetch()
