"""Baselines that disturb the features in training, and use no domain labels: SagNet and RSC."""

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from ..batch import Batch
from ..settings import Setup, power, uniform
from ..tensors import send
from .base import Algorithm, Task, Terms

EPSILON = 1e-5


def split_style(features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(N, F) → each row standardised, and its style: the (N, 1) mean and variance."""
    variance, mean = torch.var_mean(features, dim=1, keepdim=True)
    return (features - mean) / (variance + EPSILON).sqrt(), mean, variance


def _shuffled(features: Tensor) -> Tensor:
    return send(torch.randperm(len(features)), features)


def with_mixed_style(features: Tensor) -> Tensor:
    content, mean, variance = split_style(features)
    others = _shuffled(features)
    share = send(torch.rand(len(features), 1), features)
    mean, variance = (share * part + (1 - share) * part[others] for part in (mean, variance))
    return content * (variance + EPSILON).sqrt() + mean


def with_other_content(features: Tensor) -> Tensor:
    content, mean, variance = split_style(features)
    return content[_shuffled(features)].detach() * (variance + EPSILON).sqrt() + mean


class SagNet(Algorithm, name="sagnet", title="SagNet"):
    """Style-agnostic networks (Nam et al., 2021). A step has three parts.

    1. The classifier learns from features whose style is mixed with another image's.
    2. A second head learns the class from style alone.
    3. The featurizer pushes that head's prediction towards the uniform one.
    """

    class Hyperparameters(Algorithm.Hyperparameters):
        weight: NonNegativeFloat = 0.1

    search = {"weight": power(10, -2, 1)}

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        self.style_head = nn.Linear(self.classifier.head.in_features, len(task.classes))
        del self.optimizers["classifier"]
        self.add_optimizer("featurizer", self.classifier.featurizer.parameters())
        self.add_optimizer("head", self.classifier.head.parameters())
        self.add_optimizer("style_head", self.style_head.parameters())

    def loss(self, batch: Batch) -> Terms:
        features = with_mixed_style(self.classifier.featurizer(batch.images))
        risk = F.cross_entropy(self.classifier.head(features), batch.labels)
        return {"risk": risk, "loss": risk}

    def update(self, batch: Batch) -> Terms:
        terms = self.loss(batch)
        self.descend_together({"head": terms["loss"], "featurizer": terms["loss"]}, batch.step)
        features = self.classifier.featurizer(batch.images)
        logits = self.style_head(with_other_content(features.detach()))
        terms["style_risk"] = F.cross_entropy(logits, batch.labels)
        self.descend("style_head", terms["style_risk"], batch.step)
        logits = self.style_head(with_other_content(features))
        terms["adversarial"] = -logits.log_softmax(dim=1).mean()
        self.descend("featurizer", self.hyperparameters.weight * terms["adversarial"], batch.step)
        return terms


class RSC(Algorithm, name="rsc", title="RSC"):
    """Representation self-challenging (Huang et al., 2020).

    The `feature_drop` share of features that speak most for an image's class are silenced, in the
    `batch_drop` share of images whose class loses most probability by it.
    """

    class Hyperparameters(Algorithm.Hyperparameters):
        feature_drop: float = Field(default=1 / 3, ge=0, le=1)
        batch_drop: float = Field(default=1 / 3, ge=0, le=1)

    search = {"feature_drop": uniform(0, 0.5), "batch_drop": uniform(0, 0.5)}

    def loss(self, batch: Batch) -> Terms:
        features = self.classifier.featurizer(batch.images)
        challenged = features * self._kept(features, batch.labels)
        risk = F.cross_entropy(self.classifier.head(challenged), batch.labels)
        return {"risk": risk, "loss": risk}

    @torch.no_grad()
    def _kept(self, features: Tensor, labels: Tensor) -> Tensor:
        settings = self.hyperparameters
        head = self.classifier.head
        slopes = head.weight[labels]  # Of the true class's logit, since the head is linear.
        weak = slopes < slopes.quantile(1 - settings.feature_drop, dim=1, keepdim=True)
        change = head(features).softmax(dim=1) - head(features * weak).softmax(dim=1)
        lost = change.gather(1, labels[:, None])
        return weak | (lost < lost.quantile(1 - settings.batch_drop))
