"""Adapting without labels: moving a site's mean feature to where the training images had theirs.

Under a linear head that changes only the bias, so everything here is done on logits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FEWEST_IMAGES = 20
ROUNDS = 6
TOWARDS_EVEN = 0.25
"""In each round, the estimated mix of classes moves this share of the way to an even one."""
NO_VARIETY, ENOUGH_VARIETY = 0.15, 0.4


@dataclass(frozen=True)
class Anchors:
    """Where a classifier's training images lie, in logits with their mean over classes removed."""

    means: Tensor
    """(classes, classes): the mean of each class."""
    within: float
    """The variance inside a class."""

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Anchors":
        """A class without images lies at the mean of the others."""
        levelled = _levelled(logits)
        present = labels.unique()
        of_present = torch.stack([levelled[labels == label].mean(dim=0) for label in present])
        means = of_present.mean(dim=0).repeat(logits.shape[1], 1)
        means[present] = of_present
        return cls(means, (levelled - means[labels]).square().sum(dim=1).mean().item())

    def variety(self, logits: Tensor) -> float:
        """About 0 for images of one class, and 1 for an even mix of all."""
        between = self.means.var(dim=0, correction=0).sum().item()
        spread = _levelled(logits).var(dim=0, correction=0).sum().item()
        return (spread - self.within) / max(between, 1e-12)


@dataclass(frozen=True)
class Centring:
    shifts: list[Tensor]
    """What to add to each member's bias."""
    trust: float
    """The share of the whole correction that they are."""
    reason: str


def centre(logits: Sequence[Tensor], anchors: Sequence[Anchors], shares: Tensor) -> Centring:
    """Each member's logits on the site's images, its anchors, and its weight in the ensemble."""
    count = len(logits[0])
    nothing = [torch.zeros(logits[0].shape[1]) for _ in logits]
    if count < FEWEST_IMAGES:
        reason = f"Centring needs {FEWEST_IMAGES} different images, and there are {count}."
        return Centring(nothing, 0.0, reason)
    varieties = [anchor.variety(own) for anchor, own in zip(anchors, logits, strict=True)]
    variety = float(shares @ torch.tensor(varieties))
    trust = min(1.0, max(0.0, (variety - NO_VARIETY) / (ENOUGH_VARIETY - NO_VARIETY)))
    if trust == 0:
        reason = (
            "To the model, these images look like one class. Centring on them would push it "
            "away from that class. Give a sample with the site's usual mix, or a few labels."
        )
        return Centring(nothing, trust, reason)
    reason = f"The model is centred on {count:,} images of the site."
    if trust < 1:
        reason = f"{reason} They seem to be mostly of one class, so it goes {trust:.0%} of the way."
    return Centring([trust * shift for shift in _shifts(logits, anchors, shares)], trust, reason)


def _shifts(logits: Sequence[Tensor], anchors: Sequence[Anchors], shares: Tensor) -> list[Tensor]:
    """A site's mean also depends on its mix of classes, so the two are estimated in turn."""
    shifts = [torch.zeros(own.shape[1]) for own in logits]
    for _ in range(ROUNDS):
        shifted = torch.stack([own + shift for own, shift in zip(logits, shifts, strict=True)])
        mix = shares @ shifted.softmax(dim=2).mean(dim=1)
        mix = mix.lerp(torch.full_like(mix, 1 / len(mix)), TOWARDS_EVEN)
        pairs = zip(anchors, logits, strict=True)
        shifts = [mix @ anchor.means - _levelled(own).mean(dim=0) for anchor, own in pairs]
    return shifts


def _levelled(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=1, keepdim=True)
