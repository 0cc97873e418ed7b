"""One cell of a table of accuracy."""

import math
from dataclasses import dataclass, field
from statistics import fmean

from mbdg_repro.experiments.tables.tables import standard_error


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
