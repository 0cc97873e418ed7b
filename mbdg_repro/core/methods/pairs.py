"""Baselines that train on pairs of domains: Mixup and MLDG."""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.func import functional_call

from ..batch import Batch
from ..settings import power
from .base import Algorithm, Terms

ADAM_EPSILON = 1e-8


def cyclic_pairs(count: int) -> list[tuple[int, int]]:
    """The domains in a random ring, each with its successor. A lone domain meets itself."""
    ring = torch.randperm(count).tolist()
    return list(zip(ring, ring[1:] + ring[:1], strict=True))


class Mixup(Algorithm, name="mixup", title="Mixup"):
    """Train on μ x_i + (1 − μ) x_j with both labels, for one μ ~ Beta(α, α) a pair of domains."""

    class Hyperparameters(Algorithm.Hyperparameters):
        alpha: PositiveFloat = 0.2

    search = {"alpha": power(10, -1, 1)}

    def loss(self, batch: Batch) -> Terms:
        alpha = self.hyperparameters.alpha
        pairs = cyclic_pairs(len(self.task.sources))
        mixes = [(i, j, float(np.random.beta(alpha, alpha))) for i, j in pairs]

        def mixed(values: Tensor) -> Tensor:
            parts = self.by_domain(values)
            return torch.cat([share * parts[i] + (1 - share) * parts[j] for i, j, share in mixes])

        labels = F.one_hot(batch.labels, len(self.task.classes)).to(batch.images)
        risk = F.cross_entropy(self.classifier(mixed(batch.images)), mixed(labels))
        return {"risk": risk, "loss": risk}


class MLDG(Algorithm, name="mldg", title="MLDG"):
    """Meta-learning (Li et al., 2018), to first order.

    For each pair of domains, minimise R_i(θ) + β R_j(θ′), where θ′ is θ after one step of a fresh
    Adam on R_i. That step counts as a constant.
    """

    class Hyperparameters(Algorithm.Hyperparameters):
        weight: NonNegativeFloat = 1.0

    search = {"weight": power(10, -1, 1)}

    def loss(self, batch: Batch) -> Terms:
        images = self.by_domain(batch.images)
        labels = self.by_domain(batch.labels)
        named = {name: w for name, w in self.classifier.named_parameters() if w.requires_grad}
        weights = list(named.values())
        risks = []
        meta_risks = []
        linear = []
        for i, j in cyclic_pairs(len(images)):
            risks.append(F.cross_entropy(self.classifier(images[i]), labels[i]))
            gradients = torch.autograd.grad(risks[-1], weights, materialize_grads=True)
            stepped = {
                name: weight - self._first_adam_step(weight.detach(), gradient, batch.step)
                for (name, weight), gradient in zip(named.items(), gradients, strict=True)
            }
            logits = functional_call(self.classifier, stepped, images[j])
            meta_risks.append(F.cross_entropy(logits, labels[j]))
            # Zero, with R_i's gradient. It spares a second backward pass through R_i.
            terms = zip(weights, gradients, strict=True)
            linear.append(torch.stack([((w - w.detach()) * g).sum() for w, g in terms]).sum())
        risk = torch.stack(risks).detach().mean() + torch.stack(linear).mean()
        meta_risk = torch.stack(meta_risks).mean()
        loss = risk + self.hyperparameters.weight * meta_risk
        return {"risk": risk, "meta_risk": meta_risk, "loss": loss}

    def _first_adam_step(self, weight: Tensor, gradient: Tensor, step: int) -> Tensor:
        settings = self.hyperparameters
        decayed = gradient + settings.weight_decay * weight
        rate = settings.learning_rate * self.rate_factor(step)
        return rate * decayed / (decayed.abs() + ADAM_EPSILON)
