"""Model-Based Domain Generalization (Robey et al., 2021) and the variants of its appendix D.

x̃ and x̄ are independent draws of G(x, e), ℓ is the cross-entropy, and d is the mean of
KL(f(x) ‖ f(x̃)) over the batch.
"""

from abc import abstractmethod
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

from mbdg_repro.algorithms.base import Algorithm
from mbdg_repro.algorithms.learner import Task, Terms
from mbdg_repro.data import Batch
from mbdg_repro.errors import InputError
from mbdg_repro.primal_dual import Constraint, prediction_distance
from mbdg_repro.search import uniform
from mbdg_repro.spec import RunSpec


class ModelBased(Algorithm):
    """An algorithm that is given a transformation G."""

    uses_transformation = True
    accepts_generator = True

    draws = 1
    """How many transformed copies of the batch a step uses."""

    def loss(self, batch: Batch) -> Terms:
        return self.objective(*self.transform(batch))

    def transform(self, batch: Batch) -> tuple[Batch, list[Tensor]]:
        """The batch, and its images after each draw of G, in the same order."""
        return batch, [self.transformation.sample(batch.images) for _ in range(self.draws)]

    def objective(self, batch: Batch, transformed: list[Tensor]) -> Terms:
        """All of the loss that has gradients, and nothing that draws at random."""
        logits = self.through(self.classifier, batch.images, *transformed)
        return self.terms(batch.labels, *logits)

    @abstractmethod
    def terms(self, labels: Tensor, *logits: Tensor) -> Terms:
        """From the logits of x, then x̃, then x̄."""

    def worth_compiling(self) -> list[tuple[object, str]]:
        return [(self, "objective")]


def summed_risk(labels: Tensor, first: Tensor, *others: Tensor) -> Tensor:
    return sum((F.cross_entropy(each, labels) for each in others), F.cross_entropy(first, labels))


class MBDG(ModelBased, name="mbdg", title="MBDG"):
    """Algorithm 1: minimise ℓ(x) + λ (d − γ), then λ ← max(0, λ + η (d − γ)).

    With `constraint="per-domain"`, each training domain e has its own multiplier and its own d,
    measured on images that G sends to e: equation (82).
    """

    class Hyperparameters(Algorithm.Hyperparameters):
        margin: NonNegativeFloat = 0.025
        dual_step: NonNegativeFloat = 0.05
        multiplier: NonNegativeFloat = 1.0
        constraint: Literal["pooled", "per-domain"] = "pooled"

    profile_sections = ("classifier", "mbdg")
    search = {"margin": uniform(0.0001, 0.01), "dual_step": uniform(0.001, 0.1)}

    def __init__(self, spec: RunSpec, task: Task) -> None:
        super().__init__(spec, task)
        given = self.hyperparameters
        self.pooled = given.constraint == "pooled"
        count = None if self.pooled else len(task.sources)
        self.constraint = Constraint(given.margin, given.dual_step, given.multiplier, count)

    @classmethod
    def check(cls, spec: RunSpec) -> None:
        aims = spec.transformation in ("learned", "known")
        if spec.hyperparameters["constraint"] == "per-domain" and not aims:
            raise InputError(
                "constraint=per-domain needs a G that can send an image to a given domain: "
                "learned or known. Use constraint=pooled."
            )

    def terms(self, labels: Tensor, *logits: Tensor) -> Terms:
        risk = self.risk(labels, *logits)
        distances = prediction_distance(logits[0], logits[1])
        distance = distances.view(*self.constraint.multiplier.shape, -1).mean(dim=-1)
        return {
            "risk": risk,
            "distance": distance,
            "loss": risk + self.constraint.penalty(distance),
        }

    def risk(self, labels: Tensor, *logits: Tensor) -> Tensor:
        return F.cross_entropy(logits[0], labels)

    def transform(self, batch: Batch) -> tuple[Batch, list[Tensor]]:
        """For per-domain constraints, the batch is shuffled first.

        Row j then goes to the domain that row j came from before the shuffle. So the k-th block of
        rows is a sample of the pooled images sent to domain k, and K constraints cost no more than
        one.
        """
        if self.pooled:
            return super().transform(batch)
        shuffled = batch[torch.randperm(len(batch.labels))]
        codes = self.transformation.codes_towards(shuffled, batch)
        aimed = self.transformation(shuffled.images, codes)
        fresh = [self.transformation.sample(shuffled.images) for _ in range(self.draws - 1)]
        return shuffled, [aimed, *fresh]

    def update(self, batch: Batch) -> Terms:
        terms = super().update(batch)
        self.constraint.step(terms["distance"])
        terms["multiplier"] = self.constraint.multiplier.clone()
        if not self.pooled:
            for name in ("distance", "multiplier"):
                pairs = zip(self.task.sources, terms[name], strict=True)
                terms |= {f"{name} {domain}": value for domain, value in pairs}
                terms[name] = terms[name].mean()
        return terms


class MBDA(ModelBased, name="mbda", title="MBDA"):
    """Algorithm 2: minimise ℓ(x) + ℓ(x̃). G only augments."""

    def terms(self, labels: Tensor, *logits: Tensor) -> Terms:
        risk = summed_risk(labels, *logits)
        return {"risk": risk, "loss": risk}


class MBDGDA(MBDG, name="mbdg-da", title="MBDG-DA"):
    """Algorithm 3: MBDG with the risk ℓ(x) + ℓ(x̃) + ℓ(x̄)."""

    draws = 2

    def risk(self, labels: Tensor, *logits: Tensor) -> Tensor:
        return summed_risk(labels, *logits)


class MBDGReg(ModelBased, name="mbdg-reg", title="MBDG-Reg"):
    """Algorithm 4: minimise ℓ(x) + ℓ(x̃) + w·d, with a fixed weight w."""

    class Hyperparameters(Algorithm.Hyperparameters):
        weight: NonNegativeFloat = 1.0

    search = {"weight": uniform(0.5, 10)}

    def terms(self, labels: Tensor, *logits: Tensor) -> Terms:
        risk, distance = summed_risk(labels, *logits), prediction_distance(*logits).mean()
        loss = risk + self.hyperparameters.weight * distance
        return {"risk": risk, "distance": distance, "loss": loss}
