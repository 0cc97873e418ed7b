"""Empirical risk minimisation."""

import torch.nn.functional as F

from mbdg_repro.algorithms.base import Algorithm
from mbdg_repro.algorithms.learner import Terms
from mbdg_repro.data import Batch


class ERM(Algorithm, name="erm", title="ERM"):
    """Cross-entropy on the pooled training domains."""

    def worth_compiling(self) -> list[tuple[object, str]]:
        return [(self, "loss")]

    def loss(self, batch: Batch) -> Terms:
        risk = F.cross_entropy(self.classifier(batch.images), batch.labels)
        return {"risk": risk, "loss": risk}
