"""Baselines that read a summary of an image's domain from its batch: MTL and ARM.

In use, all the images of one call count as one domain, so a prediction depends on its neighbours.
"""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ..batch import Batch
from ..networks.classifiers import Featurizer
from ..settings import Setup, choice
from .base import Algorithm, Task, Terms
from .risks import domain_risks


class WithMean(Featurizer):
    """(N, C, H, W) → each image's features, followed by the mean of all N."""

    def __init__(self, inner: Featurizer) -> None:
        super().__init__()
        self.inner = inner
        self.size = 2 * inner.size

    def forward(self, images: Tensor) -> Tensor:
        features = self.inner(images)
        return torch.cat([features, features.mean(dim=0).expand_as(features)], dim=1)


class MTL(Algorithm, name="mtl", title="MTL"):
    """Marginal transfer learning (Blanchard et al., 2021): minimise Σ R_k.

    The head also reads the domain's embedding, m_k ← a·(mean features) + (1 − a)·m_k.
    """

    class Hyperparameters(Algorithm.Hyperparameters):
        embedding_rate: float = Field(default=0.99, gt=0, le=1)

    search = {"embedding_rate": choice(0.5, 0.9, 0.99, 1.0)}
    embeddings: Tensor

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        self.context_size = 64
        size = self.classifier.head.in_features // 2
        self.register_buffer("embeddings", torch.zeros(len(task.sources), size))

    def worth_compiling(self) -> list[tuple[nn.Module, str]]:
        return [(self.get_submodule("classifier.featurizer.inner"), "forward")]

    def make_featurizer(self) -> Featurizer:
        return WithMean(super().make_featurizer())

    def loss(self, batch: Batch) -> Terms:
        featurizer = self.classifier.featurizer
        rate = self.hyperparameters.embedding_rate
        assert isinstance(featurizer, WithMean)
        features = self.by_domain(featurizer.inner(batch.images))
        embeddings = rate * features.mean(dim=1) + (1 - rate) * self.embeddings
        self.embeddings.copy_(embeddings.detach())
        joined = torch.cat([features, embeddings[:, None].expand_as(features)], dim=2)
        risks = domain_risks(self, self.classifier.head(joined.flatten(0, 1)), batch.labels)
        return {"risk": risks.mean(), "loss": risks.sum()}


class WithContext(Featurizer):
    """Gives each image one more channel: a small network's output, averaged over its group."""

    def __init__(self, inner: Featurizer, channels: int, width: int) -> None:
        super().__init__()
        self.inner = inner
        self.size = inner.size
        layers: list[nn.Module] = []
        for inputs in (channels, width):
            convolution = nn.Conv2d(inputs, width, 5, padding=2)
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU()]
        self.context = nn.Sequential(*layers, nn.Conv2d(width, 1, 5, padding=2))

    def forward(self, images: Tensor, groups: int = 1) -> Tensor:
        contexts = self.context(images).unflatten(0, (groups, -1))
        shared = contexts.mean(dim=1, keepdim=True).expand_as(contexts).flatten(0, 1)
        return self.inner(torch.cat([images, shared], dim=1))


class ARM(Algorithm, name="arm", title="ARM"):
    """Adaptive risk minimisation (Zhang et al., 2021): ERM, with each domain's batch as context."""

    needs_pixels = True
    extra_channels = 1

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        self.context_size = spec.batch_size

    def make_featurizer(self) -> Featurizer:
        return WithContext(
            super().make_featurizer(), self.task.channels, self.hyperparameters.width
        )

    def loss(self, batch: Batch) -> Terms:
        features = self.classifier.featurizer(batch.images, groups=len(self.task.sources))
        risk = F.cross_entropy(self.classifier.head(features), batch.labels)
        return {"risk": risk, "loss": risk}
