"""Judges of generated images. They measure, and nothing is trained on what they say."""

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from ..batch import Batch
from ..networks.layers import centre
from ..seeding import seeded
from ..settings import Setup
from .base import Algorithm, Task, Terms


class Judges(Algorithm, name="judges", title="Judges"):
    """One network reads an image's class, and another its domain. Both see real images only.

    They share neither architecture nor initial weights with any classifier.
    """

    class Hyperparameters(Algorithm.Hyperparameters):
        width: PositiveInt = 16

    classifies = False

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        with seeded(spec.trial, "judges"):
            self.of_class = self._network(len(task.classes))
            self.of_domain = self._network(len(task.sources))
        self.add_optimizer("judges", self.parameters())

    def _network(self, outputs: int) -> nn.Sequential:
        width = self.hyperparameters.width
        side = (self.spec.pixels + 1) // 2
        layers = [nn.Conv2d(self.task.channels, width, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(width, 2 * width, 3, 2, padding=1), nn.ReLU()]
        while side > 7:
            layers += [nn.Conv2d(2 * width, 2 * width, 3, 2, padding=1), nn.ReLU()]
            side = (side + 1) // 2
        hidden = nn.Linear(2 * width * side**2, 8 * width)
        return nn.Sequential(
            *layers, nn.Flatten(), hidden, nn.ReLU(), nn.Linear(8 * width, outputs)
        )

    @property
    def deployed(self) -> nn.Module:
        return self.of_class

    def read_class(self, images: Tensor) -> Tensor:
        """(N, C, H, W) → (N, classes) logits."""
        return self.of_class(centre(images))

    def read_domain(self, images: Tensor) -> Tensor:
        """(N, C, H, W) → (N, domains) logits."""
        return self.of_domain(centre(images))

    def update(self, batch: Batch) -> Terms:
        of_class = F.cross_entropy(self.read_class(batch.images), batch.labels)
        of_domain = F.cross_entropy(self.read_domain(batch.images), batch.domains)
        self.descend("judges", of_class + of_domain, batch.step)
        return {"class": of_class, "domain": of_domain}
