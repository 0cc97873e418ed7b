"""Small constrained problems with exact solutions, their duals, and dual ascent on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import linprog

from mbdg_repro.core.primal_dual import Constraint

Floats = NDArray[np.float64]
Response = Callable[[float], tuple[float, float]]
"""From a multiplier to the risk and distance of a predictor that minimises the Lagrangian."""


@dataclass(frozen=True)
class Solution:
    value: float
    predictor: Floats
    multipliers: Floats

    @property
    def price(self) -> float:
        """‖λ‖₁: how fast the value falls as the margin grows."""
        return float(self.multipliers.sum())


@dataclass(frozen=True)
class Population:
    joint: Floats
    """(images, 2): P(X = x, Y = y)."""

    @property
    def marginal(self) -> Floats:
        return self.joint.sum(axis=1)

    def risk(self, predictor: Floats) -> float:
        return float(self.joint[:, 0] @ predictor + self.joint[:, 1] @ (1 - predictor))

    def sample(self, size: int, draws: np.random.Generator) -> Self:
        """The same problem, on the empirical distribution of `size` examples."""
        counts = draws.multinomial(size, self.joint.ravel())
        return replace(self, joint=counts.reshape(self.joint.shape) / size)

    def deviation(self, other: "Population") -> float:
        """The total variation. No mean of a function in [0, 1] differs by more between the two."""
        return float(np.abs(self.joint - other.joint).sum() / 2)


@dataclass(frozen=True)
class Tabular(Population):
    maps: NDArray[np.int64]
    """(domains, images): G(x, e) is the image `maps[e, x]`."""

    def only(self, *domains: int) -> Self:
        return replace(self, maps=self.maps[list(domains)])

    def distances(self, predictor: Floats) -> Floats:
        """L^e(f) for each domain."""
        return np.abs(predictor - predictor[self.maps]) @ self.marginal

    def solve(self, margin: float, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> Solution:
        """Minimise the risk subject to L^e(f) ≤ `margin`, over tables between `low` and `high`."""
        domains, images = self.maps.shape
        # One more variable u for each domain and image, with u ≥ ±(f(x) − f(G(x, e))).
        differences = (np.eye(images) - np.eye(images)[self.maps]).reshape(-1, images)
        slack = -np.eye(domains * images)
        none = np.zeros((domains, images))
        means = np.kron(np.eye(domains), self.marginal)
        limits = zip(np.broadcast_to(low, images), np.broadcast_to(high, images), strict=True)
        result = linprog(
            np.r_[self.joint[:, 0] - self.joint[:, 1], np.zeros(domains * images)],
            np.block([[none, means], [differences, slack], [-differences, slack]]),
            np.r_[np.full(domains, margin), np.zeros(2 * domains * images)],
            bounds=[*limits, *[(0, None)] * (domains * images)],
        )
        if not result.success:
            raise ValueError(f"No table meets the margin {margin}: {result.message}")
        predictor = result.x[:images]
        return Solution(self.risk(predictor), predictor, -result.ineqlin.marginals[:domains])


def joint_of(marginal: ArrayLike, chance_of_one: ArrayLike) -> Floats:
    chance = np.asarray(chance_of_one, dtype=float)
    return np.reshape(marginal, (-1, 1)) * np.c_[1 - chance, chance]


def painted_shapes() -> Tabular:
    """Eight equally likely images, numbered 4·shape + 2·colour + slant. Each is a cue.

    Domain 0 changes nothing, domain 1 swaps the colour, and domain 2 swaps the slant.
    """
    chances = [0.05, 0.35, 0.55, 0.90, 0.15, 0.60, 0.75, 0.95]
    images = np.arange(8)
    return Tabular(joint_of(1 / 8, chances), np.array([images, images ^ 2, images ^ 1]))


@dataclass(frozen=True)
class TwoColours:
    """The label equals the colour with probability `agreement`, and G swaps the colours.

    The predictor answers ½ + t on one colour and ½ − t on the other. With the squared loss and
    c = 2·agreement − 1, its risk is ¼ − ct + t². Its distance |f(x) − f(G(x))| is 2t.
    """

    agreement: float = 0.85

    @property
    def cue(self) -> float:
        """c, which is also the distance of the best predictor without a constraint."""
        return 2 * self.agreement - 1

    def risk(self, lean: float) -> float:
        return 0.25 - self.cue * lean + lean**2

    def value(self, margin: float) -> float:
        """P*(γ)."""
        return self.risk(min(margin, self.cue) / 2)

    def multiplier(self, margin: float) -> float:
        return max(self.cue - margin, 0) / 2

    def respond(self, weight: float) -> tuple[float, float]:
        """The risk and distance of the predictor that minimises risk + `weight` · distance."""
        lean = max(self.cue / 2 - weight, 0)
        return self.risk(lean), 2 * lean


def dual_of(risks: ArrayLike, distances: ArrayLike, margin: float) -> tuple[float, float]:
    """max over λ ≥ 0 of min over a finite class of R + λ (L − γ), and that λ.

    Both are infinite if no predictor meets the margin.
    """
    violations = np.asarray(distances, dtype=float) - margin
    if violations.min() > 0:
        return math.inf, math.inf
    below_each = np.c_[np.ones(len(violations)), -violations]
    result = linprog([-1, 0], below_each, risks, bounds=[(None, None), (0, None)])
    return float(result.x[0]), float(result.x[1])


@dataclass(frozen=True)
class Ascent:
    """An entry for each step, from λ = 0."""

    multipliers: Floats
    distances: Floats
    lagrangians: Floats


def ascend(respond: Response, margin: float, dual_step: float, steps: int) -> Ascent:
    """Exact primal steps, and the dual step of the `Constraint` that trains the networks."""
    constraint = Constraint(margin, dual_step, multiplier=0).double()
    rows = []
    for _ in range(steps):
        multiplier = constraint.multiplier.item()
        risk, distance = respond(multiplier)
        rows.append((multiplier, distance, risk + multiplier * (distance - margin)))
        constraint.step(torch.tensor(distance, dtype=torch.float64))
    return Ascent(*np.array(rows).T)


def vc_bound(size: int, dimension: int, risk: float = 0.05) -> float:
    """Both papers' bound on the empirical gap, for B = 1 and δ = `risk`."""
    return 2 * math.sqrt((1 + math.log(4 / risk) + dimension * math.log(2 * size)) / size)


def fitted_exponent(inputs: ArrayLike, outputs: ArrayLike) -> float:
    """The slope of a straight line through a log-log plot."""
    return float(np.polyfit(np.log(inputs), np.log(outputs), 1)[0])
