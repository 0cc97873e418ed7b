"""AugMix (Hendrycks et al., 2020), the hand-written augmentation that DDG is compared with."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torchvision.transforms import v2

from mbdg_repro.algorithms.base import Algorithm, Terms
from mbdg_repro.data import Batch


class AugMix(Algorithm, name="augmix", title="AugMix"):
    """Minimise ℓ(x) + w·JS(f(x), f(x₁), f(x₂)), for two independent AugMix draws x₁ and x₂."""

    class Hyperparameters(Algorithm.Hyperparameters):
        weight: NonNegativeFloat = 12.0
        severity: int = Field(default=3, ge=1, le=10)
        images_per_draw: PositiveInt = 1
        """Images that share their chains of operations. On digits, drawing is the main cost."""

    def augment(self, images: Tensor) -> Tensor:
        given = self.hyperparameters
        return augmix(images, given.severity, given.images_per_draw)

    def loss(self, batch: Batch) -> Terms:
        views = (batch.images, self.augment(batch.images), self.augment(batch.images))
        logits = torch.stack(self.through(self.classifier, *views))
        risk = F.cross_entropy(logits[0], batch.labels)
        consistency = jensen_shannon(logits).mean()
        loss = risk + self.hyperparameters.weight * consistency
        return {"risk": risk, "consistency": consistency, "loss": loss}


def augmix(images: Tensor, severity: int = 3, images_per_draw: int = 1) -> Tensor:
    """torchvision's AugMix on (N, C, H, W) in [0, 1]. Two channels count as red and green."""
    transform = v2.AugMix(severity, interpolation=v2.InterpolationMode.BILINEAR)
    channels = images.shape[1]
    pictures = F.pad(255 * images, (0, 0, 0, 0, 0, int(channels == 2))).round().byte().cpu()
    # Shuffled, so that the images which share a draw come from different domains.
    order = torch.randperm(len(images))
    mixed = torch.cat([transform(group) for group in pictures[order].split(images_per_draw)])
    return mixed[order.argsort(), :channels].to(images) / 255


def jensen_shannon(logits: Tensor) -> Tensor:
    """The mean KL of each view's prediction from their mixture: (views, N, classes) → (N,)."""
    log_p = logits.log_softmax(dim=-1)
    log_mixture = log_p.logsumexp(dim=0) - math.log(len(logits))
    return (log_p.exp() * (log_p - log_mixture)).sum(dim=-1).mean(dim=0)
