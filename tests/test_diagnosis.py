"""AUROC, intervals over groups, and thresholds, against scikit-learn and closed forms."""

import numpy as np
import pytest
from scipy.special import logit, softmax
from scipy.stats import norm
from sklearn.metrics import recall_score, roc_auc_score

from mbdg_repro import InputError
from mbdg_repro.report.diagnosis import all_scores, positive_class
from mbdg_repro.report.recommendation import ensemble_shares, recommend
from mbdg_repro.report.thresholds import choose_threshold


@pytest.mark.parametrize("size", [2, 4])
def test_the_scores_are_scikit_learns(size):
    draws = np.random.default_rng(0)
    labels = draws.choice(size, 300, p=softmax(np.arange(size)))
    logits = np.eye(size)[labels] + draws.normal(size=(300, size))
    logits[:50] = logits[50]  # Ties.
    scores = all_scores(labels, logits, "abcd"[:size], 1 if size == 2 else None)
    shares = softmax(logits, axis=1)
    expected = roc_auc_score(labels, shares[:, 1] if size == 2 else shares, multi_class="ovr")
    assert scores["auroc"] == pytest.approx(expected, abs=1e-6)
    assert scores["auroc_low"] < expected < scores["auroc_high"] < scores["auroc_low"] + 0.15
    if size == 2:
        recalls = recall_score(labels, logits.argmax(axis=1), average=None)
        assert [scores["specificity"], scores["sensitivity"]] == pytest.approx(recalls)


def test_ten_patients_are_worth_ten_images_if_each_ones_images_are_alike():
    patients = np.repeat(np.arange(10), 50)
    labels = patients % 2
    logits = np.eye(2)[np.where(patients < 7, labels, 1 - labels)]
    alone, grouped = (all_scores(labels, logits, "ab", 1, groups) for groups in (None, patients))
    assert alone["accuracy_high"] - alone["accuracy_low"] < 0.1
    assert grouped["accuracy_high"] - grouped["accuracy_low"] > 0.45  # 2 × 1.96 √(0.21 / 10)
    assert grouped["groups"] == 10 and grouped["sensitivity_low"] < alone["sensitivity_low"] - 0.2


def test_one_class_has_no_auroc():
    scores = all_scores(np.zeros(5, int), np.eye(2)[[0, 0, 0, 0, 1]], "ab", 1)
    assert np.isnan([scores["auroc"], scores["sensitivity"]]).all() and scores["specificity"] == 0.8


@pytest.mark.parametrize(
    ("classes", "sought"),
    [(("Atypical", "Normal"), 0), (("normal", "tumor"), 1), (("0", "1"), 1), ("abc", None)],
)
def test_the_positive_class_is_not_the_normal_one(classes, sought):
    assert positive_class(classes) == sought
    with pytest.raises(InputError, match="positive class"):
        positive_class(classes, "other")


def test_a_threshold_lies_between_two_gaussians_whatever_their_numbers():
    draws = np.random.default_rng(0)
    is_positive = np.arange(22_000) < 2000
    log_odds = draws.normal(np.where(is_positive, 3, 1))
    domains = np.zeros(len(log_odds))
    assert logit(choose_threshold(log_odds, is_positive, domains)) == pytest.approx(2, abs=0.1)
    wanted = logit(choose_threshold(log_odds, is_positive, domains, 0.95))
    assert wanted == pytest.approx(3 + norm.ppf(0.05), abs=0.1)
    assert (log_odds[is_positive] > wanted).mean() >= 0.95


def test_a_small_site_counts_as_much_as_a_large_one_for_the_sensitivity():
    log_odds = np.array([5.0] * 98 + [-1, 1, -9])
    domains = np.array([0] * 98 + [1, 1, 1])
    assert logit(choose_threshold(log_odds, log_odds > -9, domains, 0.9)) < -1


def test_the_ensemble_drops_a_weak_member_and_is_preferred_within_noise():
    assert ensemble_shares(np.array([0.8, 0.5, 0.8])).tolist() == [0.5, 0, 0.5]
    scores = np.array([[0.71, 0.69, 0.73], [0.70, 0.70, 0.70]])
    assert recommend(scores, np.full((2, 3), 0.02), favourite=1).chosen == 1
    assert recommend(scores - [[0], [0.1]], np.full((2, 3), 0.02), favourite=1).chosen == 0
    assert recommend(scores, np.full((2, 3), 0.02), chance=0.7).chosen is None
