"""What we add to DDG. None of it is in the paper, and `additions=false` turns it all off.

Two more additions are options of the decoder in networks/ddg.py: the warp and the tint.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..networks.ddg import Generator, strain
from ..tensors import send
from .base import Terms
from .ddg import rebuilding_errors
from .ddg_settings import AugmentedSettings, JointSettings


def partner_distance(
    generator: Generator, x: Tensor, s_of_partners: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """Our reading of the constraint: the errors D(s(x⁺), v(x)) − x, and d = mean |errors|."""
    errors = rebuilding_errors(generator, x, s_of_partners, v)
    return errors, errors.abs().mean()


def partners_among(labels: Tensor) -> Tensor:
    """For each image, the position of another of its class. One that is alone gets its own."""
    chances = send(1 + torch.rand(len(labels), len(labels)).fill_diagonal_(-0.5), labels.float())
    return (chances * (labels[:, None] == labels)).argmax(dim=1)


def noise_for(code: Tensor, generator: Generator, settings: JointSettings) -> Tensor:
    """Noise on v, which with the penalty on its size limits what it can carry."""
    noise = settings.variation_noise * torch.randn(code.shape)
    noise[:, : generator.pose_size] = 0
    return send(noise, code)


def generator_loss(distance: Tensor, terms: Terms, settings: JointSettings, step: int) -> Tensor:
    """What v and D descend: the distance, and those of `terms` that have a weight."""
    weights = settings.generator_weights(step)
    return distance + sum(weight * terms[name] for name, weight in weights.items() if weight)


def penalties(code: Tensor, errors: Tensor, labels: Tensor, generator: Generator) -> Terms:
    """Our penalties on v and D. Norms are summed over channels, and averaged over a map's places.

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
