import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import softmax
from scipy.stats import entropy

from mbdg_repro import Constraint, prediction_distance


def solve(loss, distance, constraint, size, steps=3000, rate=0.05):
    theta = torch.zeros(size, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([theta], lr=rate)
    for _ in range(steps):
        measured = distance(theta)
        optimizer.zero_grad()
        (loss(theta) + constraint.penalty(measured)).backward()
        optimizer.step()
        constraint.step(measured)
    return theta.detach().numpy()


def test_one_dual_step_by_hand():
    constraint = Constraint(margin=0.25, dual_step=0.5, multiplier=2.0)
    assert constraint.penalty(torch.tensor(1.0)) == 1.5
    constraint.step(torch.tensor(1.0))
    assert constraint.multiplier == 2.375


def test_per_domain_step_by_hand():
    constraint = Constraint(margin=1.0, dual_step=4.0, multiplier=2.0, count=2)
    distances = torch.tensor([3.0, 0.0])
    assert constraint.penalty(distances) == (2 * 2 + 2 * -1) / 2
    constraint.step(distances)
    assert constraint.multiplier.tolist() == [10.0, 0.0]


@pytest.mark.parametrize(("margin", "point", "multiplier"), [(1, (0.6, 0.8), 4), (36, (3, 4), 0)])
def test_projection_onto_a_ball_reaches_the_closed_form(margin, point, multiplier):
    constraint = Constraint(margin, dual_step=0.1).double()
    target = torch.tensor([3.0, 4.0])
    theta = solve(lambda t: (t - target).square().sum(), lambda t: t @ t, constraint, 2)
    np.testing.assert_allclose(theta, point, atol=1e-6)
    assert constraint.multiplier.item() == pytest.approx(multiplier, abs=1e-6)


@pytest.mark.parametrize("unit", [1e-2, 1, 100])
@pytest.mark.parametrize(("margin", "multiplier"), [(1, 4), (4, 1.5), (16, 0.25), (36, 0)])
def test_the_automatic_step_reaches_the_closed_form_in_any_unit(unit, margin, multiplier):
    constraint = Constraint(margin * unit, "auto", 1 / unit, steps=600).double()
    target = torch.tensor([3.0, 4.0])
    loss, distance = (lambda t: (t - target).square().sum()), (lambda t: unit * t @ t)
    theta = solve(loss, distance, constraint, 2, steps=600)
    if multiplier:
        assert theta @ theta == pytest.approx(margin, rel=0.02)
        assert unit * constraint.multiplier.item() == pytest.approx(multiplier, rel=0.05)
    else:
        assert theta @ theta == pytest.approx(25, rel=0.2) and theta @ theta < margin


def test_constrained_least_squares_matches_an_independent_root_finder():
    draws = np.random.default_rng(0)
    a, b, margin = draws.normal(size=(12, 3)), draws.normal(size=12), 0.01

    def ridge(multiplier):
        return np.linalg.solve(a.T @ a / 12 + multiplier * np.eye(3), a.T @ b / 12)

    exact = brentq(lambda m: ridge(m) @ ridge(m) - margin, 0, 100)
    constraint = Constraint(margin, dual_step=2.0).double()
    inputs, outputs = torch.tensor(a), torch.tensor(b)
    theta = solve(lambda t: (inputs @ t - outputs).square().mean(), lambda t: t @ t, constraint, 3)
    np.testing.assert_allclose(theta, ridge(exact), atol=1e-6)
    assert constraint.multiplier.item() == pytest.approx(exact, abs=1e-5)


def test_each_domain_reaches_its_own_multiplier():
    # (θ₁ − 3)² + (θ₂ − ½)² with each θ² ≤ 1. The penalty is a mean, so λ₁ is 2 · (3 − 1).
    constraint = Constraint(1.0, dual_step=0.1, count=2).double()
    target = torch.tensor([3.0, 0.5])
    theta = solve(lambda t: (t - target).square().sum(), torch.square, constraint, 2)
    np.testing.assert_allclose(theta, [1, 0.5], atol=1e-6)
    np.testing.assert_allclose(constraint.multiplier, [4, 0], atol=1e-6)


@given(st.lists(st.floats(0, 10), max_size=20))
def test_multiplier_stays_non_negative_and_a_zero_step_fixes_it(distances):
    moving, fixed = Constraint(5.0, dual_step=1.0), Constraint(5.0, dual_step=0, multiplier=3.0)
    for distance in map(torch.tensor, distances):
        moving.step(distance)
        fixed.step(distance)
        assert moving.multiplier >= 0
    assert fixed.multiplier == 3


def test_multiplier_is_saved_state_and_no_parameter():
    constraint, restored = Constraint(0.0, 1.0), Constraint(0.0, 1.0)
    constraint.step(torch.tensor(2.0))
    restored.load_state_dict(constraint.state_dict())
    assert restored.multiplier == 3
    assert not list(constraint.parameters())


def test_dual_step_may_come_before_backward():
    constraint, distance = Constraint(0.0, 1.0, 2.0), torch.tensor(1.0, requires_grad=True)
    penalty = constraint.penalty(distance)
    constraint.step(distance)
    penalty.backward()
    assert distance.grad == 2


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="margin"):
        Constraint(margin=-1)
    with pytest.raises(ValueError, match="Average over the batch"):
        Constraint().penalty(torch.ones(8))


def test_prediction_distance_is_kl_from_clean_to_transformed():
    clean, transformed = np.random.default_rng(0).normal(size=(2, 5, 3))
    expected = entropy(softmax(clean, axis=1), softmax(transformed, axis=1), axis=1)
    measured = prediction_distance(torch.tensor(clean), torch.tensor(transformed))
    np.testing.assert_allclose(measured, expected)


def test_prediction_distance_is_finite_for_certain_predictions():
    logits = torch.tensor([[500.0, -500.0]])
    assert prediction_distance(logits, -logits).item() == 1000
