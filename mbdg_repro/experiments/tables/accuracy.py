"""Results tables: a row for each method, and a column for each held-out domain."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import pandas as pd

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.spec import OOD_VALIDATION
from mbdg_repro.experiments.store.folder import KEY
from mbdg_repro.experiments.tables.labels import Row, one_row_called, rows_called
from mbdg_repro.experiments.tables.published import row_number, with_published
from mbdg_repro.experiments.tables.selection import Experiment, Outcome, Rule, Runs, select
from mbdg_repro.experiments.tables.tables import (
    Cell,
    Table,
    count_range,
    counted,
    earlier_code,
    estimate,
    side_by_side,
    trials_among,
)

log = logging.getLogger(__name__)


LACKS_SHOWN = 6
Grid = dict[int, dict[int, dict[frozenset[str], Outcome]]]
"""By trial, then draw, then the domains held out."""


def row_of(outcomes: Sequence[Outcome], rule: Rule, targets: Sequence[str]) -> list[Cell]:
    """The cells of one method's runs. Every trial and draw is expected for every target."""
    grid = _grid(outcomes)
    domains = outcomes[0].domains
    cells = []
    for target in targets:
        chosen = {trial: select(rule, target, draws.values()) for trial, draws in grid.items()}
        found = {trial: choice for trial, choice in chosen.items() if choice is not None}
        missing = [
            lack
            for trial, draws in grid.items()
            for draw, runs in draws.items()
            for lack in _lacks(rule, target, domains, runs, f"trial {trial}, draw {draw}")
        ]
        accuracies = {trial: 100 * c.evaluation.target[target] for trial, c in found.items()}
        runs = [f"{choice.outcome.run}@{choice.evaluation.step}" for choice in found.values()]
        cells.append(Cell(target, "domain", accuracies, runs, missing))
        regions = {trial: choice.evaluation.worst_region for trial, choice in found.items()}
        worst = {
            trial: 100 * by_domain[target]
            for trial, by_domain in regions.items()
            if target in by_domain
        }
        if worst:
            cells.append(Cell(f"{target}, worst region", "worst-region", worst, runs, missing))
    return cells


def summaries(cells: Sequence[Cell]) -> list[Cell]:
    """The average and the worst of a row's domains. Both are blank unless every domain is there.

    The average is taken within each trial that has every domain, and then over those trials.
    """
    if not all(cell.accuracies for cell in cells):
        return [Cell("average", "average"), Cell("worst", "worst")]
    trials = sorted(set.intersection(*(set(cell.accuracies) for cell in cells)))
    averages = {trial: fmean(cell.accuracies[trial] for cell in cells) for trial in trials}
    pairs = (pair for cell in cells for pair in zip(cell.accuracies, cell.runs, strict=True))
    runs = [run for trial, run in pairs if trial in averages]
    missing = [lack for cell in cells for lack in cell.missing]
    worst = min(cells, key=lambda cell: cell.mean)
    return [
        Cell("average", "average", averages, runs, missing),
        replace(worst, name="worst", kind="worst", missing=missing),
    ]


def _grid(outcomes: Sequence[Outcome]) -> Grid:
    found: dict[tuple[int, int], dict[frozenset[str], Outcome]] = defaultdict(dict)
    for outcome in sorted(
        outcomes,
        key=lambda o: (bool(o.evaluations), o.is_done, o.scores_every_step, o.started, o.run),
    ):
        runs = found[outcome.trial, outcome.draw]
        other = runs.get(outcome.held_out)
        if other is not None and _disagree(other, outcome):
            log.warning("%s and %s fill one place. Using the later.", other.run, outcome.run)
        runs[outcome.held_out] = outcome
    trials, draws = (sorted(set(numbers)) for numbers in zip(*found, strict=True))
    return {trial: {draw: found[trial, draw] for draw in draws} for trial in trials}


def _disagree(first: Outcome, second: Outcome) -> bool:
    if not (first.evaluations and second.evaluations):
        return False
    return first.evaluations[-1].target != second.evaluations[-1].target


def _lacks(rule: Rule, target: str, domains: Sequence[str], runs: Runs, place: str) -> list[str]:
    lacks = []
    for held_out in rule.needs(target, domains):
        run = runs.get(held_out)
        names = " and ".join(name for name in domains if name in held_out)
        if run is None or not run.evaluations:
            lacks.append(f"{'a run' if run is None else run.run} without {names} ({place})")
    if lacks:
        return lacks
    run = runs[frozenset([target])]
    return [] if any(rule.candidates(run, runs)) else [f"{why_unscored(rule, run)} ({place})"]


def why_unscored(rule: Rule, run: Outcome) -> str:
    """What a finished run lacks, if `rule` can take no checkpoint from it."""
    read = sorted(run.held_out) if rule.name == "oracle" else run.sources
    empty = [name for name in read if name not in run.evaluations[-1].validation]
    if len(empty) == len(read) and not rule.uses_pairs:
        return f"validation images of {', '.join(empty)}, where that split is empty in {run.run}"
    return f"a score for {rule.name} selection in {run.run}"


def tabulate(
    outcomes: Sequence[Outcome],
    rule: Rule,
    targets: Sequence[str] | None = None,
    rows: Sequence[str] = (),
    baseline: str | None = None,
    damaged: Sequence[str] = (),
) -> Table:
    """Held-out accuracy on `targets`, which default to every domain that can be held out.

    `rows` and `baseline` are names of algorithms, or labels. By default, every row is shown.
    `damaged` names the runs that could not be read, and that a row may therefore lack.
    """
    experiments = sorted({outcome.experiment for outcome in outcomes})
    if len(experiments) != 1:
        raise InputError(f"Runs of different data or profiles are never pooled: {experiments}.")
    experiment = experiments[0]
    domains = outcomes[0].domains
    official = OOD_VALIDATION in domains
    targets = targets or (sorted(outcomes[0].held_out) if official else domains)

    methods = rows_among(outcomes, rule)
    by_row = {method: row_of(runs, rule, targets) for method, runs in methods.items()}
    for method, cells in by_row.items():
        unread = [
            f"{run}, if that damaged run is its own" for run in damaged if _may_be_of(method, run)
        ]
        by_row[method] = [replace(cell, missing=[*cell.missing, *unread]) for cell in cells]
    reference = None if baseline is None else one_row_called(baseline, methods)
    shown = [*filter(None, [reference]), *rows_called(rows, methods)] if rows else [*methods]
    shown = list(dict.fromkeys(shown))
    numbers = []
    for method in shown:
        cells = by_row[method]
        cells = cells + (summaries(cells) if len(targets) == len(domains) else [])
        numbers += _numbers(experiment, rule, method, cells)
    runs = [outcome for method in shown for outcome in methods[method]]
    trials = trials_among(len(cell.accuracies) for method in shown for cell in by_row[method])
    draws = counted(len({outcome.draw for outcome in runs}), "draw")
    caption = (
        f"Held-out accuracy (%) ± standard error over n trials. {experiment.dataset}, "
        f"{experiment.profile} profile, {rule.title}, {trials}, {draws}"
        f"{earlier_code(outcome.superseded for outcome in runs)}."
    )
    notes = [_note(method.label, cell) for method in shown for cell in by_row[method]]
    of_g = [note for method in shown for note in _failed_generators(method.label, methods[method])]
    as_published = [method.label for method in shown if method.as_published]
    frame = with_published(pd.DataFrame(numbers), rule.name, as_published)
    table = _as_table(frame, caption, [*filter(None, notes), *of_g])
    table = replace(table, label=f"{experiment.dataset} {experiment.profile} {rule.name}")
    if reference is None:
        return table
    from mbdg_repro.experiments.tables.claims import with_differences  # It loads SciPy.

    return with_differences(table, {method: by_row[method] for method in shown}, reference)


def _may_be_of(method: Row, run: str) -> bool:
    """A stored run's name begins with its algorithm. Any other name says nothing."""
    return not KEY.fullmatch(run) or run.rpartition("-")[0] == method.algorithm


def rows_among(outcomes: Sequence[Outcome], rule: Rule) -> dict[Row, list[Outcome]]:
    """The runs of each row that `rule` reads, under labels that tell the rows apart."""
    groups: dict[Row, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        if rule.reads(outcome.draw):
            groups[outcome.method].append(outcome)
    if rule.name == "transformed-validation":
        for method, runs in list(groups.items()):
            scored = [outcome for outcome in runs if outcome.validate_under]
            if scored:
                del groups[method]
            for outcome in scored:
                settings = (*method.settings, f"validated under the {outcome.validate_under}")
                groups[replace(method, settings=settings)].append(outcome)
    labels = Counter(method.label for method in groups)
    ranked = sorted(groups, key=lambda m: (row_number(m.algorithm), m.label))
    return {replace(m, shows_size=labels[m.label] > 1): groups[m] for m in ranked}


def _numbers(
    experiment: Experiment, rule: Rule, method: Row, cells: Sequence[Cell]
) -> list[dict[str, Any]]:
    return [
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
            "runs": " ".join(cell.runs),
            "missing": "; ".join(cell.missing),
        }
        for cell in cells
    ]


def _as_table(numbers: pd.DataFrame, caption: str, notes: Sequence[str]) -> Table:
    rows = list(numbers.itertuples())
    texts = [estimate(row.mean, row.stderr) + ("*" if row.missing else "") for row in rows]
    cells = side_by_side(numbers, texts, count_range(numbers[numbers["kind"] == "domain"]))
    sources = numbers[numbers["published_in"] != ""].groupby("label")["published_in"].first()
    if len(sources):
        cells.insert(cells.shape[1], "published in", sources, allow_duplicates=True)
    traces = {(row.label, row.domain): row.runs for row in rows}
    printed = numbers["mean"].map("{:.1f}".format).astype(float)  # Rows that look equal, tie.
    columns = printed.groupby([numbers["kind"], numbers["domain"]])
    # A mean of the trials that survived is never set in bold.
    highest = numbers[(printed == columns.transform("max")) & (numbers["missing"] == "")]
    best = set(zip(highest["label"], highest["domain"], strict=True)) if len(cells) > 1 else set()
    return Table(cells, numbers, caption, notes, traces, best)


def _failed_generators(label: str, runs: Sequence[Outcome]) -> list[str]:
    """Notes on runs whose G failed. They stay in the means, which would otherwise flatter."""
    failed = [run for run in runs if run.g_failure]
    notes = [
        f"{label}, {' and '.join(sorted(run.held_out))}, trial {run.trial}: {run.g_failure}"
        for run in failed[:LACKS_SHOWN]
    ]
    if len(failed) > LACKS_SHOWN:
        notes.append(f"{label}: G failed in {len(failed)} of {len(runs)} runs in all.")
    return notes


def _note(label: str, cell: Cell) -> str | None:
    if cell.kind != "domain" or not cell.missing:
        return None
    more = len(cell.missing) - LACKS_SHOWN
    rest = f"; and {more} more, which the CSV lists" if more > 0 else ""
    return f"* {label}, {cell.name}, lacks {'; '.join(cell.missing[:LACKS_SHOWN])}{rest}."
