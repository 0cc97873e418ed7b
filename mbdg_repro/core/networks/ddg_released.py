"""The networks of the DDG authors' code: two generators, and a discriminator.

At their default sizes they have the layers of that code. They read and paint colour images in the
units of ImageNet's normalisation, as it does, and convert from and to [0, 1] themselves.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .ddg import SLOPE, Generator
from .layers import (
    adaptive_instance_norm,
    convolution,
    initialise,
    instance_norm,
    layer_norm,
)
from .munit import at_each_scale, least_squares

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
Norm = Callable[[int], nn.Module]


class Units(nn.Module):
    """Between [0, 1] and what the networks read. Only RGB images are normalised."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        mean = IMAGENET_MEAN if channels == 3 else (0.0,)
        deviation = IMAGENET_DEVIATION if channels == 3 else (1.0,)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation

    def undo(self, normalised: Tensor) -> Tensor:
        return normalised * self.deviation + self.mean


class Residual(nn.Sequential):
    def __init__(self, channels: int, norm: Norm) -> None:
        first = _layer(channels, channels, 3, 1, norm)
        super().__init__(*first, convolution(channels, channels, 3), norm(channels))

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


class ReleasedGenerator(Generator):
    """The variation encoder v, which sees an image in grey, and the decoder D(s, v)."""

    def __init__(
        self, channels: int, pixels: int, width: int, downsamplings: int, blocks: int, norm: Norm
    ) -> None:
        super().__init__()
        self.units = Units(channels)
        self.pixels = pixels
        self.depth = width << downsamplings
        self.side = math.ceil(pixels / 2**downsamplings)
        layers = _layer(1, width, 3, 2, norm) + _layer(width, 2 * width, 3, 1, norm)
        layers += _halvings(2 * width, downsamplings - 1, norm)
        self.encoder = nn.Sequential(*layers, *(Residual(self.depth, norm) for _ in range(blocks)))

        layers = []
        for level in reversed(range(downsamplings)):
            layers += [nn.Upsample(math.ceil(pixels / 2**level))]
            layers += _layer(2 * width << level, width << level, 5, 1, layer_norm)
        layers += _layer(width, width, 3) + _layer(width, width, 3)
        self.enlarge = nn.Sequential(*layers, nn.Conv2d(width, channels, 1))

    def encode(self, images: Tensor) -> Tensor:
        """(N, C, pixels, pixels) in [0, 1] → the variation of each image."""
        return self.encoder(self.units(images).mean(dim=1, keepdim=True))

    def decode(self, semantics: Tensor, variation: Tensor) -> Tensor:
        """(N, features) and N variations → images, which nothing holds within [0, 1]."""
        return self.units.undo(self.enlarge(self.join(semantics, variation)))

    def join(self, semantics: Tensor, variation: Tensor) -> Tensor:
        """→ (N, depth, side, side)."""
        raise NotImplementedError


class VectorGenerator(ReleasedGenerator):
    """For digits: v is a vector, and D reads v ⊕ s."""

    def __init__(
        self, channels: int, pixels: int, width: int, downsamplings: int, blocks: int, features: int
    ) -> None:
        super().__init__(channels, pixels, width, downsamplings, blocks, nn.BatchNorm2d)
        depth = self.depth
        self.encoder.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        self.spread = nn.Sequential(
            nn.Linear(depth + features, depth),
            nn.BatchNorm1d(depth),
            nn.LeakyReLU(SLOPE),
            nn.Linear(depth, depth * self.side**2, bias=False),
            nn.Unflatten(1, (depth, self.side, self.side)),
            nn.BatchNorm2d(depth),
            nn.LeakyReLU(SLOPE),
            *(Residual(depth, nn.BatchNorm2d) for _ in range(blocks)),
        )

    def join(self, semantics: Tensor, variation: Tensor) -> Tensor:
        return self.spread(torch.cat([variation, semantics], dim=1))


class MapGenerator(ReleasedGenerator):
    """For photographs: v is a map, and each share of s sets the AdaIN of one residual block."""

    def __init__(
        self, channels: int, pixels: int, width: int, downsamplings: int, blocks: int, features: int
    ) -> None:
        super().__init__(channels, pixels, width, downsamplings, blocks, instance_norm)
        shares = [len(share) for share in torch.empty(features).tensor_split(blocks)]
        self.blocks = nn.ModuleList(StyledResidual(self.depth, share) for share in shares)
        initialise(self)

    def join(self, semantics: Tensor, variation: Tensor) -> Tensor:
        shares = semantics.tensor_split(len(self.blocks), dim=1)
        for block, share in zip(self.blocks, shares, strict=True):
            variation = block(variation, share)
        return variation


class StyledResidual(nn.Module):
    """A residual block with two AdaINs. One perceptron gives their scales, and one their shifts."""

    def __init__(self, channels: int, features: int) -> None:
        super().__init__()
        self.first = convolution(channels, channels, 3)
        self.second = convolution(channels, channels, 3)
        self.scales = _perceptron(features, 2 * channels)
        self.shifts = _perceptron(features, 2 * channels)

    def forward(self, maps: Tensor, semantics: Tensor) -> Tensor:
        scales = self.scales(semantics).chunk(2, dim=1)
        shifts = self.shifts(semantics).chunk(2, dim=1)
        hidden = adaptive_instance_norm(self.first(maps), scales[0], shifts[0])
        hidden = self.second(F.leaky_relu(hidden, SLOPE))
        return maps + adaptive_instance_norm(hidden, scales[1], shifts[1])


class ReleasedDiscriminator(nn.Module):
    """Scores every patch of a normalised image as real (1) or generated (0), at several scales."""

    def __init__(self, channels: int, width: int, layers: int, blocks: int, scales: int) -> None:
        super().__init__()
        depth = width << (layers - 1)
        self.scales = nn.ModuleList(
            nn.Sequential(
                *_layer(channels, width, 1),
                *_layer(width, width, 3),
                *_layer(width, width, 3, 2),
                *_halvings(width, layers - 1, nn.Identity),
                *(Residual(depth, nn.Identity) for _ in range(blocks)),
                nn.Conv2d(depth, 1, 1),
            )
            for _ in range(scales)
        )
        initialise(self, deviation=0.02)

    def forward(self, images: Tensor) -> list[Tensor]:
        """A map of scores for each scale, finest first."""
        return at_each_scale(self.scales, images)

    def loss(self, real: Tensor, swaps: Tensor, gradient_penalty: float) -> Tensor:
        """Least squares, and for each scale the squared slope of its summed scores at `real`."""
        real = real.requires_grad_().view_as(real)  # FlopCounterMode cannot follow a leaf.
        real_scores = self(real)
        loss = least_squares(real_scores, 1) + least_squares(self(swaps), 0)
        for scores in real_scores:
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            loss = loss + gradient_penalty * slope.square().sum() / len(real)
        return loss

    def generator_loss(self, swaps: Tensor) -> Tensor:
        return 2 * least_squares(self(swaps), 1)


def _layer(
    inputs: int, outputs: int, kernel: int, stride: int = 1, norm: Norm = nn.Identity
) -> list[nn.Module]:
    return [convolution(inputs, outputs, kernel, stride), norm(outputs), nn.LeakyReLU(SLOPE)]


def _halvings(channels: int, times: int, norm: Norm) -> list[nn.Module]:
    """Layers that halve the size and double the channels, `times` times."""
    layers = []
    for depth in (channels << level for level in range(times)):
        layers += _layer(depth, depth, 3, 1, norm) + _layer(depth, 2 * depth, 3, 2, norm)
    return layers


def _perceptron(inputs: int, size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, size),
        nn.LeakyReLU(SLOPE),
        nn.Linear(size, size),
        nn.LeakyReLU(SLOPE),
        nn.Linear(size, size),
    )
