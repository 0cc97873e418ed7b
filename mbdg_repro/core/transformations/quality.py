"""Three checks of a learned G for gross failure. They read training images, and no label."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..generator_checks import GeneratorChecks
from ..seeding import seeded
from ..tensors import require_images, resize, send
from .base import Transformation

IMAGES = 512
"""Enough to measure a share within about two points."""
PIXELS_AT_ONCE = 2**16
SHAPE_PIXELS = 32
BLANK = 0.1
"""An output with less than this share of its source's contrast is blank."""
LEAST_SPREAD = 0.002
"""Of the images' chromaticity. Below it, they all have one colour, or are grey."""
NEIGHBOURS = 7
TINY = 1e-6


@torch.no_grad()
def check_transformation(G: Transformation, images: Tensor) -> GeneratorChecks:
    """Measure whether G keeps the content, varies, and forgets the source's colours.

    Args:
        images: a few hundred training images, (N, C, H, W) in [0, 1], at the size at which G is
            used, and on its device.
    """
    require_images(images)
    images = _distinct(images)
    count = max(1, PIXELS_AT_ONCE // images[0, 0].numel())
    with seeded("checks of G", device=images.device):
        first = torch.cat([G.sample(part) for part in images.split(count)])
        second = torch.cat([G.sample(part) for part in images.split(count)])
        others = send(torch.randperm(len(images)), images)
    images, first, second = (each.float().nan_to_num() for each in (images, first, second))

    is_coloured = bool(_chromaticity(images).std(dim=0, correction=0).norm() > LEAST_SPREAD)
    style = _chromaticity if is_coloured else _tone
    axis = _principal_axis(style(images))
    real = style(images) @ axis
    between_codes = ((style(first) - style(second)) @ axis).square().mean() / 2
    variety = between_codes.sqrt() / real.std(correction=0).clamp(min=LEAST_SPREAD)
    sides = real > real.mean()
    return GeneratorChecks(
        content=_share_with_content(images[others], first[others]),
        variety=float(variety),
        colour_before=_probe(images, sides) if is_coloured else None,
        colour_after=_probe(first, sides) if is_coloured else None,
    )


def _distinct(images: Tensor) -> Tensor:
    """A probe would recognise an image by its copy, and not by its colours."""
    thumbnails = resize(images, SHAPE_PIXELS).flatten(1).float().cpu()
    _, positions = np.unique(thumbnails.numpy(), axis=0, return_index=True)
    return images[sorted(positions.tolist())]


def _share_with_content(images: Tensor, outputs: Tensor) -> float:
    """The share of outputs that are not blank, and are more like their source than the next."""
    sources = _shapes(images)
    shapes = _shapes(outputs)
    is_visible = shapes.norm(dim=1) >= BLANK * sources.norm(dim=1)
    # A negative of an image still has its shape.
    own = F.cosine_similarity(shapes, sources).abs()
    other = F.cosine_similarity(shapes, sources.roll(1, 0)).abs()
    return float((is_visible & (own > other)).float().mean())


def _shapes(images: Tensor) -> Tensor:
    """Small grey images less their means, as vectors."""
    grey = resize(images.mean(dim=1, keepdim=True), SHAPE_PIXELS).flatten(1)
    return grey - grey.mean(dim=1, keepdim=True)


def _means(images: Tensor) -> Tensor:
    return images.mean(dim=(2, 3))


def _chromaticity(images: Tensor) -> Tensor:
    """(N, C): each channel's share of the light, so that one colour at any brightness is one."""
    means = _means(images) + TINY
    return means / means.sum(dim=1, keepdim=True)


def _tone(images: Tensor) -> Tensor:
    """(N, 2): brightness and contrast."""
    return torch.stack(torch.std_mean(images.flatten(1), dim=1), dim=1)


def _principal_axis(values: Tensor) -> Tensor:
    """The direction in which (N, D) differ most."""
    centred = (values - values.mean(dim=0)).cpu()
    return send(torch.linalg.svd(centred, full_matrices=False).Vh[0], values)


def _probe(images: Tensor, sides: Tensor) -> float:
    """The balanced accuracy with which each image's nearest neighbours give its side.

    Neighbours are near in how the light, the contrast and the finest detail are shared among the
    channels. So a colour that survives only in the edges is found too.
    """
    fine = images - F.avg_pool2d(images, 3, 1, padding=1, count_include_pad=False)
    amounts = [_means(images), images.std(dim=(2, 3)), _means(fine.abs())]
    features = torch.cat([F.normalize(amount + TINY, p=1) for amount in amounts], dim=1).cpu()
    features = (features - features.mean(dim=0)) / (features.std(dim=0) + TINY)
    distances = torch.cdist(features, features).fill_diagonal_(torch.inf)
    nearest = distances.topk(min(NEIGHBOURS, len(images) - 1), largest=False).indices
    sides = sides.cpu()
    answers = sides[nearest].float().mean(dim=1) > sides.float().mean()
    return float(answers[sides].float().mean() + (~answers[~sides]).float().mean()) / 2
