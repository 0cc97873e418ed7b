"""DDG as its authors released it, and a control for it.

This is the second stage. It starts from the v and D of ddg_first_stage.py. x⁺ is x's fixed partner:
on RotatedMNIST the same digit at another training angle, and elsewhere an image of x's class and
domain. x̃ is another image of the batch, and |·| is the mean absolute error of a pixel.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from ..batch import Batch
from ..detail import with_detail
from ..settings import GENERATOR, Setup, choice, power
from ..tensors import resize
from .base import Algorithm, Constrained, Needs, Task, Terms
from .ddg import derangement, excess, rebuilding_errors
from .ddg_first_stage import FirstStage, generator_of


class PairedERM(Algorithm, name="erm-paired", title="ERM (DDG's control)"):
    """Minimise ℓ(x) + ℓ(x⁺): the images and settings of DDG as released, without its generator."""

    needs_partners = "fixed"
    needs_pixels = True

    def loss(self, batch: Batch) -> Terms:
        risk, _ = self.paired_risk(batch)
        return {"risk": risk, "loss": risk}

    def paired_risk(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """ℓ(x) + ℓ(x⁺), and s(x⁺)."""
        assert batch.partners is not None
        head = self.classifier.head
        own, of_partners = self.forward_each(
            self.classifier.featurizer, batch.images, batch.partners
        )
        risk = F.cross_entropy(head(own), batch.labels)
        return risk + F.cross_entropy(head(of_partners), batch.labels), of_partners


class ReleasedSettings(Constrained):
    """The defaults are the authors' for digits."""

    dual_step: NonNegativeFloat | Literal["auto"] = 0.01
    multiplier: NonNegativeFloat = 0.5
    largest_multiplier: NonNegativeFloat = 1.0
    decoder_rate: PositiveFloat = 1e-4
    decoder_decay: NonNegativeFloat = 2.5e-4
    """The authors' is twice this, as is their loss, a sum over two batches."""


class ReleasedDDG(PairedERM, name="ddg-released", title="DDG (as released)"):
    """With r = |D(s(x⁺), v(x)) − x| for each image, a step first takes

        λ ← min(max(0, λ + η (mean r − γ)), the largest multiplier),

    and then the classifier, v and D all descend ℓ(x) + ℓ(x⁺) + λ mean max(r − γ, 0).
    """

    Hyperparameters: type[ReleasedSettings] = ReleasedSettings
    search = {
        "multiplier": choice(1.0),
        "dual_step": choice(0.05),
        "decoder_rate": power(10, -5, -3.5),
        "decoder_decay": power(10, -6.3, -2.3),
    }

    def update(self, batch: Batch) -> Terms:
        settings = self.hyperparameters
        multiplier = self.constraint.multiplier
        risk, s_of_partners = self.paired_risk(batch)
        risk = risk + self.risk_of_swaps(batch)
        x = resize(batch.images, self.generator.pixels)
        errors = rebuilding_errors(self.generator, x, s_of_partners, self.generator.encode(x))
        distance = errors.abs().flatten(1).mean(dim=1).mean()

        self.constraint.step(distance)  # The dual step.
        multiplier.clamp_(max=settings.largest_multiplier)
        penalty = multiplier * excess(errors, settings.margin)
        self.probe(risk, penalty)
        loss = risk + penalty
        self.descend("classifier", loss, batch.step)  # The primal step, of v and D too.
        terms = {"risk": risk, "distance": distance, "loss": loss}
        return terms | {"multiplier": multiplier.clone()}

    def risk_of_swaps(self, batch: Batch) -> Tensor | float:
        return 0.0

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        assert spec.generator is not None
        settings = self.hyperparameters
        self.constraint = self.make_constraint()
        features = self.classifier.head.in_features
        self.generator = generator_of(spec.generator, task.channels, features)
        self.optimizers["classifier"].add_param_group(
            {
                "params": list(self.generator.parameters()),
                "initial_lr": settings.decoder_rate,
                "betas": (0.0, 0.999),
                "weight_decay": settings.decoder_decay,
            }
        )

    @classmethod
    def needs(cls, spec: Setup) -> Needs:
        return {GENERATOR: (FirstStage.name, {"width": spec.hyperparameters["width"]})}

    def use(self, role: str, trained: Algorithm) -> None:
        assert isinstance(trained, FirstStage)
        self.generator.load_state_dict(trained.generator.state_dict())
        self.classifier.featurizer.load_state_dict(trained.classifier.featurizer.state_dict())


class ReleasedAugmentedSettings(ReleasedSettings):
    swap_weight: NonNegativeFloat = 0.5
    swap_label: Literal["semantics", "variation"] = "semantics"
    """Which donor's label a swap has. On all but digits, the authors take the variation's."""


class ReleasedDDGAug(ReleasedDDG, name="ddg-aug-released", title="DDG-Aug (as released)"):
    """DDG that also trains on swaps x* = D(s(x̃), v(x)), from a frozen copy of the first stage."""

    Hyperparameters = ReleasedAugmentedSettings
    search = {**ReleasedDDG.search, "swap_weight": choice(0.1, 0.2, 0.5, 1.0)}

    def risk_of_swaps(self, batch: Batch) -> Tensor:
        settings = self.hyperparameters
        donors = batch[derangement(batch.labels)]
        swaps = self.swap(donors.images, batch.images)
        labels = donors.labels if settings.swap_label == "semantics" else batch.labels
        return settings.swap_weight * F.cross_entropy(self.classifier(swaps), labels)

    @torch.no_grad()
    def swap(self, semantic_donors: Tensor, variation_donors: Tensor) -> Tensor:
        """D(s(a), v(b)). If the first stage is smaller, what shrinking loses of b is added back."""
        a = resize(semantic_donors, self.generator.pixels)
        b = resize(variation_donors, self.generator.pixels)
        return with_detail(variation_donors, b, self.first_stage.eval().swap(a, b))

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        assert spec.generator is not None
        self.first_stage = FirstStage(spec.generator, task).requires_grad_(False)

    def use(self, role: str, trained: Algorithm) -> None:
        super().use(role, trained)
        self.first_stage.load_state_dict(trained.state_dict())
