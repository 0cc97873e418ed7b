"""Model-Based Domain Generalization (Robey et al., 2021) and the variants of its appendix D.

x̃ and x̄ are independent draws of G(x, e), ℓ is the cross-entropy, and d is the mean of
KL(f(x) ‖ f(x̃)) over the batch.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..batch import Batch
from ..errors import InputError
from ..networks.classifiers import device_of
from ..primal_dual import Constraint, prediction_distance
from ..settings import Setup, uniform
from ..tensors import Normalisation, PerChannel, at_least_float32, trusting_images, without_autocast
from ..transformations.base import Transformation
from ..transformations.function import BatchFunction, ImageFunction
from .base import Algorithm, Constrained, Task, Terms
from .objective import Distance, Loss, Objective, require_fit_for_kl


def risk_and_distances(
    labels: Tensor, logits: Tensor, transformed_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Algorithm 1's risk ℓ(x), and each image's KL(f(x) ‖ f(x̃))."""
    return F.cross_entropy(logits, labels), prediction_distance(logits, transformed_logits)


class MBDGObjective(Objective):
    """Algorithm 1 around your own model. The other arguments are those of `Constraint`.

    Args:
        model: from the loader's (N, C, H, W) to outputs.
        G: a `Transformation`, or any function from a batch of images in [0, 1] to another. Of any
            other module, a frozen copy is used.
        loss: of outputs and targets. By default, the cross-entropy.
        distance: of the outputs before and after G, for each image. By default, the KL divergence.
        mean, std: those with which the loader has normalised the images, if it has.
    """

    def __init__(
        self,
        model: nn.Module,
        G: Transformation | ImageFunction,
        margin: float = 0.025,
        dual_step: float | Literal["auto"] = 0.05,
        multiplier: float = 1.0,
        steps: int = 1000,
        *,
        loss: Loss | None = None,
        distance: Distance | None = None,
        mean: PerChannel = None,
        std: PerChannel = None,
        synchronise: bool = True,
    ) -> None:
        constraint = Constraint(margin, dual_step, multiplier, None, steps, synchronise)
        super().__init__(constraint, loss, Normalisation(mean, std))
        if not callable(G):
            raise InputError(f"G must be a function, or come from load_transformation, not {G!r}.")
        if not (distance is None or callable(distance)):
            raise InputError(f"distance must be a function of two outputs, not {distance!r}.")
        self.model = model
        self.G = G.freeze() if isinstance(G, Transformation) else BatchFunction(G)
        self.distance = distance
        if isinstance(model, nn.Module):
            self.constraint.to(device_of(model))

    def forward(self, images: Tensor, labels: Any) -> Tensor:
        transformed = self.transform(images)  # x̃ = G(x, e)
        outputs = self.model(images)
        risk = self.risk(outputs, labels)
        distance = self.distances(outputs, self.model(transformed), labels).mean()
        return self.lagrangian(risk, distance)

    @torch.compiler.disable  # A G may draw its operations in Python, anew for each batch.
    def transform(self, images: Tensor) -> Tensor:
        """G gets images in [0, 1], and the model gets them as the loader would give them."""
        in_range = self.normalisation.undo(images)
        with trusting_images():
            return self.normalisation.redo(self.G.sample(in_range))

    def distances(self, outputs: Any, transformed_outputs: Any, labels: Any) -> Tensor:
        if self.distance is None:
            require_fit_for_kl(outputs, labels)
            return prediction_distance(outputs, transformed_outputs)
        both = tree_map_only(Tensor, _floats_in_float32, (outputs, transformed_outputs))
        with without_autocast(self.constraint.multiplier.device):
            return self.distance(*both)


def _floats_in_float32(values: Tensor) -> Tensor:
    return at_least_float32(values) if values.is_floating_point() else values


class MBDG(Algorithm, name="mbdg", title="MBDG"):
    """Algorithm 1: minimise ℓ(x) + λ (d − γ), then λ ← max(0, λ + η (d − γ)).

    With `constraint="per-domain"`, each training domain e has its own multiplier and its own d,
    measured on images that G sends to e: equation (82).
    """

    class Hyperparameters(Constrained):
        constraint: Literal["pooled", "per-domain"] = "pooled"

    uses_transformation = True
    search = {"margin": uniform(0.0001, 0.01), "dual_step": uniform(0.001, 0.1)}

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        self.pooled = self.hyperparameters.constraint == "pooled"
        self.constraint = self.make_constraint(None if self.pooled else len(task.sources))

    def update(self, batch: Batch) -> Terms:
        batch, transformed = self.draw(batch)  # x̃ = G(x, e)
        logits = self.forward_each(self.classifier, batch.images, transformed)
        risk, distances = risk_and_distances(batch.labels, *logits)
        distance = self.average(distances)
        penalty = self.constraint.penalty(distance)
        self.probe(risk, penalty)
        loss = risk + penalty
        self.descend("classifier", loss, batch.step)  # The primal step.
        self.constraint.step(distance)  # The dual step.
        return self.logged(risk, distance, loss)

    def draw(self, batch: Batch) -> tuple[Batch, Tensor]:
        """The batch, and its images after G. For per-domain constraints it is shuffled first.

        Row j then goes to the domain that row j came from before the shuffle. So the k-th block of
        rows is a sample of the pooled images sent to domain k, and K constraints cost no more than
        one.
        """
        G = self.transformation
        if self.pooled:
            return batch, G.sample(batch.images)
        shuffled = batch[torch.randperm(len(batch.labels))]
        with torch.no_grad():
            return shuffled, G(shuffled.images, G.codes_towards(shuffled, batch))

    def average(self, distances: Tensor) -> Tensor:
        """The mean distance of the batch, or for per-domain constraints of each block of it."""
        return distances.mean() if self.pooled else self.by_domain(distances).mean(dim=1)

    def logged(self, risk: Tensor, distance: Tensor, loss: Tensor) -> Terms:
        multiplier = self.constraint.multiplier.clone()
        terms = {"risk": risk, "distance": distance, "loss": loss, "multiplier": multiplier}
        if not self.pooled:
            for name in ("distance", "multiplier"):
                pairs = zip(self.task.sources, terms[name], strict=True)
                terms |= {f"{name} {domain}": value for domain, value in pairs}
                terms[name] = terms[name].mean()
        return terms


class MBDGDA(MBDG, name="mbdg-da", title="MBDG-DA"):
    """Algorithm 3: MBDG with the risk ℓ(x) + ℓ(x̃) + ℓ(x̄)."""

    def update(self, batch: Batch) -> Terms:
        batch, transformed = self.draw(batch)
        another = self.transformation.sample(batch.images)
        logits = self.forward_each(self.classifier, batch.images, transformed, another)
        risk = summed_risk(batch.labels, *logits)
        distance = self.average(prediction_distance(logits[0], logits[1]))
        penalty = self.constraint.penalty(distance)
        self.probe(risk, penalty)
        loss = risk + penalty
        self.descend("classifier", loss, batch.step)
        self.constraint.step(distance)
        return self.logged(risk, distance, loss)


class ModelBased(Algorithm):
    """An algorithm that uses G with no multiplier. A subclass writes `terms`."""

    uses_transformation = True
    draws = 1
    """How many transformed copies of the batch a step uses."""

    def loss(self, batch: Batch) -> Terms:
        copies = [self.transformation.sample(batch.images) for _ in range(self.draws)]
        return self.terms(batch.labels, *self.forward_each(self.classifier, batch.images, *copies))

    def terms(self, labels: Tensor, *logits: Tensor) -> Terms:
        """The step's terms, from the logits of x and then those of each copy."""
        raise NotImplementedError(f"{self.title} must write `terms`.")


class MBDA(ModelBased, name="mbda", title="MBDA"):
    """Algorithm 2: minimise ℓ(x) + ℓ(x̃). G only augments."""

    def terms(self, labels: Tensor, *logits: Tensor) -> Terms:
        risk = summed_risk(labels, *logits)
        return {"risk": risk, "loss": risk}


class MBDGReg(ModelBased, name="mbdg-reg", title="MBDG-Reg"):
    """Algorithm 4: minimise ℓ(x) + ℓ(x̃) + w·d, with a fixed weight w."""

    class Hyperparameters(Algorithm.Hyperparameters):
        weight: NonNegativeFloat = 1.0

    search = {"weight": uniform(0.5, 10)}

    def terms(self, labels: Tensor, *logits: Tensor) -> Terms:
        risk = summed_risk(labels, *logits)
        distance = prediction_distance(*logits).mean()
        loss = risk + self.hyperparameters.weight * distance
        return {"risk": risk, "distance": distance, "loss": loss}


def summed_risk(labels: Tensor, first: Tensor, *others: Tensor) -> Tensor:
    risk = F.cross_entropy(first, labels)
    for logits in others:
        risk = risk + F.cross_entropy(logits, labels)
    return risk
