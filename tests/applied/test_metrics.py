"""AUROC, intervals over groups, and thresholds, against scikit-learn and closed forms."""

import numpy as np
import pytest
from scipy.special import logit, softmax
from scipy.stats import norm
from sklearn.metrics import recall_score, roc_auc_score

from mbdg_repro import InputError
from mbdg_repro.applied.shipping.metrics import all_scores, effective_images, positive_class
from mbdg_repro.applied.shipping.recommendation import choose_threshold, ensemble_shares, recommend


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


@pytest.mark.parametrize("classes", [("cancer", "no_cancer"), ("normal", "tumor"), "01", "abc"])
def test_the_positive_class_is_never_guessed_from_a_name(classes):
    assert positive_class(classes) is None
    with pytest.raises(InputError, match="positive class"):
        positive_class(classes, "other")


@pytest.mark.parametrize(
    ("size", "patients", "each", "gap"),
    [(2, 10, 1, 2.5), (2, 20, 1, 3.0), (2, 10, 1, 1.0), (2, 5, 10, 2.5), (3, 10, 1, 2.5)],
)
def test_the_aurocs_interval_covers_the_truth_with_few_images(size, patients, each, gap):
    """`patients` of each class have `each` images, which are alike."""
    draws = np.random.default_rng(0)

    def sample(patients, each=1):
        groups = np.repeat(np.arange(size * patients), each)
        noise = draws.normal(size=(size * patients, size))[groups]
        return groups % size, gap / 2**0.5 * np.eye(size)[groups % size] + noise, groups

    labels, logits, _ = sample(20_000)
    shares = softmax(logits, axis=1)
    truth = roc_auc_score(labels, shares[:, 1] if size == 2 else shares, multi_class="ovr")
    covered = []
    widths = []
    for _ in range(150):
        labels, logits, groups = sample(patients, each)
        scores = all_scores(labels, logits, "abc"[:size], groups=groups if each > 1 else None)
        covered.append(scores["auroc_low"] <= truth <= scores["auroc_high"])
        widths.append(scores["auroc_high"] - scores["auroc_low"])
    assert np.mean(covered) >= 0.93 and min(widths) > 0.01 and np.mean(widths) < 0.5


def test_a_group_counts_once_if_it_has_one_class_and_in_full_if_it_has_both():
    patients = np.repeat(np.arange(10), 50)
    assert effective_images(patients % 2, patients) == pytest.approx(10)
    assert effective_images(np.arange(500) % 2, patients) == pytest.approx(500)
    assert effective_images(np.arange(100) < 10, np.arange(100)) == pytest.approx(36)


@pytest.mark.parametrize("sites", [2, 4])
def test_luck_among_five_candidates_is_seldom_recommended(sites):
    """Ten patients a site have random labels. Each candidate takes the nearest class mean."""
    draws = np.random.default_rng(0)
    patients = np.repeat(np.arange(10), 20)
    signs = np.resize([1, -1], 10)
    sizes = np.full(sites, effective_images(signs[patients], patients))
    chosen = []
    for _ in range(400):
        features = draws.normal(size=(5, sites, 10, 30))
        gaps = np.einsum("cspf,p->csf", features, signs)
        of_others = gaps.sum(axis=1, keepdims=True) - gaps
        scores = (np.einsum("cspf,csf->csp", features, of_others) * signs > 0).mean(axis=2)
        chosen.append(recommend(scores, sizes, chance=0.5).chosen is not None)
    assert np.mean(chosen) < 0.05
    assert recommend(np.full((5, sites), 0.9), sizes, chance=0.5).chosen == 0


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
    assert recommend(scores, np.full(3, 500), favourite=1).chosen == 1
    assert recommend(scores - [[0], [0.1]], np.full(3, 500), favourite=1).chosen == 0
    assert recommend(scores, np.full(3, 500), chance=0.7).chosen is None
