"""The terms of DDG's fictitious-distribution bound, for a finite class on finitely many points."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linprog

from mbdg_repro.theory.tabular import Floats


@dataclass(frozen=True)
class Hypotheses:
    """A distribution is a vector over the points, and `labels` a vector of 0 and 1."""

    answers: Floats
    """(hypotheses, points), each 0 or 1."""

    @cached_property
    def disagreements(self) -> Floats:
        """HΔH: each set on which two hypotheses differ, as a row."""
        pairs = np.abs(self.answers[:, None] - self.answers)
        return np.unique(pairs.reshape(-1, self.answers.shape[1]), axis=0)

    def risks(self, distribution: Floats, labels: Floats) -> Floats:
        return np.abs(self.answers - labels) @ distribution

    def divergence(self, first: Floats, second: Floats) -> float:
        """The most that the probability of a disagreement differs between two distributions."""
        return float(np.abs(self.disagreements @ (first - second)).max())

    def nearest_mixture(self, sources: Floats, target: Floats) -> Floats:
        """α*: the weights on the rows of `sources` that minimise the divergence from `target`."""
        masses, wanted = self.disagreements @ sources.T, self.disagreements @ target
        ones = np.ones(len(masses))
        result = linprog(
            np.r_[np.zeros(len(sources)), 1],
            np.r_[np.c_[masses, -ones], np.c_[-masses, -ones]],
            np.r_[wanted, -wanted],
            [np.r_[np.ones(len(sources)), 0]],
            [1],
        )
        return result.x[:-1]

    def bound_terms(
        self, sources: Floats, weights: Floats, target: Floats, labels: Floats, new_labels: Floats
    ) -> dict[str, Floats]:
        """The four terms of equation (30), for each hypothesis. The target has `new_labels`."""
        mixture = weights @ sources
        fictitious = self.nearest_mixture(sources, target) @ sources
        seen = self.risks(mixture, labels)
        terms = {
            "joint error": (seen + self.risks(target, new_labels)).min(),
            "divergence": self.divergence(fictitious, mixture),
            "diversity": self.divergence(target, fictitious),
        }
        return {"source risk": seen} | {name: np.full_like(seen, v) for name, v in terms.items()}
