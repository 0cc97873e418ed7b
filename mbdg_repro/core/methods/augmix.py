"""AugMix (Hendrycks et al., 2020), the hand-written augmentation that DDG is compared with."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from ..augmentation import augmix
from ..batch import Batch
from .base import Algorithm, Terms


class AugMix(Algorithm, name="augmix", title="AugMix"):
    """Minimise ℓ(x) + w·JS(f(x), f(x₁), f(x₂)), for two independent AugMix draws x₁ and x₂."""

    class Hyperparameters(Algorithm.Hyperparameters):
        weight: NonNegativeFloat = 12.0
        severity: int = Field(default=3, ge=1, le=10)
        images_per_draw: PositiveInt = 1
        """Images that share their chains of operations."""

    needs_pixels = True

    def augment(self, images: Tensor) -> Tensor:
        settings = self.hyperparameters
        return augmix(images, settings.severity, settings.images_per_draw)

    def loss(self, batch: Batch) -> Terms:
        views = self.augment(batch.images.repeat(2, 1, 1, 1)).chunk(2)
        logits = torch.stack(self.forward_each(self.classifier, batch.images, *views))
        risk = F.cross_entropy(logits[0], batch.labels)
        consistency = jensen_shannon(logits).mean()
        loss = risk + self.hyperparameters.weight * consistency
        return {"risk": risk, "consistency": consistency, "loss": loss}


def jensen_shannon(logits: Tensor) -> Tensor:
    """The mean KL of each view's prediction from their mixture: (views, N, classes) → (N,)."""
    log_p = logits.log_softmax(dim=-1)
    log_mixture = log_p.logsumexp(dim=0) - math.log(len(logits))
    return (log_p.exp() * (log_p - log_mixture)).sum(dim=-1).mean(dim=0)
