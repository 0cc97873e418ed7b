"""Verdicts on the papers' claims, computed from recorded runs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import stats

from mbdg_repro.experiments.tables.tables import NOT_RUN

ERROR_RATE = 0.05
"""Of each end of an interval, so that an interval against one rival is Student's at 90%."""
FEWEST_TRIALS = 3
REPRODUCED, NOT_REPRODUCED = "reproduced", "not reproduced"
INCONCLUSIVE, NOT_TESTED = "inconclusive", "not tested"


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
        """Of the smallest true lead over any rival. Under three trials bound nothing.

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
        """Within each trial that has both."""
        values = (self.values - other.values).dropna()
        runs = list(dict.fromkeys([*self.runs, *other.runs]))
        scale = "; ".join(dict.fromkeys([self.scale, other.scale]))
        return Effect(values, runs, scale, self.acted and other.acted)

    def over(self, rivals: Mapping[str, "Effect"]) -> "Effect":
        """Its lead over the best of them. If some have three trials, the others count as absent."""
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
