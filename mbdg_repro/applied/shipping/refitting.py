"""Adapting with a few labels: whether they can be trusted, and a small correction to the head."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit, logit
from torch import Tensor, nn

from mbdg_repro.applied.shipping.metrics import effective_images
from mbdg_repro.applied.shipping.recommendation import beyond_luck
from mbdg_repro.core.errors import InputError

TRUST_IN_THE_HEAD = 0.4
"""A factor on its logits. At a new site, a head is surer than it should be."""
PENALTY = 0.05
"""On the squared size of the correction, for features whose spread is 1."""
INTERCEPT = 0.5
LUCK_OF_THE_MODEL, LUCK_OF_A_REFIT = 0.01, 0.001
"""How often random labels may pass. The folds of a refit share their luck, so it has to do more."""


def refitted(head: nn.Linear, features: Tensor, labels: Tensor, of_site: Tensor) -> nn.Linear:
    """`of_site` has the features of the site's images, with or without labels.

    Each class counts the same. One without labels would lose its images to the others.
    """
    mean = of_site.mean(dim=0)
    spread = (of_site - mean).square().sum(dim=1).mean().sqrt().clamp(min=1e-6)
    inputs = F.pad((features - mean) / spread, (0, 1), value=INTERCEPT)
    present, targets, counts = labels.unique(return_inverse=True, return_counts=True)
    weights = len(labels) / (len(present) * counts)
    before = TRUST_IN_THE_HEAD * head(features).detach()[:, present]

    with torch.enable_grad():
        correction = torch.zeros(len(present), inputs.shape[1], requires_grad=True)
        optimizer = torch.optim.LBFGS([correction], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            logits = before + inputs @ correction.T
            total = F.cross_entropy(logits, targets, weights, reduction="sum")
            total = total + PENALTY * correction.square().sum()
            total.backward()
            return total

        optimizer.step(loss)

    slopes = correction.detach()[:, :-1] / spread
    new = copy.deepcopy(head)
    new.weight.data *= TRUST_IN_THE_HEAD
    new.bias.data *= TRUST_IN_THE_HEAD
    new.weight.data[present] += slopes
    new.bias.data[present] += INTERCEPT * correction.detach()[:, -1] - slopes @ mean
    return new


def rescaled(threshold: float) -> float:
    """The threshold at which a refit that corrects nothing answers as the old head did."""
    return round(float(expit(TRUST_IN_THE_HEAD * logit(threshold))), 8)


@dataclass(frozen=True)
class Examples:
    features: list[Tensor]
    """For each member."""
    labels: Tensor
    groups: Any
    traces: dict[str, Tensor]
    known: int | None
    """How many more there were, which the run knows from training. None if it cannot tell."""


def objection(examples: Examples, before: dict[str, Any], after: dict[str, Any]) -> str | None:
    """Why there is no refit. It raises `InputError` if the labels are clearly of no use.

    Args:
        before, after: the scores on the examples without a refit, and by cross-validation of one.
            Both are without any threshold, which says nothing about the labels.
    """
    chance = 1 / len(before["recall"])
    sizes = np.array([effective_images(examples.labels.numpy(), examples.groups)])
    old = before["balanced_accuracy"]
    new = after["balanced_accuracy"]
    found = (
        f"On the {len(examples.labels):,} labelled images, the model has a balanced accuracy of "
        f"{old:.0%} and a refit has {new:.0%}, where guessing gives {chance:.0%}."
    )
    model_agrees = old > beyond_luck(chance, sizes, LUCK_OF_THE_MODEL)
    if model_agrees or new > beyond_luck(chance, sizes, LUCK_OF_A_REFIT):
        return None if new >= old else f"It is not refitted, since that gains nothing. {found}"
    if max(before["balanced_high"], after["balanced_high"]) < (1 + chance) / 2:
        raise InputError(
            f"{found} Either the labels are mixed up, or the model cannot see these classes at "
            "this site. Check the labels, or adapt without them."
        )
    return (
        f"It is not refitted, since so few images or groups cannot show that this would help. "
        f"{found} Label more."
    )
