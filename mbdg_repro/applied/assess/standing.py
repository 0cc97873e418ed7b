"""Where the contenders of `compare` stand, and which of them wins."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from mbdg_repro.applied.assess.candidates import Candidate
from mbdg_repro.applied.assess.contenders import METRICS, Folds
from mbdg_repro.applied.images.inspection import inspect
from mbdg_repro.applied.shipping.recommendation import recommend


class Standing:
    def __init__(
        self, shortlist: Sequence[Candidate], folds: Folds, left_out: Mapping[str, str]
    ) -> None:
        self.shortlist = shortlist
        self.folds = folds
        self.data = folds.data
        self.metric = folds.goal.metric
        self.left_out = dict(left_out)
        self.held_out = shortlist[0].final.held_out
        self.contents = inspect(self.data)
        self.contenders = folds.contenders(shortlist)
        scores = np.array([contender.scores[self.metric] for contender in self.contenders])
        self.chance = folds.chance()
        favourite = int(np.argmax([len(contender.members) for contender in self.contenders]))
        self.choice = recommend(scores, folds.sizes(), self.chance, favourite)
        chosen = self.choice.chosen
        self.winner = None if chosen is None else self.contenders[chosen]
        self.leader = self.winner or self.contenders[self.choice.best]

    @property
    def expected(self) -> dict[str, dict[str, float]]:
        """At a new domain: the mean, lowest and highest of the winner's scores, at its threshold.

        With a positive class, they include the sensitivity and the specificity.
        """
        scores = self.by_domain.filter([*METRICS, "sensitivity", "specificity"])
        return {
            str(name): {
                "mean": float(own.mean()),
                "low": float(own.min()),
                "high": float(own.max()),
            }
            for name, own in scores.dropna(axis=1, how="all").items()
        }

    @cached_property
    def by_domain(self) -> pd.DataFrame:
        return self.folds.evaluate(self.leader)
