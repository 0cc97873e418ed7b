"""Classifiers: our small featurizers, any other backbone, and the linear head on either."""

import copy
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..seeding import stream
from ..tensors import CPU

NORM_GROUPS = 8
LAYOUTS = {
    "convnet": [(1, 1), (2, 2), (2, 1), (2, 1)],
    "compact": [(1, 2), (2, 2), (2, 1), (4, 2), (4, 1)],
}
"""Each layer's channels, in widths, and its stride. "convnet" is DomainBed's digit network."""


class Featurizer(nn.Module):
    """(N, C, H, W) in [0, 1] → (N, size)."""

    size: int
    channels_last = False
    in_bfloat16 = False
    """Run this module under bfloat16 autocast. Logits, losses and multipliers stay in float32."""

    def features(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        if not self.in_bfloat16:
            return self.features(images)
        with torch.autocast(images.device.type, torch.bfloat16):
            return self.features(images).to(images.dtype)


class ConvNet(Featurizer, nn.Sequential):
    """3 × 3 convolutions with GroupNorm, and a mean over the image."""

    def __init__(
        self, channels: int, width: int, dropout: float = 0.0, layout: str = "convnet"
    ) -> None:
        self.size = channels
        layers: list[nn.Module] = []
        for widths, stride in LAYOUTS[layout]:
            convolution = nn.Conv2d(self.size, widths * width, 3, stride, padding=1)
            self.size = convolution.out_channels
            layers += [convolution, nn.ReLU(), nn.GroupNorm(NORM_GROUPS, self.size)]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout))

    def features(self, images: Tensor) -> Tensor:
        return nn.Sequential.forward(self, images)


class Classifier(nn.Module):
    """(N, C, H, W) → (N, classes) logits."""

    def __init__(self, featurizer: nn.Module, feature_size: int, classes: int) -> None:
        super().__init__()
        self.featurizer = featurizer
        self.head = nn.Linear(feature_size, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.featurizer(images))


class Backbone(Featurizer):
    """(N, C, H, W) in [0, 1] → (N, size). A network that returns maps has them averaged."""

    def __init__(
        self,
        network: nn.Module,
        shape: tuple[int, int],
        freeze_batch_norm: bool,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.network = network
        self.dropout = nn.Dropout(dropout)
        self.freeze_batch_norm = freeze_batch_norm
        self.shape = shape
        self.size = probe(network, *shape).shape[1]
        self.train()

    def features(self, images: Tensor) -> Tensor:
        features = self.network(images)
        return self.dropout(features if features.ndim == 2 else features.mean(dim=(2, 3)))

    def train(self, mode: bool = True) -> Self:
        """Frozen BatchNorm keeps its statistics. Its scale and shift are still trained."""
        super().train(mode)
        for layer in self.modules():
            if self.freeze_batch_norm and isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        return self


def probe(network: nn.Module, channels: int, pixels: int | tuple[int, int]) -> Tensor:
    """The features of two fixed images, or an error that says why `network` cannot serve."""
    images = probe_images(channels, pixels)
    try:
        with torch.no_grad():
            features = network.eval()(images)
    except Exception as error:  # The user's module may raise anything.
        raise InputError(
            f"The backbone fails on images of shape {tuple(images.shape)}: {error}. "
            "If it needs another size, set pixels."
        ) from error
    if not isinstance(features, Tensor) or features.ndim not in (2, 4) or len(features) != 2:
        got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise InputError(
            f"For 2 images the backbone must return (2, F) or (2, F, h, w), not {got}."
        )
    return features


def probe_images(channels: int, pixels: int | tuple[int, int]) -> Tensor:
    size = (pixels, pixels) if isinstance(pixels, int) else pixels
    return torch.rand(2, channels, *size, generator=stream("probe"), dtype=torch.float32)


def frozen_copy(network: nn.Module) -> nn.Module:
    """A copy of the network in evaluation mode, and without gradients."""
    # Weight norm and spectral norm keep a computed weight, which torch refuses to copy.
    computed = {
        id(value): value.detach().clone()
        for layer in network.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(network, computed).eval().requires_grad_(False)


def feature_size(featurizer: nn.Module, channels: int, pixels: int | tuple[int, int]) -> int:
    """Found on a copy, so that its mode and its statistics stay as they are."""
    features = probe(frozen_copy(featurizer).to(CPU, torch.float32), channels, pixels)
    if features.ndim != 2:
        raise InputError(
            f"For 2 images the featurizer must return (2, F), not {tuple(features.shape)}. End it "
            "with nn.AdaptiveAvgPool2d(1) and nn.Flatten()."
        )
    return features.shape[1]


def device_of(network: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(network.parameters(), network.buffers())), CPU)
