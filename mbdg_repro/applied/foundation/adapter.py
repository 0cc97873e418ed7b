"""The small networks that train on a frozen backbone's stored features."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbdg_repro.core.networks.classifiers import Featurizer
from mbdg_repro.core.networks.ddg import HIDDEN, Generator
from mbdg_repro.core.networks.layers import perceptron


def as_stored(features: Tensor) -> Tensor:
    """(N, F) → (N, 1, F, 1), the shape of images. Rows are standardised, whatever the backbone."""
    return F.layer_norm(features, features.shape[1:])[:, None, :, None]


class Adapter(Featurizer):
    """z + MLP(z), which starts as z alone. After training it gets a `backbone`, to read images."""

    def __init__(self, size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.size = size
        self.dropout = nn.Dropout(dropout)
        last = nn.Linear(width, size, bias=False)
        self.correction = nn.Sequential(nn.Linear(size, width), nn.GELU(), last)
        nn.init.zeros_(last.weight)
        self.backbone: Featurizer | None = None

    def features(self, images: Tensor) -> Tensor:
        stored = images if self.backbone is None else as_stored(self.backbone(images))
        vectors = stored[:, 0, :, 0]
        return self.dropout(vectors + self.correction(vectors))


class FeatureGenerator(Generator):
    """DDG's v and D where stored features stand in for the image. The paper has no such form."""

    limits = (-math.inf, math.inf)

    def __init__(self, size: int, variation_size: int) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(1, 1, 1))  # It is unused, and stored runs have it.
        self.encoder = nn.Sequential(nn.Flatten(), perceptron(size, HIDDEN, variation_size))
        self.decoder = perceptron(size + variation_size, HIDDEN, size)

    def encode(self, images: Tensor) -> Tensor:
        return self.encoder(images)

    def decode(self, semantics: Tensor, variation: Tensor) -> Tensor:
        return self.decoder(torch.cat([semantics, variation], dim=1))[:, None, :, None]
