"""The exact problems against other ways to solve them, and dual ascent against the problems."""

import itertools
import math

import numpy as np
import pytest
import torch
from helpers import defined_in
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize_scalar
from scipy.stats import entropy

from mbdg_repro import Constraint
from mbdg_repro.experiments.theory import problems
from mbdg_repro.experiments.theory.problems import TwoColours, painted_shapes

LIT_SHAPES, Hypotheses = defined_in("18").world, defined_in("19").Hypotheses
minimax, under_kl = defined_in("13").minimax, defined_in("14").under_kl
CORNERS = np.array(list(itertools.product([0.0, 1.0], repeat=8)))


@given(st.floats(0.001, 0.7), st.integers(0, 99))
def test_the_linear_program_meets_its_dual_over_all_256_corner_tables(margin, seed):
    problem = painted_shapes().sample(200, np.random.default_rng(seed))
    solution = problem.solve(margin)
    assert problem.distances(solution.predictor).max() <= margin + 1e-7
    dual = min(
        problem.risk(table) + solution.multipliers @ (problem.distances(table) - margin)
        for table in CORNERS
    )
    assert solution.value == pytest.approx(dual, abs=1e-7)


def test_the_ends_of_the_margin_have_closed_forms():
    problem = painted_shapes()
    by_shape = problem.joint.reshape(2, 4, 2).sum(axis=1)
    assert problem.solve(0).value == pytest.approx(by_shape.min(axis=1).sum())
    assert problem.solve(1).value == pytest.approx(problem.joint.min(axis=1).sum())
    assert minimax(problem.only(1)) == pytest.approx(problem.solve(1).value)
    # The identity and one swap are a group, so averaging over them costs nothing.
    assert minimax(problem.only(0, 1)) == pytest.approx(problem.only(0, 1).solve(0).value)
    with pytest.raises(ValueError, match="No table meets"):
        problem.solve(0.01, low=CORNERS[1], high=CORNERS[1])


@given(st.floats(0.6, 0.95), st.floats(0.001, 0.9))
def test_two_colours_agrees_with_a_search_over_the_lean(agreement, margin):
    problem, lean = TwoColours(agreement), np.linspace(0, 0.499, 50_001)
    risks = agreement * (0.5 - lean) ** 2 + (1 - agreement) * (0.5 + lean) ** 2
    kl = entropy([0.5 + lean, 0.5 - lean], [0.5 - lean, 0.5 + lean])
    assert problem.value(margin) == pytest.approx(risks[2 * lean <= margin].min(), abs=1e-5)
    value, multiplier = under_kl(problem, margin)
    assert value == pytest.approx(risks[kl <= margin].min(), abs=1e-5)
    assert value == pytest.approx((risks + multiplier * (kl - margin)).min(), abs=1e-6)
    risk, distance = problem.respond(problem.multiplier(margin))
    assert (risk, distance) == pytest.approx((problem.value(margin), min(margin, problem.cue)))


@given(st.floats(0.051, 0.6), st.floats(0, 0.05), st.integers(0, 99))
def test_the_knapsack_agrees_with_a_linear_program(margin, epsilon, seed):
    problem = LIT_SHAPES.sample(30, np.random.default_rng(seed))
    slopes, signs = problem.joint[:, 0] - problem.joint[:, 1], 1 - 2 * problem.shapes
    room = margin - problem.marginal @ problem.shapes
    exact = linprog(slopes, [problem.marginal * signs], [room], bounds=(epsilon, 1 - epsilon))
    solution = problem.solve(margin, epsilon)
    assert solution.value == pytest.approx(problem.risk(exact.x), abs=1e-7)
    corners = np.abs(CORNERS[:16, 4:] - epsilon)
    dual = min(problem.risk(f) + solution.price * (problem.error(f) - margin) for f in corners)
    assert solution.value == pytest.approx(dual, abs=1e-7)
    limits = [(0, margin) if shape == 0 else (1 - margin, 1) for shape in problem.shapes]
    each = problem.risk(linprog(slopes, bounds=limits).x)
    assert problem.value_for_every_image(margin) == pytest.approx(each, abs=1e-7)


def test_the_dual_of_a_finite_class_is_the_best_mixture():
    assert problems.dual_of([0, 1], [0.6, 0.2], 0.3) == pytest.approx((0.75, 2.5))
    assert problems.dual_of([0, 1], [0.6, 0.2], 0.1) == (math.inf, math.inf)


def test_the_nearest_mixture_agrees_with_a_line_search():
    draws = np.random.default_rng(0)
    thresholds, (a, b, target) = Hypotheses(np.tri(7, 6, -1)), draws.dirichlet(np.ones(6), 3)

    def over_intervals(share):
        sums = np.r_[0, np.cumsum(share * a + (1 - share) * b - target)]
        return sums.max() - sums.min()

    best = minimize_scalar(over_intervals, bounds=(0, 1), options={"xatol": 1e-9})
    weights = thresholds.nearest_mixture(np.array([a, b]), target)
    assert thresholds.divergence(weights @ [a, b], target) == pytest.approx(best.fun, abs=1e-6)


def test_the_bound_on_total_variation_holds_as_often_as_it_says():
    problem, draws = painted_shapes(), np.random.default_rng(0)
    deviations = np.array([problem.deviation(problem.sample(500, draws)) for _ in range(400)])
    bound = defined_in("16").variation_bound(500, 16)
    assert (deviations > bound).mean() <= 0.05 and deviations.max() > bound / 2


def check_convergence():
    problem, margin = TwoColours(), 0.2
    path = problems.ascend(problem.respond, margin, dual_step=0.1, steps=200)
    bound = defined_in("17").ascent_bound(problem.multiplier(margin), 0.1, violation=0.5, steps=200)
    assert (defined_in("17").gaps_of(path, problem.value(margin)) <= bound).all()
    assert path.multipliers[-1] == pytest.approx(0.25, abs=1e-12)


def test_dual_ascent_meets_its_bound_and_a_wrong_sign_does_not(monkeypatch):
    check_convergence()

    @torch.no_grad()
    def descend(self, distance):
        self.multiplier.sub_(self.dual_step * (distance - self.margin)).clamp_(min=0)

    monkeypatch.setattr(Constraint, "step", descend)
    with pytest.raises(AssertionError, match="gaps"):
        check_convergence()
