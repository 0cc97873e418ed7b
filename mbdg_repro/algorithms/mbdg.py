"""Model-Based Domain Generalization (Robey et al., 2021) and the variants of its appendix D.

x̃ and x̄ are independent draws of G(x, e), ℓ is the cross-entropy, and d is the mean of
KL(f(x) ‖ f(x̃)) over the batch.
"""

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

    def risk_under_fresh_codes(self, batch: Batch) -> Tensor:
        logits = self.classifier(self.transformation.sample(batch.images))
        return F.cross_entropy(logits, batch.labels)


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

    def loss(self, batch: Batch) -> Terms:
        batch, transformed = self.transform(batch)
        logits, transformed_logits = self.classifier(batch.images), self.classifier(transformed)
        risk = self.risk(batch, logits, transformed_logits)
        distances = prediction_distance(logits, transformed_logits)
        distance = distances.view(*self.constraint.multiplier.shape, -1).mean(dim=-1)
        return {
            "risk": risk,
            "distance": distance,
            "loss": risk + self.constraint.penalty(distance),
        }

    def risk(self, batch: Batch, logits: Tensor, transformed_logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, batch.labels)

    def transform(self, batch: Batch) -> tuple[Batch, Tensor]:
        """The batch, and its images after G in the same order.

        For per-domain constraints the batch is shuffled, and row j goes to the domain that row j
        came from before the shuffle. So the k-th block of rows is a sample of the pooled images
        sent to domain k, and K constraints cost no more than one.
        """
        if self.pooled:
            return batch, self.transformation.sample(batch.images)
        shuffled = batch[torch.randperm(len(batch.labels))]
        codes = self.transformation.codes_towards(shuffled, batch)
        return shuffled, self.transformation(shuffled.images, codes)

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

    def loss(self, batch: Batch) -> Terms:
        clean = F.cross_entropy(self.classifier(batch.images), batch.labels)
        risk = clean + self.risk_under_fresh_codes(batch)
        return {"risk": risk, "loss": risk}


class MBDGDA(MBDG, name="mbdg-da", title="MBDG-DA"):
    """Algorithm 3: MBDG with the risk ℓ(x) + ℓ(x̃) + ℓ(x̄)."""

    def risk(self, batch: Batch, logits: Tensor, transformed_logits: Tensor) -> Tensor:
        return (
            F.cross_entropy(logits, batch.labels)
            + F.cross_entropy(transformed_logits, batch.labels)
            + self.risk_under_fresh_codes(batch)
        )


class MBDGReg(ModelBased, name="mbdg-reg", title="MBDG-Reg"):
    """Algorithm 4: minimise ℓ(x) + ℓ(x̃) + w·d, with a fixed weight w."""

    class Hyperparameters(Algorithm.Hyperparameters):
        weight: NonNegativeFloat = 1.0

    search = {"weight": uniform(0.5, 10)}

    def loss(self, batch: Batch) -> Terms:
        logits = self.classifier(batch.images)
        transformed = self.classifier(self.transformation.sample(batch.images))
        risk = F.cross_entropy(logits, batch.labels) + F.cross_entropy(transformed, batch.labels)
        distance = prediction_distance(logits, transformed).mean()
        loss = risk + self.hyperparameters.weight * distance
        return {"risk": risk, "distance": distance, "loss": loss}
