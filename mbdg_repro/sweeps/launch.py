"""`sweep`: plan the runs, make the missing ones, and tabulate them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from mbdg_repro.data import Benchmark
from mbdg_repro.record import Record
from mbdg_repro.report.outcomes import outcome_of, planned
from mbdg_repro.report.results import tabulate
from mbdg_repro.report.tables import Table
from mbdg_repro.store import RunFolder
from mbdg_repro.sweeps.execution import Execution, Failure
from mbdg_repro.sweeps.grid import Grid, plan_grid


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
    execution = Execution.of(executor, workers, slurm or {}, device)
    size = {"draws": draws, "trials": trials, "first_trial": first_trial}
    grid = plan_grid(data, algorithms, selection, hold_out, profile, size, settings or {})
    if dry_run:
        return _collect(grid, data, [], execution.estimate(grid.classifiers, data))
    return _collect(grid, data, execution.make(grid.classifiers, data, progress), {})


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
