"""Baselines that make the domains' features alike: CORAL and MMD, and DANN and CDANN."""

from abc import abstractmethod
from itertools import combinations, pairwise

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from ..batch import Batch
from ..settings import Setup, choice, power
from .base import Algorithm, Task, Terms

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
        gaps = [self.discrepancy(*pair) for pair in combinations(self.by_domain(features), 2)]
        penalty = torch.stack(gaps).mean() if gaps else torch.zeros_like(risk)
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


class DomainDiscriminator(nn.Module):
    """An MLP from features to domains. Given `classes`, it also has an embedding of each."""

    def __init__(self, sizes: list[int], dropout: float, classes: int | None) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(sizes):
            layers += [nn.Linear(inputs, outputs), nn.Dropout(dropout), nn.ReLU()]
        self.layers = nn.Sequential(*layers[:-2])
        self.embedding = None if classes is None else nn.Embedding(classes, sizes[0])

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        shift = 0 if self.embedding is None else self.embedding(labels)
        return self.layers(features + shift)


class DANN(Algorithm, name="dann", title="DANN"):
    """Ganin et al. (2016). A step trains one side only.

    The discriminator minimises L_d, its cross-entropy plus a penalty on the gradient of that with
    respect to the features. After each `discriminator_steps` of those, the classifier minimises
    ℓ − w·L_d once.
    """

    class Hyperparameters(Algorithm.Hyperparameters):
        weight: NonNegativeFloat = 1.0
        gradient_penalty: NonNegativeFloat = 0.0
        beta1: float = Field(default=0.5, ge=0, lt=1)
        discriminator_steps: PositiveInt = 1
        discriminator_rate: PositiveFloat | None = None
        """By default, the classifier's learning rate."""
        discriminator_decay: NonNegativeFloat = 0.0
        discriminator_width: PositiveInt = 256
        discriminator_layers: PositiveInt = 3
        discriminator_dropout: float = Field(default=0.0, ge=0, lt=1)

    search = {
        "weight": power(10, -2, 2),
        "gradient_penalty": power(10, -2, 1),
        "beta1": choice(0.0, 0.5),
        "discriminator_steps": power(2, 0, 3, whole=True),
        "discriminator_rate": "learning_rate",
        "discriminator_decay": power(10, -6, -2),
        "discriminator_width": power(2, 6, 10, whole=True),
        "discriminator_layers": choice(3, 4, 5),
        "discriminator_dropout": choice(0.0, 0.1, 0.5),
    }
    conditional = False

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        settings = self.hyperparameters
        hidden = [settings.discriminator_width] * (settings.discriminator_layers - 1)
        self.discriminator = DomainDiscriminator(
            [self.classifier.head.in_features, *hidden, len(task.sources)],
            settings.discriminator_dropout,
            len(task.classes) if self.conditional else None,
        )
        betas = (settings.beta1, 0.9)
        self.add_optimizer("classifier", self.classifier.parameters(), betas=betas)
        rate = settings.discriminator_rate
        decay = settings.discriminator_decay
        self.add_optimizer("discriminator", self.discriminator.parameters(), rate, betas, decay)

    def loss(self, batch: Batch) -> Terms:
        settings = self.hyperparameters
        features = self.classifier.featurizer(batch.images).requires_grad_()
        risk = F.cross_entropy(self.classifier.head(features), batch.labels)
        guesses = self.discriminator(features, batch.labels)
        domain_losses = F.cross_entropy(guesses, batch.domains, reduction="none")
        domain_loss = self.average(domain_losses, batch.labels)
        if settings.gradient_penalty:
            (slopes,) = torch.autograd.grad(domain_losses.sum(), features, create_graph=True)
            domain_loss = (
                domain_loss + settings.gradient_penalty * slopes.square().sum(dim=1).mean()
            )
        loss = risk - settings.weight * domain_loss
        return {"risk": risk, "discriminator": domain_loss, "loss": loss}

    def average(self, losses: Tensor, labels: Tensor) -> Tensor:
        return losses.mean()

    def update(self, batch: Batch) -> Terms:
        terms = self.loss(batch)
        turns = self.hyperparameters.discriminator_steps
        if (batch.step + 1) % (turns + 1) < turns:
            self.descend("discriminator", terms["discriminator"], batch.step)
        else:
            self.descend("classifier", terms["loss"], batch.step)
        return terms


class CDANN(DANN, name="cdann", title="CDANN"):
    """Li et al. (2018): the discriminator is told the class, and every class counts the same."""

    conditional = True

    def average(self, losses: Tensor, labels: Tensor) -> Tensor:
        classmates = (labels[:, None] == labels).sum(dim=1)
        return (losses / classmates).sum() / (labels.max() + 1)
