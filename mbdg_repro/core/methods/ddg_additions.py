"""What we add to DDG. None of it is in the paper, and `additions=false` turns it all off.

Two more additions are options of the decoder in networks/ddg.py: the warp and the tint.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..networks.ddg import Generator, strain
from ..tensors import send
from .base import Terms
from .ddg_settings import AugmentedSettings, JointSettings


def with_noise(code: Tensor, generator: Generator, settings: JointSettings) -> Tensor:
    """Noise on v, which with the penalty on its size limits what it can carry."""
    noise = settings.variation_noise * torch.randn(code.shape)
    noise[:, : generator.pose_size] = 0
    return code + send(noise, code)


def penalties(code: Tensor, errors: Tensor, labels: Tensor, generator: Generator) -> Terms:
    """They train v and D alone. Norms are summed over channels, and averaged over a map's places.

    variation    ‖v(x)‖²
    class_mean   ‖the mean of v over x's class‖², so that v tells little about the class
    strain       how much a warp stretches and shears, beyond turning and shifting
    blurred      the error after a 5 × 5 mean, which has a slope where thin strokes miss
    """
    classmates = (labels[:, None] == labels).to(code)
    class_means = (classmates / classmates.sum(dim=1, keepdim=True)) @ code.flatten(1)
    terms = {
        "variation": code[:, generator.pose_size :].square().sum(dim=1).mean(),
        "class_mean": class_means.view(code.shape).square().sum(dim=1).mean(),
    }
    if generator.pose_size:
        terms["strain"] = strain(code).mean()
    return terms | {"blurred": F.avg_pool2d(errors, 5, 1, padding=2).abs().mean()}


def class_term(logits_of_swaps: Tensor, labels: Tensor) -> Terms:
    """ℓ(x*) with x's label, as a loss of v and D."""
    return {"class": F.cross_entropy(logits_of_swaps, labels)}


def training_swaps(
    images: Tensor,
    semantics: Tensor,
    other_variation: Tensor,
    generator: Generator,
    settings: AugmentedSettings,
) -> Tensor:
    """D(s(x), v(x̃)), with the variation stretched and with what decoding lost of x, if asked."""
    variation = settings.extrapolation * other_variation
    swaps = generator.decode(semantics, variation)
    if settings.keep_detail:
        swaps = swaps + generator.detail(images, semantics, variation)
    return swaps.clamp(*generator.limits)
