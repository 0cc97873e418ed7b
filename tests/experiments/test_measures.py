import numpy as np
import pytest
import torch
from helpers import defined_in, small, train
from scipy.stats import norm

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.experiments.theory.measures import (
    Change,
    a_distance,
    change_between,
    change_by,
    source_and_target_features,
)


def gaussians(shift, sizes=(1000, 1000), width=2):
    draws = np.random.default_rng(0)
    source, target = (draws.normal(size=(size, width)) for size in sizes)
    target[:, 0] += shift
    return source, target


@pytest.mark.parametrize("shift", [0, 1, 2, 20])
def test_a_distance_matches_the_bayes_error_of_two_gaussians(shift):
    exact = 2 * (1 - 2 * norm.cdf(-shift / 2))
    assert a_distance(*gaussians(shift)).mean == pytest.approx(exact, abs=0.15)


def test_one_distribution_stays_near_zero_when_unbalanced_or_easy_to_memorise():
    distance = a_distance(*gaussians(0, sizes=(3000, 300), width=200))
    assert distance.samples == 300
    assert abs(distance.mean) < 0.2
    assert distance.deviation > 0


@pytest.mark.parametrize(
    ("target", "message"),
    [(np.ones((9, 3)), "one width"), (np.ones((3, 2)), "3 samples"), ([[np.nan, 0]], "finite")],
)
def test_a_distance_refuses_bad_features(target, message):
    with pytest.raises(InputError, match=message):
        a_distance(np.ones((9, 2)), target)


def test_features_come_from_validation_images(rotated):
    run = train(small(rotated, "erm"), rotated)
    source, target = source_and_target_features(run, rotated)
    images = rotated.domain("75", 0, 14).validation.images()
    assert len(source) == 5 * 166
    torch.testing.assert_close(target, run.model().classifier.featurizer(images))


def test_judges_are_not_fooled_by_copying_either_donor(rotated):
    notebook = defined_in("05")
    judges = train(small(rotated, "judges", (), steps=300, batch_size=8), rotated).model()
    real = notebook.unseen_images(rotated, 0, 14)
    on_real = notebook.verdicts(judges, real.images, real, real)
    assert on_real["class"] > 70
    assert on_real["angle"] > 0.7

    copies_a = notebook.swap_scores(lambda a, b: a, judges, real)
    assert copies_a["class"] == on_real["class"]
    assert abs(copies_a["angle"]) < 0.15
    copies_b = notebook.swap_scores(lambda a, b: b, judges, real)
    assert copies_b["class"] < 10
    assert copies_b["angle"] > 0.7


def test_recolouring_and_reshaping_are_measured_apart():
    real = torch.zeros(4, 2, 2, 2)
    real[:2, 0, 0, 0] = real[2:, 1, 1, 1] = 1
    one_swapped = torch.cat([real[:1].flip(1), real[1:]])
    assert change_between(real, one_swapped) == Change(0.25, 0.25, 0, 0.25)
    assert change_between(real, real.flip(2)) == Change(0, 0.5, 0.5, 0.25)


def test_painting_everything_green_is_told_from_recolouring_at_random():
    real = torch.eye(2).repeat(2, 1)[:, :, None, None]
    green, fair = real[[1, 1, 1, 1]], real[[0, 1, 1, 0]]
    changes = [change_between(real, restyled) for restyled in (green, fair)]
    assert [(each.recoloured, each.red) for each in changes] == [(0.5, 0), (0.5, 0.5)]


def test_the_laptops_learned_g_recolours_digits_and_keeps_their_shape(colored):
    run = mbdg_repro.fit(colored, "munit", "-90%", trial=100, settings={"steps": 500}, device="cpu")
    change = change_by(run, colored)
    assert 0.3 < change.recoloured < 0.7
    assert change.shape_error < 0.75 * change.between_images
