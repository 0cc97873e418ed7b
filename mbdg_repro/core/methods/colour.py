"""Learning the colour G: the mean and the spread of the training images' colour statistics."""

import torch
from torch import Tensor

from ..batch import Batch
from ..settings import Settings, Setup
from ..transformations.colour import STATISTICS, ColourShift, colour_statistics
from .base import Algorithm, Task, Terms


class Colour(Algorithm, name="colour", title="Colour G"):
    """Keeps running means of the statistics and of their squares. Domains weigh the same."""

    Hyperparameters = Settings  # type: ignore[assignment]
    classifies = False
    moments: Tensor

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        self.register_buffer("moments", torch.zeros(2, STATISTICS))

    def update(self, batch: Batch) -> Terms:
        statistics = colour_statistics(batch.images)
        self.moments.lerp_(
            torch.stack([statistics, statistics.square()]).mean(dim=1), 1 / (batch.step + 1)
        )
        return {"spread": self._deviation().mean()}

    def as_transformation(self) -> ColourShift:
        return ColourShift(self.moments[0], self._deviation(), self.task.sources)

    def _deviation(self) -> Tensor:
        return (self.moments[1] - self.moments[0].square()).clamp(min=1e-8).sqrt()
