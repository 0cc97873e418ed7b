"""Baselines that match the domains' distributions of features: CORAL and MMD."""

from abc import abstractmethod
from itertools import combinations

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from mbdg_repro.algorithms.base import Algorithm
from mbdg_repro.algorithms.learner import Terms
from mbdg_repro.data import Batch
from mbdg_repro.search import power

KERNEL_RATES = (0.001, 0.01, 0.1, 1, 10, 100, 1000)


class Matching(Algorithm):
    """Minimise mean R_k + w·(the mean discrepancy over all pairs of domains)."""

    class Hyperparameters(Algorithm.Hyperparameters):
        weight: NonNegativeFloat = 1.0

    search = {"weight": power(10, -1, 1)}

    @abstractmethod
    def discrepancy(self, first: Tensor, second: Tensor) -> Tensor:
        """Two domains' (B, features) → a scalar."""

    def loss(self, batch: Batch) -> Terms:
        features = self.classifier.featurizer(batch.images)
        risk = F.cross_entropy(self.classifier.head(features), batch.labels)
        each = [self.discrepancy(*pair) for pair in combinations(self.by_domain(features), 2)]
        penalty = torch.stack(each).mean() if each else torch.zeros_like(risk)
        loss = risk + self.hyperparameters.weight * penalty
        return {"risk": risk, "penalty": penalty, "loss": loss}


class CORAL(Matching, name="coral", title="CORAL"):
    """Sun and Saenko (2016): the mean squared difference of the means, and of the covariances."""

    smallest_batch = 2

    def discrepancy(self, first: Tensor, second: Tensor) -> Tensor:
        means = F.mse_loss(first.mean(dim=0), second.mean(dim=0))
        return means + F.mse_loss(covariance(first), covariance(second))


class MMD(Matching, name="mmd", title="MMD"):
    """Li et al. (2018): the biased squared MMD, under a sum of Gaussian kernels."""

    def discrepancy(self, first: Tensor, second: Tensor) -> Tensor:
        within = mean_kernel(first, first) + mean_kernel(second, second)
        return within - 2 * mean_kernel(first, second)


def covariance(rows: Tensor) -> Tensor:
    """`torch.cov` checks its divisor on the host, which stalls a GPU."""
    centred = rows - rows.mean(dim=0)
    return centred.T @ centred / (len(rows) - 1)


def mean_kernel(first: Tensor, second: Tensor) -> Tensor:
    # From differences: ‖a‖² − 2a·b + ‖b‖² leaves a rounding error that a rate of 1000 magnifies.
    squared = (first[:, None] - second).square().sum(dim=-1)
    return torch.stack([(-rate * squared).exp().mean() for rate in KERNEL_RATES]).sum()
