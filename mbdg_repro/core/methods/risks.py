"""ERM, and the baselines that look at each training domain's risk R_k: IRM, VREx and GroupDRO."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from ..batch import Batch
from ..settings import Setup, power
from .base import Algorithm, Task, Terms


class ERM(Algorithm, name="erm", title="ERM"):
    """Cross-entropy on the pooled training domains."""

    def loss(self, batch: Batch) -> Terms:
        risk = F.cross_entropy(self.classifier(batch.images), batch.labels)
        return {"risk": risk, "loss": risk}


def domain_risks(algorithm: Algorithm, logits: Tensor, labels: Tensor) -> Tensor:
    """(K·B, classes) → (K,)."""
    return algorithm.by_domain(F.cross_entropy(logits, labels, reduction="none")).mean(dim=1)


class Annealed(Algorithm):
    """Minimise mean R_k + ω·penalty, where ω is 1 for `anneal_steps` steps and `weight` after."""

    class Hyperparameters(Algorithm.Hyperparameters):
        weight: NonNegativeFloat = 100.0
        anneal_steps: NonNegativeInt = 500

    search = {"weight": power(10, -1, 5), "anneal_steps": power(10, 0, 4, whole=True)}

    @abstractmethod
    def penalty(self, logits: Tensor, labels: Tensor) -> Tensor: ...

    def loss(self, batch: Batch) -> Terms:
        settings = self.hyperparameters
        logits = self.classifier(batch.images)
        risk = F.cross_entropy(logits, batch.labels)
        penalty = self.penalty(logits, batch.labels)
        weight = settings.weight if batch.step >= settings.anneal_steps else 1.0
        return {"risk": risk, "penalty": penalty, "loss": risk + weight * penalty}

    def update(self, batch: Batch) -> Terms:
        if batch.step == self.hyperparameters.anneal_steps:
            # Adam's moments belong to gradients of the old size, and would give one huge step.
            self.optimizers["classifier"].state.clear()
        return super().update(batch)


class IRM(Annealed, name="irm", title="IRM"):
    """Invariant risk minimisation (Arjovsky et al., 2019).

    The penalty is (∂R_k/∂s)² at s = 1, where s scales the logits. It is estimated without bias as
    the product over two halves of the domain's batch, so it can be negative.
    """

    smallest_batch = 2

    def penalty(self, logits: Tensor, labels: Tensor) -> Tensor:
        residuals = logits.softmax(dim=1) - F.one_hot(labels, logits.shape[1])
        slopes = self.by_domain((residuals * logits).sum(dim=1))
        return (slopes[:, 0::2].mean(dim=1) * slopes[:, 1::2].mean(dim=1)).mean()


class VREx(Annealed, name="vrex", title="VREx"):
    """Risk extrapolation (Krueger et al., 2021). The penalty is the variance of the R_k."""

    class Hyperparameters(Annealed.Hyperparameters):
        weight: NonNegativeFloat = 10.0

    def penalty(self, logits: Tensor, labels: Tensor) -> Tensor:
        return domain_risks(self, logits, labels).var(correction=0)


class GroupDRO(Algorithm, name="groupdro", title="GroupDRO"):
    """Sagawa et al. (2020): q_k ← q_k exp(η R_k), normalised, and then minimise Σ q_k R_k."""

    class Hyperparameters(Algorithm.Hyperparameters):
        group_step: NonNegativeFloat = 0.01

    search = {"group_step": power(10, -3, -1)}
    log_shares: Tensor

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        # As logarithms, a share that has become tiny can still recover.
        self.register_buffer("log_shares", torch.zeros(len(task.sources)))

    def loss(self, batch: Batch) -> Terms:
        risks = domain_risks(self, self.classifier(batch.images), batch.labels)
        raised = self.log_shares + self.hyperparameters.group_step * risks.detach()
        self.log_shares.copy_(raised.log_softmax(dim=0))
        shares = self.log_shares.exp()
        return {"risk": risks.mean(), "largest_share": shares.max(), "loss": shares @ risks}
