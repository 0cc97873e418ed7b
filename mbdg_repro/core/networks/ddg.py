"""DDG's simple autoencoder. The authors' generators are in ddg_released.py.

The semantics s are the classifier's features, so they are given, not computed here.
"""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..tensors import at_least_float32
from .layers import centre, convolution, layer_norm, perceptron

SLOPE = 0.2
HIDDEN = 256
POSE = 6
"""The numbers of an affine map."""
POSE_UNIT = 0.1
Shape = tuple[int, int | tuple[int, int]]
"""The channels, and a side or a height and a width."""


class Generator(nn.Module, ABC):
    """A variation encoder v and a decoder D(s, v). Images are in [0, 1] on both sides."""

    limits = (0.0, 1.0)
    """The range that a swap is clipped to."""
    pose_size = 0
    """How many of a variation's first entries move the image. The rest are its appearance."""

    @abstractmethod
    def encode(self, images: Tensor) -> Tensor:
        """(N, C, H, W) → the variation of each image."""

    @abstractmethod
    def decode(self, semantics: Tensor, variation: Tensor) -> Tensor:
        """(N, features) and N variations → (N, C, H, W)."""

    def detail(self, images: Tensor, semantics: Tensor, new_variation: Tensor) -> Tensor:
        """What decoding loses of each image, moved to the pose of `new_variation`."""
        variation = self.encode(images)
        lost = images - self.decode(semantics, variation)
        if not self.pose_size:
            return lost
        return warp(lost, affine_map(-variation[:, :POSE]) @ affine_map(new_variation[:, :POSE]))

    def start_at_mean_colour(self, images: Tensor) -> None:
        """Set the decoder's output before the first step, if it needs that."""


class ConcatGenerator(Generator):
    """The simple autoencoder: v is a short vector, and D reads s ⊕ v.

    With no `upsamplings`, a perceptron paints the pixels directly, which suits small images.
    With `tints`, v ends in a linear function of the mean colour, which is added to what D paints.
    Through the layers alone, a few hundred steps teach v an image's brightness but not its hue.
    """

    def __init__(
        self,
        shape: Shape,
        features: int,
        width: int,
        downsamplings: int,
        variation_size: int,
        upsamplings: int,
        warps: bool = False,
        tints: bool = False,
    ) -> None:
        super().__init__()
        self.channels, pixels = shape
        self.size = (pixels, pixels) if isinstance(pixels, int) else pixels
        self.width = width
        self.offset = nn.Parameter(torch.zeros(self.channels, 1, 1))
        self.pose_size = POSE if warps else 0
        encoded = self._level(downsamplings)
        self.encoder = nn.Sequential(
            *self._shrinking(downsamplings),
            nn.Flatten(),
            perceptron(math.prod(encoded), HIDDEN, self.pose_size + variation_size),
        )
        painted = self._level(upsamplings) if upsamplings else (self.channels, *self.size)
        self.decoder = nn.Sequential(
            perceptron(features + variation_size, HIDDEN, math.prod(painted)),
            nn.Unflatten(1, painted),
            *(self._enlarging(upsamplings) if upsamplings else []),
        )
        self.tint = nn.Parameter(2 * torch.eye(self.channels)) if tints else None

    def encode(self, images: Tensor) -> Tensor:
        code = self.encoder(centre(images))
        if self.tint is None:
            return code
        return torch.cat([code, centre(images).mean(dim=(2, 3)) @ self.tint], dim=1)

    def decode(self, semantics: Tensor, variation: Tensor) -> Tensor:
        logits = self.paint(semantics, variation[:, self.pose_size :])
        if self.pose_size:
            pose = at_least_float32(variation[:, :POSE])
            logits = warp(logits.to(pose.dtype), affine_map(pose)).to(logits.dtype)
        return (logits + self.offset).sigmoid()

    @torch.no_grad()
    def start_at_mean_colour(self, images: Tensor) -> None:
        """Start at the mean colour, or early updates on dark images saturate the sigmoid."""
        self.offset.copy_(images.mean(dim=(0, 2, 3)).logit(eps=0.025).view_as(self.offset))

    def paint(self, semantics: Tensor, appearance: Tensor) -> Tensor:
        """The image before it is moved, as logits."""
        if self.tint is None:
            return self.decoder(torch.cat([semantics, appearance], dim=1))
        rest, tint = appearance.tensor_split([-self.channels], dim=1)
        return self.decoder(torch.cat([semantics, rest], dim=1)) + tint[:, :, None, None]

    def _level(self, level: int) -> tuple[int, int, int]:
        """The channels, height and width of the maps after `level` halvings."""
        down, across = (math.ceil(side / 2**level) for side in self.size)
        return self.width << min(max(level - 1, 0), 3), down, across

    def _shrinking(self, times: int) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for level in range(times):
            inputs = self._level(level)[0] if level else self.channels
            layers += [nn.Conv2d(inputs, self._level(level + 1)[0], 3, 2, 1), nn.LeakyReLU(SLOPE)]
        return layers

    def _enlarging(self, times: int) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for level in reversed(range(times)):
            inputs = self._level(level + 1)[0]
            outputs, down, across = self._level(level)
            layers += [nn.Upsample((down, across)), convolution(inputs, outputs, 3)]
            layers += [layer_norm(outputs), nn.LeakyReLU(SLOPE)]
        return [*layers, convolution(self.width, self.channels, 3)]


def affine_map(pose: Tensor) -> Tensor:
    """(N, 6) → (N, 3, 3): exp(A), where A is the pose as a 2 × 3 matrix.

    A pose of zero is the identity, and twice a pose is the same movement made twice.
    """
    # exp(A) = exp(A/64)^64, by a short series. Not every device has torch.matrix_exp.
    small = F.pad(POSE_UNIT * pose, (0, 3)).view(-1, 3, 3) / 64
    return torch.matrix_power(
        torch.eye(3, dtype=small.dtype, device=small.device) + small + small @ small / 2, 64
    )


def strain(pose: Tensor) -> Tensor:
    """(N, 6 or more) → (N,): the squared norm of A's symmetric part. A rigid movement has none."""
    return pose[:, 0].square() + pose[:, 4].square() + (pose[:, 1] + pose[:, 3]).square() / 2


def warp(images: Tensor, maps: Tensor) -> Tensor:
    """Each output pixel p is read from its image at maps · p."""
    grid = F.affine_grid(maps[:, :2], list(images.shape), align_corners=False)
    if images.device.type == "mps":  # Before torch 2.13, it has no backward pass for this.
        return _sample(images.cpu(), grid.cpu()).to(images.device)
    return _sample(images, grid)


def _sample(images: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
