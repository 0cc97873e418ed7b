"""Verdicts on the papers' claims, computed from recorded runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from scipy import stats

from mbdg_repro.report.tables import NOT_RUN

CONFIDENCE = 0.9
"""Of the two-sided interval, so each of its ends is a one-sided test at 5%."""
REPRODUCED, NOT_REPRODUCED, INCONCLUSIVE = "reproduced", "not reproduced", "inconclusive"


@dataclass(frozen=True)
class Effect:
    """A quantity that a claim says is large, in each trial that measured it."""

    values: pd.Series
    runs: Sequence[str] = ()
    scale: str = ""
    rival: str = ""
    """The best of several methods that it was measured against."""
    absent: int = 0
    """How many of the claim's rivals were not run. They could only have lowered the effect."""

    @property
    def mean(self) -> float:
        return float(self.values.mean()) if len(self.values) else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """Student's. One trial bounds nothing."""
        count = len(self.values)
        if count < 2:
            return -math.inf, math.inf
        half = stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * self.values.sem()
        return self.mean - half, self.mean + half

    def __sub__(self, other: "Effect") -> "Effect":
        """Within each trial that has both."""
        values = (self.values - other.values).dropna()
        scale = "; ".join(dict.fromkeys([self.scale, other.scale]))
        return Effect(values, list(dict.fromkeys([*self.runs, *other.runs])), scale)


def verdict(ours: Effect, needed: float = 0.0, published: float = math.nan) -> str:
    """Whether the effect is over `needed`. Failing that, whether `published` is ruled out."""
    if ours.values.empty:
        return NOT_RUN
    low, high = ours.interval
    if low > needed:
        return INCONCLUSIVE if ours.absent else REPRODUCED
    claimed = needed if math.isnan(published) else max(needed, published)
    return NOT_REPRODUCED if high <= claimed else INCONCLUSIVE
