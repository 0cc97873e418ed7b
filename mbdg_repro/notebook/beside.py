"""A reader's runs beside the recorded ones, and whether they are the same experiment."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

import pandas as pd

from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.experiments.datasets.catalog import INSTALLED
from mbdg_repro.experiments.runs.settings import OF_GENERATOR
from mbdg_repro.experiments.spec import RunSpec, Value
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.tables.labels import label
from mbdg_repro.experiments.tables.outcomes import planned
from mbdg_repro.experiments.tables.tables import MISSING, Table, percent
from mbdg_repro.experiments.tables.warnings import at_the_end
from mbdg_repro.notebook.frames import defaults


def counterparts(
    spec: RunSpec, recorded: Sequence[Record], ignoring: Collection[str] = ()
) -> list[Record]:
    """The recorded runs that have every setting that `spec` was given."""
    return [
        record
        for record in recorded
        if record.spec.algorithm == spec.algorithm and _has(record.spec, spec.changed, ignoring)
    ]


def _has(spec: RunSpec, settings: Mapping[str, Value], ignoring: Collection[str]) -> bool:
    values = dict(spec) | spec.hyperparameters | spec.changed
    if spec.generator is not None:
        of_generator = dict(spec.generator) | spec.generator.hyperparameters
        values |= {OF_GENERATOR + name: value for name, value in of_generator.items()}
    return all(values.get(name) == v for name, v in settings.items() if name not in ignoring)


def is_an_edit(spec: RunSpec, recorded: Sequence[Record]) -> bool:
    """Whether a classifier was asked for that the records do not show."""
    return (
        bool(recorded)
        and ALGORITHMS[spec.algorithm].classifies
        and not counterparts(spec, recorded)
    )


def side_by_side(
    new: Sequence[Record], recorded: Sequence[Record], edited: Collection[str], whose: str
) -> Table:
    """`edited` are the reader's settings, and `whose` heads their columns. Rows are means."""
    groups: dict[tuple[str, tuple[str, ...]], list[Record]] = {}
    for record in defaults(new) or new:
        name = planned(record.spec, ()).method.label
        groups.setdefault((name, record.spec.held_out), []).append(record)
    rows = []
    shown = []
    for (_, held_out), trials in groups.items():
        theirs = same_row(trials[0].spec, recorded, edited)
        shown += theirs
        row = {"held out": ", ".join(held_out), f"{whose} accuracy": _accuracy(trials)}
        row |= {"recorded accuracy": _accuracy(theirs), f"{whose} loss": _loss(trials)}
        rows.append(row | {"recorded loss": _loss(theirs)})
    beside = f"Recorded: {_sizes(shown)}." if shown else "No such row is recorded."
    caption = f"{whose.capitalize()} run: {_sizes(new)}. {beside} Last step, accuracy in percent."
    cells = pd.DataFrame(rows, [name for name, _ in groups])
    return Table(cells, cells, caption)


def same_row(spec: RunSpec, recorded: Sequence[Record], edited: Collection[str]) -> list[Record]:
    """The recorded runs that differ from `spec` in their profile and in what is `edited` alone."""
    alike = [
        record
        for record in counterparts(spec, defaults(recorded), edited)
        if _place_of(record.spec) == _place_of(spec)
        and _has(spec, _of_the_method(record.spec), edited)
    ]
    # If the reader set a margin, the recorded row with its usual one is the fair comparison.
    plainest = min((record.spec.changed for record in alike), key=len, default=None)
    return [record for record in alike if record.spec.changed == plainest]


def _place_of(spec: RunSpec) -> tuple[object, ...]:
    return label(spec), spec.dataset.removesuffix(INSTALLED), spec.held_out


def _of_the_method(spec: RunSpec) -> dict[str, Value]:
    """Of the settings that a run was given: those that do not only size it."""
    return {name: value for name, value in spec.changed.items() if name in spec.hyperparameters}


def _accuracy(records: Sequence[Record]) -> str:
    scores = [r.target_accuracy for r in records if r.target_accuracy is not None]
    return percent(fmean(scores) if scores else None)


def _loss(records: Sequence[Record]) -> str:
    losses = [at_the_end(record, "loss") for record in records if "loss" in record.curves]
    return f"{fmean(losses):.4g}" if losses else MISSING


def _sizes(records: Sequence[Record]) -> str:
    specs = [record.spec for record in records]
    sizes = (f"{spec.dataset}, {spec.profile} profile, {spec.steps:,} steps" for spec in specs)
    return "; ".join(dict.fromkeys(sizes))
