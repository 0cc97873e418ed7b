"""The runs that a notebook asks for, and what they will cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.sweeps.grid import fully_scored, plan_grid
from mbdg_repro.experiments.tables.labels import title_of
from mbdg_repro.experiments.tables.tables import Table

PARTNER: dict[str, Any] = {"additions": False}
"""The settings of DDG in the partner reading, unmodified."""
AS_PRINTED = PARTNER | {"reading": "printed"}
"""The settings of DDG as its paper's Algorithm 1 prints it."""
AS_RELEASED = ("ddg-released", "ddg-aug-released", "erm-paired")
"""The algorithms of DDG as its authors' code has it, and their control."""


@dataclass(frozen=True)
class Rows:
    """One sweep among those behind a notebook's tables. The fields are `mbdg_repro.sweep`'s."""

    algorithms: Sequence[str]
    selection: str = "training-domain"
    hold_out: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    draws: int | None = 1
    """By default, only the default settings. None is the profile's random search."""
    trials: int | None = None
    profile: str | None = None
    """By default, the notebook's."""


@dataclass(frozen=True)
class Request:
    """Runs that a dry run was asked for."""

    data: Benchmark
    specs: Sequence[RunSpec]
    unknown: Sequence[RunSpec]
    """Those of which no notebook has a record."""
    unrecorded: Sequence[RunSpec]
    """Those that this notebook's own records lack."""


def searched(algorithms: Sequence[str], selection: str, **options: Any) -> Rows:
    """Rows with the profile's random search over hyperparameters."""
    return Rows(algorithms, selection, draws=None, **options)


def on_cells(algorithms: Sequence[str], hold_out: Sequence[str] = (), **settings: Any) -> Rows:
    """Rows on the blood cells, which stand in for Camelyon17: from random weights, in five trials.

    A cell has no up or down, so it is turned. One learned generator serves all the trials.
    """
    settings |= {"augmentation": "turns"}
    if settings.get("transformation") == "learned":
        settings.setdefault("shared_generator", True)
    return Rows(algorithms, hold_out=hold_out, settings=settings, trials=5, profile="scratch")


def plan_rows(data: Benchmark, grid: Sequence[Rows], profile: str) -> list[RunSpec]:
    """Each run once, whole trials first. One that scores every checkpoint serves any rule."""
    specs: dict[str, RunSpec] = {}
    for rows in grid:
        size = {"draws": rows.draws, "trials": rows.trials}
        where = (rows.selection, rows.hold_out, rows.profile or profile)
        for spec in plan_grid(data, rows.algorithms, *where, size, rows.settings).classifiers:
            fuller = fully_scored(spec).key
            if fuller not in specs or specs[fuller].score_target != "always":
                specs[fuller] = spec
    return sorted(specs.values(), key=lambda spec: spec.trial)


def cost_table(specs: Sequence[RunSpec], seconds: Mapping[str, float], pace: str) -> Table:
    """A row for each algorithm. `seconds` has the runs that are still to be made."""
    runs = {run.key: run for spec in specs for run in (*spec.prerequisites, spec)}
    by_run = pd.DataFrame(
        {
            "algorithm": title_of(spec.algorithm),
            "runs": 1,
            "to make": int(key in seconds),
            "steps": spec.steps if key in seconds else 0,
            "hours": seconds.get(key, 0) / 3600,
        }
        for key, spec in runs.items()
    )
    numbers = by_run.groupby("algorithm", sort=False).sum()
    numbers.loc["all"] = numbers.sum()
    cells = numbers.map("{:,.0f}".format).assign(hours=numbers["hours"].map("{:,.2f}".format))
    caption = (
        f"Nothing was trained. {specs[0].dataset}, {specs[0].profile} profile. "
        f"The hours are rough, and are at {pace}."
    )
    return Table(cells, numbers.reset_index(), caption)
