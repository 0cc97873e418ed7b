"""Paired effects with their intervals: as verdicts on claims, and as a column of a table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import stats

from mbdg_repro.experiments.tables.labels import Row
from mbdg_repro.experiments.tables.tables import (
    MISSING,
    NOT_RUN,
    Cell,
    Table,
    signed,
    standard_error,
)

ERROR_RATE = 0.05
"""Of each end of an interval, so that an interval against one rival is Student's at 90%."""
FEWEST_TRIALS = 3
REPRODUCED, NOT_REPRODUCED = "reproduced", "not reproduced"
INCONCLUSIVE, NOT_TESTED = "inconclusive", "not tested"
OF_THE_TABLE = ("dataset", "selection", "sees_target", "profile", "fingerprint")


@dataclass(frozen=True)
class Effect:
    """A quantity that a claim says is large, in each trial that measured it."""

    values: pd.Series
    runs: Sequence[str] = ()
    scale: str = ""
    acted: bool = True
    """Whether what the claim is about was at work in those runs."""
    rival: str = ""
    """The best of several methods that it was measured against."""
    other_leads: Sequence[pd.Series] = ()
    """Its values against each of the other ones."""
    absent: int = 0
    """How many of the claim's rivals lack trials. They could only have lowered the effect."""

    @property
    def mean(self) -> float:
        return float(self.values.mean()) if len(self.values) else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The interval of the smallest true lead over any rival. It needs three trials.

        That lead is over a number only if every lead is, so the low end needs no correction. One
        lucky rival among many pulls the high end down, so they share its error rate (Bonferroni).
        """
        if len(self.values) < FEWEST_TRIALS:
            return -math.inf, math.inf
        trials = [np.asarray(lead) for lead in (self.values, *self.other_leads)]
        means = np.array([each.mean() for each in trials])
        errors = np.array([each.std(ddof=1) / len(each) ** 0.5 for each in trials])
        freedom = [len(each) - 1 for each in trials]
        lows = means - errors * stats.t.isf(ERROR_RATE, freedom)
        highs = means + errors * stats.t.isf(ERROR_RATE / len(trials), freedom)
        return float(lows.min()), float(highs.min())

    def __sub__(self, other: "Effect") -> "Effect":
        """The difference within each trial that has both."""
        values = (self.values - other.values).dropna()
        runs = list(dict.fromkeys([*self.runs, *other.runs]))
        scale = "; ".join(dict.fromkeys([self.scale, other.scale]))
        return Effect(values, runs, scale, self.acted and other.acted)

    def over(self, rivals: Mapping[str, "Effect"]) -> "Effect":
        """The lead over the best rival. If some have three trials, the others count as absent."""
        leads = {name: self - rival for name, rival in rivals.items()}
        enough = min(FEWEST_TRIALS, max(len(lead.values) for lead in leads.values()))
        leads = {name: lead for name, lead in leads.items() if len(lead.values) >= enough}
        best = min(leads, key=lambda name: leads[name].mean)
        return replace(
            leads[best],
            runs=list(dict.fromkeys(run for lead in leads.values() for run in lead.runs)),
            acted=self.acted,
            rival=best if len(rivals) > 1 else "",
            other_leads=[lead.values for name, lead in leads.items() if name != best],
            absent=len(rivals) - len(leads),
        )


def verdict(ours: Effect, needed: float = 0.0, published: float = math.nan) -> str:
    """Whether the effect is over `needed`. Failing that, whether `published` is ruled out."""
    if ours.values.empty:
        return NOT_RUN
    if not ours.acted:
        return NOT_TESTED
    low, high = ours.interval
    if low > needed:
        return INCONCLUSIVE if ours.absent else REPRODUCED
    claimed = needed if math.isnan(published) else max(needed, published)
    return NOT_REPRODUCED if high <= claimed else INCONCLUSIVE


def with_differences(table: Table, rows: Mapping[Row, Sequence[Cell]], baseline: Row) -> Table:
    """The table with each row's lead over the baseline, averaged over the baseline's domains."""
    domains = [cell.name for cell in rows[baseline] if cell.kind == "domain" and cell.accuracies]
    reference = _mean_over(domains, rows[baseline])
    column = f"difference from {baseline.label}"
    shared = table.numbers.iloc[0][list(OF_THE_TABLE)].to_dict()
    texts = {}
    numbers = []
    for row in (row for row in rows if row != baseline):
        difference = _mean_over(domains, rows[row]) - reference
        low, high = (end if math.isfinite(end) else math.nan for end in difference.interval)
        is_incomplete = any(
            cell.missing for cell in (*rows[row], *rows[baseline]) if cell.name in domains
        )
        texts[row.label] = _in_words(difference, low, high) + ("*" if is_incomplete else "")
        numbers.append(
            shared
            | {"algorithm": row.algorithm, "label": row.label}
            | {"domain": column, "kind": "difference", "n": len(difference.values)}
            | {"mean": difference.mean, "stderr": standard_error(difference.values)}
            | {"low": low, "high": high}
        )
    cells = table.cells.copy()
    ours = table.numbers[["kind", "domain"]].drop_duplicates()
    cells.insert(len(ours), column, pd.Series(texts, dtype=object), allow_duplicates=True)
    note = (
        f"The difference is in points, averaged over {', '.join(domains) or 'no domain'}, and "
        f"paired within each trial. From {FEWEST_TRIALS} pairs on, it has Student's "
        f"{1 - 2 * ERROR_RATE:.0%} interval, which does not allow for the number of rows."
    )
    everything = pd.concat([table.numbers, pd.DataFrame(numbers)], ignore_index=True)
    return replace(table, cells=cells, numbers=everything, notes=[*table.notes, note])


def _mean_over(domains: Sequence[str], cells: Sequence[Cell]) -> Effect:
    own = {cell.name: cell.accuracies for cell in cells if cell.kind == "domain"}
    by_trial = pd.DataFrame({name: own[name] for name in domains}, dtype=float)
    return Effect(by_trial.dropna().mean(axis=1))


def _in_words(difference: Effect, low: float, high: float) -> str:
    if difference.values.empty:
        return MISSING
    if math.isnan(low):
        return f"{signed(difference.mean)} (n = {len(difference.values)})"
    return f"{signed(difference.mean)} ({signed(low)} to {signed(high)})"
