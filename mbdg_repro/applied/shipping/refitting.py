"""Adapting with a few labels: a small correction to a linear head."""

import copy

import torch
import torch.nn.functional as F
from scipy.special import expit, logit
from torch import Tensor, nn

TRUST_IN_THE_HEAD = 0.4
"""A factor on its logits. At a new site, a head is surer than it should be."""
PENALTY = 0.05
"""On the squared size of the correction, for features whose spread is 1."""
INTERCEPT = 0.5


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
