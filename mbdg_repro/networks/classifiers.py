"""Classifiers: a featurizer and one linear layer."""

import torch
from torch import Tensor, nn

NORM_GROUPS = 8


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
    """DomainBed's digit featurizer, at `width` 64: (N, C, H, W) → (N, 2·width)."""

    def __init__(self, channels: int, width: int, dropout: float = 0.0) -> None:
        self.size = size = 2 * width
        layers: list[nn.Module] = []
        for inputs, outputs, stride in [
            (channels, width, 1),
            (width, size, 2),
            (size, size, 1),
            (size, size, 1),
        ]:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
            layers += [convolution, nn.ReLU(), nn.GroupNorm(NORM_GROUPS, outputs)]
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
