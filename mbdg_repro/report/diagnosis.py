"""What a run's curves say about its constraint and its steadiness."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import pandas as pd

from mbdg_repro.record import Record
from mbdg_repro.report.frames import scores
from mbdg_repro.report.tables import Table, describe

END_SHARE = 0.1
"""The end of training is its last tenth."""


def defaults(records: Sequence[Record]) -> list[Record]:
    """The runs with the default settings that hold out one domain."""
    return [r for r in records if r.spec.draw == 0 and len(r.spec.held_out) == 1]


def at_the_end(record: Record, term: str) -> float:
    curve = record.curves[term]
    return fmean(curve[-max(1, int(END_SHARE * len(curve))) :])


def endings(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each run that has a multiplier: its last scores, and where its constraint stood."""
    own = [record for record in defaults(records) if "multiplier" in record.curves]
    frame = scores(own).query("last").drop(columns=["step", "last"]).reset_index(drop=True)
    for setting in ("margin", "dual_step"):
        frame[setting] = [record.spec.hyperparameters[setting] for record in own]
    for term in ("distance", "multiplier"):
        frame[term] = [at_the_end(record, term) for record in own]
    return frame


def constraint_table(records: Sequence[Record]) -> Table:
    """Whether each constraint was met, and at what price. A multiplier of 0 changes nothing."""
    numbers = endings(records)
    groups = numbers.groupby("label", sort=False)
    cells = groups[["margin", "distance", "multiplier"]].mean().map("{:.3g}".format)
    cells["largest multiplier"] = groups["multiplier"].max().map("{:.3g}".format)
    cells["runs"] = groups.size()
    caption = f"Means over the last tenth of training, and over runs. {describe(records)}."
    return Table(cells, numbers, caption)


def steadiness(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each run, from its curve of held-out accuracy in percent.

    "mean" is the curve's average, which is high if the run learns early. "fall" is its largest
    drop below its best so far.
    """
    curves = scores(records)
    by_run = curves.groupby("run", sort=False)["accuracy"]
    measures = by_run.agg(mean="mean", fall=lambda a: (np.maximum.accumulate(a) - a).max())
    return curves.query("last").drop(columns=["step", "last"]).join(measures, on="run")
