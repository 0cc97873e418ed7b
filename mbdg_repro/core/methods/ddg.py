"""Disentanglement-constrained Domain Generalization (Zhang et al., 2022), as its paper prints it.

s is the classifier's featurizer, v the variation encoder and D the decoder. x̃ is another image of
the batch, and |·| is the mean absolute error of a pixel.

Nothing of ours is in this file. The authors' code, which differs, is followed in ddg_released.py.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..networks.backbone import device_of, feature_size
from ..networks.ddg import ConcatGenerator, Generator
from ..networks.ddg_released import ReleasedGenerator
from ..primal_dual import Constraint
from ..tensors import require_images, send
from .objective import Objective

ON_DIGITS = {"margin": 0.025, "dual_step": 0.01, "multiplier": 0.5}
ON_PHOTOGRAPHS = {"margin": 0.056, "dual_step": 0.2, "multiplier": 2.2}
"""The authors' values. They measure a photograph's error after ImageNet's normalisation, where it
is 4.42 times as large, so these are converted to [0, 1]."""


def derangement(batch: Tensor) -> Tensor:
    """Positions for which x̃ is x[positions]. Each moves, if there are two or more."""
    order = torch.randperm(len(batch))
    return send(order.roll(1)[order.argsort()], batch)


def rebuilding_errors(
    generator: Generator | ReleasedGenerator, x: Tensor, s: Tensor, v: Tensor
) -> Tensor:
    """D(s, v) − x."""
    return generator.decode(s, v) - x


def excess(errors: Tensor, margin: float) -> Tensor:
    """mean max(|errors| − γ, 0)."""
    return (errors.abs().flatten(1).mean(dim=1) - margin).relu().mean()


class DDGObjective(Objective):
    """Algorithm 1 around your own classifier. It brings v and D, which are among its parameters.

        d = mean max(|D(s(x), v(x̃)) − x| − γ, 0)

    The classifier descends ℓ(x) + λ (d − γ), v and D descend d, and λ ← max(0, λ + η (d − γ)).

    Args:
        featurizer: from (N, channels, pixels, pixels) in [0, 1] to (N, features).
        head: from those to logits.
        swap_weight: above 0, the risk gains that times ℓ(x*), for x* = D(s(x), v(x̃)): DDG-Aug.
        width, variation_size: of D's narrowest layer, and of v.
        constraint: arguments of `Constraint`. By default, the authors' values for photographs
            if there are three channels, and otherwise those for digits.
    """

    started: Tensor

    def __init__(
        self,
        featurizer: nn.Module,
        head: nn.Module,
        channels: int = 3,
        pixels: int = 32,
        *,
        swap_weight: float = 0.0,
        width: int = 16,
        variation_size: int = 8,
        **constraint: Any,
    ) -> None:
        usual: dict[str, Any] = ON_PHOTOGRAPHS if channels == 3 else ON_DIGITS
        super().__init__(Constraint(**usual | constraint))
        self.featurizer = featurizer
        self.head = head
        self.swap_weight = swap_weight
        self.shape = (channels, pixels, pixels)
        features = feature_size(featurizer, channels, pixels)
        halvings = max(1, (pixels // 7).bit_length() - 1)  # Down to a map of 7 to 14 pixels.
        self.generator = ConcatGenerator(
            (channels, pixels), features, width, halvings, variation_size, halvings
        )
        self.register_buffer("started", torch.tensor(False))
        self.to(device_of(featurizer))

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        self._prepare(images)
        s = self.featurizer(images)
        v = self.generator.encode(images)
        other_v = v[derangement(images)]
        errors = rebuilding_errors(self.generator, images, self._weighted(s), other_v)
        distance = excess(errors, self.constraint.margin)
        risk = F.cross_entropy(self.head(s), labels)
        if self.swap_weight:
            swaps = (images + errors).detach()
            logits = self.head(self.featurizer(swaps))
            risk = risk + self.swap_weight * F.cross_entropy(logits, labels)
        # The last term is zero. It gives v and D the gradient of d, and s that times λ.
        return self.lagrangian(risk, distance.detach()) + (distance - distance.detach())

    def swap(self, semantic_donors: Tensor, variation_donors: Tensor) -> Tensor:
        """D(s(a), v(b)) for each pair of images a and b."""
        for images in (semantic_donors, variation_donors):
            require_images(images)
        variation = self.generator.encode(variation_donors)
        return self.generator.decode(self.featurizer(semantic_donors), variation)

    def _weighted(self, s: Tensor) -> Tensor:
        """The same values, through which λ times the gradient flows back."""
        return s.detach() + self.constraint.multiplier.clone() * (s - s.detach())

    def _prepare(self, images: Tensor) -> None:
        require_images(images)
        if images.shape[1:] != self.shape:
            raise InputError(
                f"This objective decodes images of shape {self.shape}, and these have "
                f"{tuple(images.shape[1:])}. Resize them, or give it other channels and pixels."
            )
        if not self.started:
            self.generator.start_at_mean_colour(images)
            self.started.fill_(True)
