"""`sweep`: plan the runs, make the missing ones, and tabulate them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from pydantic import Field, PositiveInt

from mbdg_repro.data import Benchmark
from mbdg_repro.errors import InputError
from mbdg_repro.networks.backbones import TimmNetwork
from mbdg_repro.progress import progress_bar
from mbdg_repro.record import Record
from mbdg_repro.report.outcomes import outcome_of, planned
from mbdg_repro.report.results import tabulate
from mbdg_repro.report.tables import Table
from mbdg_repro.spec import RunSpec
from mbdg_repro.store import RunFolder, require_writable_store
from mbdg_repro.sweeps.estimate import estimate_seconds
from mbdg_repro.sweeps.grid import Grid, plan_grid
from mbdg_repro.sweeps.jobs import unfinished
from mbdg_repro.sweeps.local import run_locally, slots
from mbdg_repro.sweeps.slurm import Cluster, check_options
from mbdg_repro.validation import Settings, validate

log = logging.getLogger(__name__)


class Execution(Settings):
    executor: Literal["local", "slurm"]
    workers: PositiveInt | None
    device: str = Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")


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


def sweep(
    data: Benchmark,
    algorithms: str | Sequence[str],
    selection: str,
    *,
    hold_out: str | Sequence[str] = (),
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
        dry_run: train nothing, and estimate the time of each missing run.
    """
    validate(Execution, {"executor": executor, "workers": workers, "device": device})
    if slurm and executor != "slurm":
        raise InputError("Slurm options are given, but the executor is local. Choose slurm.")
    options = check_options(({"array_parallelism": workers} if workers else {}) | dict(slurm or {}))
    size = {"draws": draws, "trials": trials, "first_trial": first_trial}
    grid = plan_grid(data, algorithms, selection, hold_out, profile, size, settings or {})
    missing = unfinished(grid.classifiers)
    if dry_run:
        seconds = estimate_seconds(missing, data, device if executor == "local" else "auto")
        return _collect(grid, data, [], {s.key: t for s, t in zip(missing, seconds, strict=True)})

    failures: list[Failure] = []
    cluster = Cluster(data.origin, device, options) if executor == "slurm" else None
    devices = [] if cluster else slots(missing, device, workers)
    if missing:
        require_writable_store()
    # Once, here: compute nodes are often offline, and one clear error beats one for each run.
    for name in {spec.backbone for spec in missing if spec.backbone_weights == "pretrained"}:
        TimmNetwork(name).load_pretrained()
    with progress_bar("Sweep", len(missing), 0, "run", progress and bool(missing)) as bar:

        def report(spec: RunSpec, cause: str | None) -> None:
            if cause is not None:
                failures.append(Failure(spec.key, cause, RunFolder.of(spec.key).log_file))
                log.warning("%s", failures[-1])
            bar.update()

        if cluster:
            cluster.run(missing, report)
        else:
            run_locally(missing, data.origin, devices, report)
    return _collect(grid, data, failures, {})


def _collect(
    grid: Grid, data: Benchmark, failures: list[Failure], seconds: Mapping[str, float]
) -> Sweep:
    generators = {run.key: run for spec in grid.classifiers for run in spec.prerequisites}
    failed, rows, records, outcomes = {failure.run for failure in failures}, [], [], []
    for spec in [*generators.values(), *grid.classifiers]:
        folder = RunFolder.of(key := spec.key)
        record = folder.read_record()
        state = "done" if record else "failed" if key in failed else folder.state()
        identity = spec.model_dump(include={"trial", "draw"})
        where = {"held_out": ", ".join(spec.held_out)}
        rows.append(
            {"run": key, "algorithm": spec.algorithm}
            | where
            | identity
            | {"state": state, "seconds": seconds.get(key, 0.0)}
        )
        if key in generators:
            continue
        if record is None:
            outcomes.append(planned(spec, data.domains))
        else:
            records.append(record.model_copy(update={"spec": spec}))
            outcomes.append(outcome_of(records[-1]))
    return Sweep(tabulate(outcomes, grid.rule, grid.targets), records, failures, pd.DataFrame(rows))
