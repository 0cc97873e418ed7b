"""Baselines that hide the domain from an adversary: DANN and CDANN."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from mbdg_repro.algorithms.base import Algorithm
from mbdg_repro.algorithms.learner import Task, Terms
from mbdg_repro.data import Batch
from mbdg_repro.search import choice, power
from mbdg_repro.spec import RunSpec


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

    def __init__(self, spec: RunSpec, task: Task) -> None:
        super().__init__(spec, task)
        given = self.hyperparameters
        hidden = [given.discriminator_width] * (given.discriminator_layers - 1)
        self.discriminator = DomainDiscriminator(
            [self.classifier.head.in_features, *hidden, len(task.sources)],
            given.discriminator_dropout,
            len(task.classes) if self.conditional else None,
        )
        betas = (given.beta1, 0.9)
        self.add_optimizer("classifier", self.classifier.parameters(), betas=betas)
        rate, decay = given.discriminator_rate, given.discriminator_decay
        self.add_optimizer("discriminator", self.discriminator.parameters(), rate, betas, decay)

    def loss(self, batch: Batch) -> Terms:
        given = self.hyperparameters
        features = self.classifier.featurizer(batch.images).requires_grad_()
        risk = F.cross_entropy(self.classifier.head(features), batch.labels)
        guesses = self.discriminator(features, batch.labels)
        each = F.cross_entropy(guesses, batch.domains, reduction="none")
        domain_loss = self.average(each, batch.labels)
        if given.gradient_penalty:
            (slopes,) = torch.autograd.grad(each.sum(), features, create_graph=True)
            domain_loss = domain_loss + given.gradient_penalty * slopes.square().sum(dim=1).mean()
        loss = risk - given.weight * domain_loss
        return {"risk": risk, "discriminator": domain_loss, "loss": loss}

    def average(self, losses: Tensor, labels: Tensor) -> Tensor:
        return losses.mean()

    def update(self, batch: Batch) -> Terms:
        terms, turns = self.loss(batch), self.hyperparameters.discriminator_steps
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
