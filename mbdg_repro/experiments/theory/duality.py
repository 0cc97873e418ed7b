"""Dual problems: their exact values, the package's own dual ascent on them, and the bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.optimize import linprog

from mbdg_repro.core.primal_dual import Constraint
from mbdg_repro.experiments.theory.problems import Floats

Response = Callable[[float], tuple[float, float]]
"""From a multiplier to the risk and distance of a predictor that minimises the Lagrangian."""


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
