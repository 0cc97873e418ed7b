"""Results tables: a row for each method, and a column for each held-out domain."""

import gc
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.files import PathLike
from mbdg_repro.report.cells import Cell, row_of, summaries
from mbdg_repro.report.frames import TITLES
from mbdg_repro.report.outcomes import Experiment, Method, Outcome
from mbdg_repro.report.published import published_row
from mbdg_repro.report.reading import read_outcomes
from mbdg_repro.report.selection import RULES, Rule
from mbdg_repro.report.tables import Table, count_range, counted, estimate, side_by_side
from mbdg_repro.spec import OOD_VALIDATION

LACKS_SHOWN = 6


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Records form no cycles, and searching millions of new objects for some doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_cycle_collection()
def table(folders: PathLike | Iterable[PathLike], selection: str | None = None) -> list[Table]:
    """The results of the finished runs under `folders`: a table for each dataset and profile.

    Args:
        folders: run stores, notebooks' folders under `figures`, or DomainBed's output folders.
        selection: the name of a rule. By default, every rule that the runs allow.
    """
    if selection is not None:
        require_choice("selection rule", selection, RULES)
    experiments: dict[Experiment, list[Outcome]] = defaultdict(list)
    for folder in [folders] if isinstance(folders, str | os.PathLike) else folders:
        for outcome in read_outcomes(Path(folder).expanduser()):
            experiments[outcome.experiment].append(outcome)

    tables, objections = [], []
    names = Counter((each.dataset, each.profile) for each in experiments)
    for experiment, outcomes in sorted(experiments.items()):
        for rule in [RULES[selection]] if selection else RULES.values():
            if (objection := rule.objection(outcomes[0].domains)) is not None:
                objections.append(f"{rule.name} does not fit {experiment.dataset}: {objection}.")
                continue
            result = tabulate(outcomes, rule)
            if names[experiment.dataset, experiment.profile] > 1:
                caption = f"{result.caption} Data: {experiment.fingerprint}."
                result = replace(result, caption=caption)
            if selection or result.numbers["n"].any():
                tables.append(result)
    if not tables:
        unserved = "No run holds out one domain alone, so there is nothing to report."
        raise InputError(" ".join(objections) if selection else unserved)
    return tables


def tabulate(
    outcomes: Sequence[Outcome], rule: Rule, targets: Sequence[str] | None = None
) -> Table:
    """Held-out accuracy on `targets`, which default to every domain that can be held out."""
    if len(experiments := sorted({outcome.experiment for outcome in outcomes})) != 1:
        raise InputError(f"Runs of different data or profiles are never pooled: {experiments}.")
    experiment, domains = experiments[0], outcomes[0].domains
    official = OOD_VALIDATION in domains
    targets = targets or (sorted(outcomes[0].held_out) if official else domains)

    rows, numbers = {}, []
    for method, own in _methods(outcomes, rule).items():
        cells = row_of(own, rule, targets)
        rows[method.label] = cells + (summaries(cells) if len(targets) == len(domains) else [])
        numbers += _numbers(experiment, rule, method, rows[method.label])
    frame = pd.DataFrame(numbers)
    counts = [
        counted(len({getattr(o, what) for o in outcomes}), what) for what in ("trial", "draw")
    ]
    caption = (
        f"Held-out accuracy (%) ± standard error over n trials. {experiment.dataset}, "
        f"{experiment.profile} profile, {rule.title}, {', '.join(counts)}."
    )
    notes = [_note(label, cell) for label, cells in rows.items() for cell in cells]
    return _as_table(frame, caption, [note for note in notes if note])


def _methods(outcomes: Sequence[Outcome], rule: Rule) -> dict[Method, list[Outcome]]:
    """The runs of each row, under labels that tell the rows apart."""
    groups: dict[Method, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.method].append(outcome)
    if rule.name == "transformed-validation":
        for method, own in list(groups.items()):
            if scored := [outcome for outcome in own if outcome.validate_under]:
                del groups[method]
            for outcome in scored:
                label = f"{method.label}, validated under the {outcome.validate_under}"
                groups[replace(method, label=label)].append(outcome)
    labels, order = Counter(method.label for method in groups), list(TITLES)
    ranked = sorted(groups, key=lambda m: ([*order, m.algorithm].index(m.algorithm), m.label))
    return {
        replace(m, label=f"{m.label} [{m.size or 'defaults'}]")
        if labels[m.label] > 1
        else m: groups[m]
        for m in ranked
    }


def _numbers(
    experiment: Experiment, rule: Rule, method: Method, cells: Sequence[Cell]
) -> list[dict[str, Any]]:
    source, printed = published_row(experiment.dataset, rule.name, method.algorithm)
    rows = []
    for cell in cells:
        theirs = printed.get(cell.name) if method.as_published else None
        rows.append(
            {
                "dataset": experiment.dataset,
                "algorithm": method.algorithm,
                "domain": cell.name,
                "mean": cell.mean,
                "stderr": cell.stderr,
                "n": len(cell.accuracies),
                "kind": cell.kind,
                "label": method.label,
                "selection": rule.name,
                "sees_target": rule.name == "oracle",
                "profile": experiment.profile,
                "fingerprint": experiment.fingerprint,
                "published": theirs[0] if theirs else math.nan,
                "published_stderr": theirs[1] if theirs else math.nan,
                "published_in": source if theirs else "",
                "runs": " ".join(cell.runs),
                "missing": "; ".join(cell.missing),
            }
        )
    return rows


def _as_table(numbers: pd.DataFrame, caption: str, notes: Sequence[str]) -> Table:
    rows = list(numbers.itertuples())
    texts = [estimate(row.mean, row.stderr) + "*" * bool(row.missing) for row in rows]
    cells = side_by_side(numbers, texts, count_range(numbers[numbers["kind"] == "domain"]))
    sources = numbers[numbers["published_in"] != ""].groupby("label")["published_in"].first()
    if len(sources):
        cells.insert(cells.shape[1], "published in", sources, allow_duplicates=True)
    traces = {(row.label, row.domain): row.runs for row in rows}
    highest = numbers[
        numbers["mean"] == numbers.groupby(["kind", "domain"])["mean"].transform("max")
    ]
    best = set(zip(highest["label"], highest["domain"], strict=True)) if len(cells) > 1 else set()
    return Table(cells, numbers, caption, notes, traces, best)


def _note(label: str, cell: Cell) -> str | None:
    if cell.kind != "domain" or not cell.missing:
        return None
    more = len(cell.missing) - LACKS_SHOWN
    rest = f"; and {more} more, which the CSV lists" if more > 0 else ""
    return f"* {label}, {cell.name}, lacks {'; '.join(cell.missing[:LACKS_SHOWN])}{rest}."
