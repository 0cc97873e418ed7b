"""MUNIT's networks (Huang et al., 2018): an image ↔ content and style, and the discriminator."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..tensors import from_rgb, to_rgb
from .layers import (
    AdaptiveResidualBlock,
    ResidualBlock,
    centre,
    convolution,
    initialise,
    instance_norm,
    perceptron,
    uncentre,
    upsampling,
)


@dataclass(frozen=True)
class Scaling:
    """Between images in [0, 1] and what the networks read and paint, which is within [−1, 1]."""

    headroom: float = 0.0
    """Black and white lie this far inside the tanh's range. At its ends, no gradient is left."""
    as_released: bool = False
    """RGB in [0, 1] on the way in and out, as in the MBDG authors' code."""

    def to_networks(self, images: Tensor) -> Tensor:
        if self.as_released:
            return to_rgb(images)
        return (1 - self.headroom) * centre(images)

    def to_images(self, outputs: Tensor, channels: int) -> Tensor:
        if self.as_released:
            return from_rgb(outputs.clamp(min=0), channels)
        return uncentre(outputs / (1 - self.headroom)).clamp(0, 1)


class ContentEncoder(nn.Sequential):
    """(N, C, H, W) → (N, width·2^d, H/2^d, W/2^d). Instance norm removes the statistics."""

    def __init__(self, channels: int, width: int, downsamplings: int, blocks: int) -> None:
        layers = [convolution(channels, width, 7), instance_norm(width), nn.ReLU()]
        for _ in range(downsamplings):
            layers += [convolution(width, 2 * width, 4, 2), instance_norm(2 * width), nn.ReLU()]
            width *= 2
        super().__init__(*layers, *(ResidualBlock(width) for _ in range(blocks)))

    @torch.no_grad()
    def start_colour_blind(self) -> None:
        """Give every input channel the same first weights, at the same variance.

        Content and style race to carry colour. If content wins, G never recolours anything.
        """
        weights = next(self.parameters())
        weights.copy_(weights.mean(dim=1, keepdim=True) * weights.shape[1] ** 0.5)


class StyleEncoder(nn.Sequential):
    """(N, C, H, W) → (N, size). It has no norm, because those statistics are the style."""

    def __init__(self, channels: int, width: int, downsamplings: int, size: int) -> None:
        layers = [convolution(channels, width, 7), nn.ReLU()]
        for level in range(downsamplings):
            outputs = 2 * width if level < 2 else width
            layers += [convolution(width, outputs, 4, 2), nn.ReLU()]
            width = outputs
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, size))


class Decoder(nn.Module):
    """A content map, and a style that sets its AdaIN statistics → (N, C, H, W) before the tanh."""

    def __init__(
        self, channels: int, width: int, upsamplings: int, blocks: int, style_size: int
    ) -> None:
        super().__init__()
        depth = width << upsamplings
        self.statistics = perceptron(style_size, 4 * width, 4 * depth * blocks)
        self.blocks = nn.ModuleList(AdaptiveResidualBlock(depth) for _ in range(blocks))
        self.enlarge = nn.Sequential(*upsampling(depth, upsamplings))
        self.output = convolution(width, channels, 7)

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        shares = self.statistics(style).chunk(len(self.blocks), dim=1)
        for block, statistics in zip(self.blocks, shares, strict=True):
            content = block(content, statistics)
        return self.output(self.enlarge(content))


class Autoencoder(nn.Module):
    """Both encoders and the decoder. Images are in the units of a `Scaling`."""

    def __init__(
        self,
        channels: int,
        width: int,
        downsamplings: int,
        residual_blocks: int,
        style_size: int,
        style_downsamplings: int,
    ) -> None:
        super().__init__()
        self.sizes = {
            "channels": channels,
            "width": width,
            "downsamplings": downsamplings,
            "residual_blocks": residual_blocks,
            "style_size": style_size,
            "style_downsamplings": style_downsamplings,
        }
        self.content_encoder = ContentEncoder(channels, width, downsamplings, residual_blocks)
        self.style_encoder = StyleEncoder(channels, width, style_downsamplings, style_size)
        self.decoder = Decoder(channels, width, downsamplings, residual_blocks, style_size)
        initialise(self)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.content_encoder(images), self.style_encoder(images)

    def decode(self, content: Tensor, style: Tensor) -> Tensor:
        return self.decoder(content, style).tanh()


class Discriminator(nn.Module):
    """Scores every patch of an image as real (1) or generated (0), with one network a scale."""

    def __init__(self, channels: int, width: int, layers: int, scales: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(_patch_network(channels, width, layers) for _ in range(scales))
        initialise(self, deviation=0.02)

    @staticmethod
    def smallest_input(layers: int, scales: int) -> int:
        """The fewest pixels that leave the coarsest scale a 1×1 map. Pooling rounds up."""
        return ((2**layers - 1) << (scales - 1)) + 1

    def forward(self, images: Tensor) -> list[Tensor]:
        """(N, C, H, W) → one (N, 1, h, w) map of scores for each scale, finest first."""
        return at_each_scale(self.scales, images)


def at_each_scale(networks: nn.ModuleList, images: Tensor) -> list[Tensor]:
    """The first network's output for `images`, and each later one's at half the size again."""
    scores = []
    for level, network in enumerate(networks):
        if level:
            images = F.avg_pool2d(images, 3, 2, padding=1, count_include_pad=False)
        scores.append(network(images))
    return scores


def least_squares(scores: list[Tensor], target: float) -> Tensor:
    """Σ over scales of mean (score − target)²."""
    return torch.stack([(score - target).square().mean() for score in scores]).sum()


def _patch_network(channels: int, width: int, layers: int) -> nn.Sequential:
    stack: list[nn.Module] = []
    for outputs in (width << level for level in range(layers)):
        stack += [convolution(channels, outputs, 4, 2), nn.LeakyReLU(0.2)]
        channels = outputs
    return nn.Sequential(*stack, nn.Conv2d(channels, 1, 1))
