"""DDG with its networks and optimizers: the paper's lines from ddg.py, or our reading of them.

x⁺ is another training image of x's class. What we add is in ddg_additions.py, and is reached only
through `additions.`.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batch import Batch
from ..errors import InputError
from ..networks.ddg import ConcatGenerator, Generator
from ..networks.ddg_released import MapGenerator, ReleasedDiscriminator, Units
from ..settings import GENERATOR, WITHOUT_ADDITIONS, Setup, choice
from . import ddg_additions as additions
from .base import Algorithm, Needs, Task, Terms
from .ddg import derangement, printed_distance
from .ddg_settings import AugmentedSettings, DDGSettings, JointSettings


class DDG(Algorithm, name="ddg", title="DDG"):
    """Algorithm 1, under either reading of its constraint:

        printed   d = mean max(|D(s(x), v(x̃)) − x| − γ, 0)    so γ is subtracted twice
        partner   d = mean |D(s(x⁺), v(x)) − x|                our reading

    The classifier descends ℓ(x) + λ (d − γ), v and D descend d, and λ ← max(0, λ + η (d − γ)).

    With `pretrained`, v and D are frozen. The constraint then asks the classifier for features that
    D can decode. Swaps use the featurizer that D was trained with, so they are good from the start.
    """

    Hyperparameters: type[JointSettings] = DDGSettings
    without_additions = WITHOUT_ADDITIONS
    augments = False

    def update(self, batch: Batch) -> Terms:
        if batch.step == 0 and self.trains_generator:
            self.generator.start_at_mean_colour(batch.images)
        terms = self.loss(batch)
        losses = {name: terms["loss" if name == "classifier" else name] for name in self.optimizers}
        self.descend_together(losses, batch.step)  # The primal step.
        self.constraint.step(terms["distance"])  # The dual step.
        return terms | {"multiplier": self.constraint.multiplier.clone()}

    def loss(self, batch: Batch) -> Terms:
        settings = self.hyperparameters
        x = batch.images
        partners = [batch.partners] if self.needs_partners and batch.partners is not None else []
        s, *s_of_partners = self.forward_each(self.classifier.featurizer, x, *partners)
        code = self.generator.encode(x)
        v = code + additions.noise_for(code, self.generator, settings)
        others = derangement(x)

        if settings.reading == "printed":
            errors, distance = printed_distance(self.generator, x, s, v[others], settings.margin)
        else:
            errors, distance = additions.partner_distance(self.generator, x, s_of_partners[0], v)
        on_swaps = self.risk_of_swaps(batch, s, code[others]) if self.augments else 0
        risk = F.cross_entropy(self.classifier.head(s), batch.labels) + on_swaps

        terms = {"risk": risk, "distance": distance}
        if self.trains_generator:
            terms |= additions.penalties(code, errors, batch.labels, self.generator)
            terms |= self.swap_terms(batch, s.detach(), v, others)
            terms["generator"] = additions.generator_loss(distance, terms, settings, batch.step)
        penalty = self.constraint.penalty(distance)
        self.probe(risk, penalty, error=errors.abs().mean())
        return terms | {"loss": risk + penalty}

    def risk_of_swaps(self, batch: Batch, semantics: Tensor, other_variation: Tensor) -> Tensor:
        """ℓ(x*), with its weight. The swap x* = D(s(x), v(x̃)) has the label of x."""
        with torch.no_grad():
            donated = semantics if self.trains_generator else self.semantics(batch.images)
            swaps = self.augment(batch.images, donated, other_variation)
        weight = self.hyperparameters.swap_weight
        return weight * F.cross_entropy(self.classifier(swaps), batch.labels)

    def augment(self, images: Tensor, semantics: Tensor, other_variation: Tensor) -> Tensor:
        """The x* that DDG-Aug trains on."""
        settings = self.hyperparameters
        return additions.training_swaps(
            images, semantics, other_variation, self.generator, settings
        )

    def swap_terms(self, batch: Batch, s: Tensor, v: Tensor, others: Tensor) -> Terms:
        """The losses on swaps, for the AdaIN decoder. x̃* is the swap with x's variation.

        adversarial  2 (Dis(x*) − 1)²     cycle  |D(s(x*), v(x̃*)) − x|
        """
        settings = self.hyperparameters
        generator = self.generator
        terms: Terms = {}
        if not (settings.class_weight or settings.cycle_weight or settings.adversarial_weight):
            return terms
        swaps = generator.decode(s, v[others])
        if settings.class_weight or settings.cycle_weight:
            reread = self.classifier.featurizer(swaps)
            cycled = generator.decode(reread, generator.encode(swaps)[others.argsort()])
            terms |= additions.class_term(self.classifier.head(reread), batch.labels)
            terms["cycle"] = F.l1_loss(cycled, batch.images)
        if settings.adversarial_weight:
            real, generated = self.units(batch.images), self.units(swaps)
            terms["adversarial"] = self.discriminator.generator_loss(generated)
            terms["discriminator"] = self.discriminator.loss(
                real, generated, settings.gradient_penalty
            )
        return terms

    def semantics(self, images: Tensor) -> Tensor:
        """s(x), as the decoder was trained to read it."""
        if self.trains_generator:
            return self.classifier.featurizer(images)
        return self.frozen_featurizer.eval()(images)

    def swap(self, semantic_donors: Tensor, variation_donors: Tensor) -> Tensor:
        """D(s(a), v(b)) for each pair of images a and b."""
        if self.task.make_generator is not None:
            raise InputError(f"This {self.title} decodes features, so it draws no images.")
        if not hasattr(self, "generator"):
            raise InputError("Only the classifier of this earlier AdaIN run opens. Train it again.")
        variation = self.generator.encode(variation_donors)
        return self.generator.decode(self.semantics(semantic_donors), variation).clamp(0, 1)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any
    ) -> Any:
        """An earlier run with another AdaIN decoder or discriminator opens without those."""
        dropped = ["generator"] if "generator.places" in state_dict else []
        if hasattr(self, "units") and "units.mean" not in state_dict:
            dropped += ["discriminator", "units"]
        for name in dropped:
            delattr(self, name)
        kept = {key: value for key, value in state_dict.items() if key.split(".")[0] not in dropped}
        return super().load_state_dict(kept, *arguments, **options)

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        settings = self.hyperparameters
        self.constraint = self.make_constraint()
        self.needs_partners = settings.reading == "partner"
        self.trains_generator = spec.generator is None
        if spec.generator is None:
            self._add_generator()
        else:  # An untrained one, for stored weights to be loaded into.
            self.use(GENERATOR, DDGGenerator(spec.generator, task))

    def _add_generator(self) -> None:
        settings = self.hyperparameters
        channels = self.task.channels
        pixels = self.spec.pixels
        features = self.classifier.head.in_features
        sizes = (settings.decoder_width, settings.downsamplings)
        self.generator: Generator
        if self.task.make_generator is not None:
            self.generator = self.task.make_generator(features, settings.variation_size)
        elif settings.decoder == "concat":
            options = (settings.variation_size, settings.upsamplings, settings.warp, settings.tint)
            self.generator = ConcatGenerator((channels, pixels), features, *sizes, *options)
        else:
            blocks = settings.residual_blocks
            self.generator = MapGenerator(channels, pixels, *sizes, blocks, features)
        self.add_optimizer("generator", self.generator.parameters(), settings.decoder_rate)
        if settings.adversarial_weight:
            self.units = Units(channels)
            self.discriminator = ReleasedDiscriminator(
                channels,
                2 * settings.decoder_width,
                settings.discriminator_layers,
                settings.residual_blocks,
                settings.discriminator_scales,
            )
            self.add_optimizer(
                "discriminator", self.discriminator.parameters(), settings.decoder_rate
            )

    @classmethod
    def needs(cls, spec: Setup) -> Needs:
        if not spec.hyperparameters.get("pretrained"):
            return {}
        shared = {name: spec.hyperparameters[name] for name in JointSettings.model_fields}
        shared |= {"pixels": spec.pixels, "steps": spec.steps, "batch_size": spec.batch_size}
        return {GENERATOR: (DDGGenerator.name, shared)}

    def use(self, role: str, trained: Algorithm) -> None:
        assert isinstance(trained, DDGGenerator)
        self.generator = trained.generator.requires_grad_(False)
        self.frozen_featurizer = trained.classifier.featurizer.requires_grad_(False)

    @classmethod
    def check(cls, spec: Setup) -> None:
        if spec.generator is None:
            cls.Hyperparameters.model_validate(spec.hyperparameters).require_fit(spec.pixels)


class DDGAug(DDG, name="ddg-aug", title="DDG-Aug"):
    """Algorithm 1 with its data augmentation: the risk is ℓ(x) + ℓ(x*)."""

    Hyperparameters = AugmentedSettings
    search = {"swap_weight": choice(0.1, 0.2, 0.5, 1.0)}
    augments = True


class DDGGenerator(DDG, name="ddg-generator", title="DDG generator"):
    """A run of DDG that is made for its v and D, which a run with `pretrained` freezes."""

    Hyperparameters = JointSettings
    shares_the_featurizer = True
