"""One row of a results table: what a rule selects in each trial, and what is missing."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from mbdg_repro.report.outcomes import Outcome
from mbdg_repro.report.selection import Rule, Runs, select
from mbdg_repro.report.tables import standard_error

log = logging.getLogger(__name__)

Grid = dict[int, dict[int, dict[frozenset[str], Outcome]]]
"""By trial, then draw, then the domains held out."""


@dataclass(frozen=True)
class Cell:
    name: str
    kind: str = "domain"
    """Or "average", "worst" or "worst-region"."""
    accuracies: dict[int, float] = field(default_factory=dict)
    """In percent, by trial."""
    runs: list[str] = field(default_factory=list)
    """RUN@STEP for each accuracy."""
    missing: list[str] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return fmean(self.accuracies.values()) if self.accuracies else math.nan

    @property
    def stderr(self) -> float:
        return standard_error(self.accuracies.values())


def row_of(outcomes: Sequence[Outcome], rule: Rule, targets: Sequence[str]) -> list[Cell]:
    """For the runs of one method. Every trial and draw among them is expected for every target."""
    grid, domains = _grid(outcomes), outcomes[0].domains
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
        if worst := {
            trial: 100 * each[target] for trial, each in regions.items() if target in each
        }:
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
        outcomes, key=lambda o: (bool(o.evaluations), o.scores_every_step, o.started, o.run)
    ):
        runs = found[outcome.trial, outcome.draw]
        if (other := runs.get(outcome.held_out)) is not None and _disagree(other, outcome):
            log.warning("%s and %s fill one place. Using the later.", other.run, outcome.run)
        runs[outcome.held_out] = outcome
    trials, draws = (sorted(set(numbers)) for numbers in zip(*found, strict=True))
    return {trial: {draw: found[trial, draw] for draw in draws} for trial in trials}


def _disagree(first: Outcome, second: Outcome) -> bool:
    return bool(first.evaluations) and first.evaluations[-1].target != second.evaluations[-1].target


def _lacks(rule: Rule, target: str, domains: Sequence[str], runs: Runs, place: str) -> list[str]:
    lacks = []
    for held_out in rule.needs(target, domains):
        run = runs.get(held_out)
        names = " and ".join(name for name in domains if name in held_out)
        if run is None or not run.evaluations:
            lacks.append(f"{'a run' if run is None else run.run} without {names} ({place})")
    if not lacks and not any(rule.candidates(own := runs[frozenset([target])], runs)):
        lacks.append(f"a {rule.name} score in {own.run} ({place})")
    return lacks
