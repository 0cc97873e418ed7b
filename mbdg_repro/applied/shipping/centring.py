"""Adapting without labels: moving a site's mean feature to where the training images had theirs.

Under a linear head that changes only the bias, so everything here is done on logits.

A site's mean cannot tell a shift from a rare class. So the model moves only as far as the spread
of the site's images rules out that nearly all of them are of one class.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FEWEST_IMAGES = 20
ROUNDS = 6
TOWARDS_EVEN = 0.25
"""In each round, the estimated mix of classes moves this share of the way to an even one."""
RARE = 0.1
"""This share of the images, the farthest out, is left out of the spread. A rare class is there."""
OF_ONE_CLASS, ENOUGH_MORE = 0.35, 0.15
"""Of the training images' spread: what one class can have at a new site, and the lead over that
at which the model moves all the way."""
MOST_DIRECTIONS = 3
"""Logits are correlated, so more classes than four make the spread no surer."""
TWO_HUMPS = 2.3
"""A kurtosis. One Gaussian has 3, and an even mix of two distant ones has 1."""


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
        """How much more these are surely spread than one class, in the training images' spread.

        It is negative if one class could have all that spread.
        """
        count, classes = logits.shape
        total = max(self.within + self.means.var(dim=0, correction=0).sum().item(), 1e-12)
        levelled = _levelled(logits)
        distances = (levelled - levelled.median(dim=0).values).square().sum(dim=1)
        usual = levelled[distances.argsort()[: int((1 - RARE) * count)]]
        spread = usual.var(dim=0, correction=0).sum().item() / total
        error = math.sqrt(2 / (count * min(classes - 1, MOST_DIRECTIONS)))
        return spread * (1 - 2 * error) - max(OF_ONE_CLASS, self.within / total)


@dataclass(frozen=True)
class Centring:
    shifts: list[Tensor]
    """What to add to each member's bias."""
    trust: float
    """The share of the whole correction that they are."""
    reason: str


def centre(logits: Sequence[Tensor], anchors: Sequence[Anchors], shares: Tensor) -> Centring:
    """The shift of each member's bias, from its logits at the site, its anchors and its weight."""
    count = len(logits[0])
    nothing = [torch.zeros(logits[0].shape[1]) for _ in logits]
    if count < FEWEST_IMAGES:
        reason = f"Centring needs {FEWEST_IMAGES} different images, and there are {count}."
        return Centring(nothing, 0.0, reason)
    varieties = [anchor.variety(own) for anchor, own in zip(anchors, logits, strict=True)]
    variety = float(shares @ torch.tensor(varieties))
    trust = min(1.0, max(0.0, variety / ENOUGH_MORE))
    # Two classes lie on one line, where a class that is spread widely passes for both.
    is_one_hump = logits[0].shape[1] == 2 and shares @ _kurtoses(logits) > TWO_HUMPS
    if trust == 0 or is_one_hump:
        reason = (
            "It is not centred, since these images could nearly all be of one class. Centring "
            "would then push the model away from that class. A few labels work with any mix."
        )
        return Centring(nothing, 0.0, reason)
    reason = f"The model is centred on {count:,} images of the site."
    if trust < 1:
        reason = f"{reason} Their classes may be uneven, so it goes {trust:.0%} of the way."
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


def _kurtoses(logits: Sequence[Tensor]) -> Tensor:
    """The kurtosis of each member's log-odds of two classes."""
    odds = torch.stack([own[:, 1] - own[:, 0] for own in logits])
    squares = (odds - odds.mean(dim=1, keepdim=True)).square()
    return squares.square().mean(dim=1) / squares.mean(dim=1).square()


def _levelled(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=1, keepdim=True)
