"""The runs of a notebook that failed, as a table and as notes below its other tables."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import pandas as pd

from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.tables.labels import row_for
from mbdg_repro.experiments.tables.tables import Table, counted


@dataclass(frozen=True)
class FailedRun:
    spec: RunSpec
    cause: str


def failure_table(failed: Iterable[FailedRun]) -> Table:
    numbers = pd.DataFrame(
        {
            "label": row_for(run.spec).label,
            "run": run.spec.key,
            "held out": ", ".join(run.spec.held_out),
            "trial": run.spec.trial,
            "cause": run.cause,
        }
        for run in failed
    )
    caption = (
        "These runs failed. The notebook goes on without them, and tries them again next time."
    )
    return Table(numbers.set_index("label"), numbers, caption)


def failure_notes(failed: Collection[FailedRun]) -> list[str]:
    """One for each row that lacks runs."""
    if not failed:
        return []
    rows = failure_table(failed).numbers.groupby("label", sort=False)
    return [
        f"{label} lacks {counted(len(runs), 'run')} that failed, with "
        f"{'; '.join(runs['held out'].unique())} held out. {runs['cause'].iloc[0]}"
        for label, runs in rows
    ]
