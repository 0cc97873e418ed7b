"""A reader's runs beside the recorded ones, and whether they are the same experiment."""

from collections.abc import Collection, Sequence
from statistics import fmean

import pandas as pd

from mbdg_repro.algorithms import ALGORITHMS
from mbdg_repro.notebook.frames import defaults
from mbdg_repro.report.labels import label
from mbdg_repro.report.outcomes import planned
from mbdg_repro.report.tables import MISSING, Table, percent
from mbdg_repro.report.warnings import at_the_end
from mbdg_repro.spec import RunSpec
from mbdg_repro.store.record import Record
from mbdg_repro.training.settings import OF_GENERATOR


def counterparts(
    spec: RunSpec, recorded: Sequence[Record], ignoring: Collection[str] = ()
) -> list[Record]:
    """The recorded runs that have every setting that `spec` was given."""

    def has_them(other: RunSpec) -> bool:
        values = dict(other) | other.hyperparameters | other.changed
        if other.generator is not None:
            of_generator = dict(other.generator) | other.generator.hyperparameters
            values |= {OF_GENERATOR + name: value for name, value in of_generator.items()}
        return all(values.get(n) == v for n, v in spec.changed.items() if n not in ignoring)

    return [r for r in recorded if r.spec.algorithm == spec.algorithm and has_them(r.spec)]


def is_an_edit(spec: RunSpec, recorded: Sequence[Record]) -> bool:
    """Whether a classifier was asked for that the records do not show."""
    return (
        bool(recorded)
        and ALGORITHMS[spec.algorithm].classifies
        and not counterparts(spec, recorded)
    )


def side_by_side(
    yours: Sequence[Record], recorded: Sequence[Record], edited: Collection[str]
) -> Table:
    """`edited` are the reader's settings. Rows are means over trials."""
    groups: dict[tuple[str, tuple[str, ...]], list[Record]] = {}
    for record in defaults(yours) or yours:
        name = planned(record.spec, ()).method.label
        groups.setdefault((name, record.spec.held_out), []).append(record)
    rows = []
    for (_, held_out), trials in groups.items():
        theirs = _nearest(trials[0].spec, recorded, edited)
        row = {"held out": ", ".join(held_out), "your accuracy": _accuracy(trials)}
        row |= {"recorded accuracy": _accuracy(theirs), "your loss": _loss(trials)}
        rows.append(row | {"recorded loss": _loss(theirs)})
    beside = f"Recorded: {_size(recorded[0])}." if recorded else "Nothing is recorded."
    caption = f"Your run: {_size(yours[0])}. {beside} At the last step; accuracy in percent."
    cells = pd.DataFrame(rows, [name for name, _ in groups])
    return Table(cells, cells, caption)


def _nearest(spec: RunSpec, recorded: Sequence[Record], edited: Collection[str]) -> list[Record]:
    alike = [r for r in defaults(recorded) if label(r.spec) == label(spec)]
    alike = counterparts(spec, alike, edited) or alike
    alike = [r for r in alike if r.spec.held_out == spec.held_out]
    plainest = min((r.spec.changed for r in alike), key=len, default=None)
    return [r for r in alike if r.spec.changed == plainest]


def _accuracy(records: Sequence[Record]) -> str:
    scores = [r.target_accuracy for r in records if r.target_accuracy is not None]
    return percent(fmean(scores) if scores else None)


def _loss(records: Sequence[Record]) -> str:
    losses = [at_the_end(record, "loss") for record in records if "loss" in record.curves]
    return f"{fmean(losses):.4g}" if losses else MISSING


def _size(record: Record) -> str:
    spec = record.spec
    return f"{spec.dataset}, {spec.profile} profile, {spec.steps:,} steps"
