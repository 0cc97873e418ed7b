"""Classifiers: a featurizer and one linear layer."""

import torch
from torch import Tensor, nn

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
    """Nothing else is. So logits, losses and multipliers stay in float32."""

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
