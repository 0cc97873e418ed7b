"""Disentanglement-constrained Domain Generalization (Zhang et al., 2022).

s is the classifier's featurizer, v the variation encoder and D the decoder. x̃ is another image of
the batch, and x⁺ another training image of x's class. |·| is the mean absolute error of a pixel.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mbdg_repro.algorithms.base import Algorithm
from mbdg_repro.algorithms.ddg_settings import AugmentedSettings, DDGSettings, JointSettings
from mbdg_repro.algorithms.learner import Learner, Task, Terms
from mbdg_repro.data import Batch
from mbdg_repro.devices import send
from mbdg_repro.errors import InputError
from mbdg_repro.networks.ddg import AdaINGenerator, ConcatGenerator, Generator, strain
from mbdg_repro.networks.discriminator import Discriminator, gradient_penalty, least_squares
from mbdg_repro.networks.layers import centre
from mbdg_repro.primal_dual import Constraint
from mbdg_repro.search import choice
from mbdg_repro.spec import NETWORK_SETTINGS, RunSpec


class JointDDG(Algorithm, name="ddg-generator", title="DDG generator"):
    """Trains s, v and D together. As a run of its own, it is the generator that DDG can freeze.

    The two readings of the constraint, with x̂ the decoded image:

        printed   d = mean max(|x̂ − x| − γ, 0),  x̂ = D(s(x), v(x̃))    γ is subtracted twice
        partner   d = mean |x̂ − x|,              x̂ = D(s(x⁺), v(x))

    The classifier descends ℓ(x) + λ (d − γ), and λ ← max(0, λ + η (d − γ)). The generator
    descends d and these terms, each with its weight, where x* = D(s(x), v(x̃)) is a swap:

        blurred      |x̂ − x| after a 5 × 5 mean, which has a slope where thin strokes miss
        variation    ‖v(x)‖², which with the noise on v limits what v can carry
        class_mean   ‖the mean of v over x's class‖², so that v tells little about the class
        strain       how much a warp stretches and shears, beyond turning and shifting
        class        ℓ(x*) with x's label
        adversarial  (Dis(x*) − 1)²
        cycle        |D(s(x*), v(x̃*)) − x|, where x̃* is the swap that was given x's variation
    """

    Hyperparameters = JointSettings
    profile_sections = ("classifier", "ddg")

    def __init__(self, spec: RunSpec, task: Task) -> None:
        super().__init__(spec, task)
        given = self.hyperparameters
        self.constraint = Constraint(given.margin, given.dual_step, given.multiplier)
        self.needs_partners = given.reading == "partner"
        self.add_generator()

    def add_generator(self) -> None:
        given, channels = self.hyperparameters, self.task.channels
        sizes = (
            (channels, self.spec.pixels),
            self.classifier.head.in_features,
            given.decoder_width,
            given.downsamplings,
            given.variation_size,
        )
        self.generator: Generator = (
            ConcatGenerator(*sizes, given.upsamplings, given.warp, given.tint)
            if given.decoder == "concat"
            else AdaINGenerator(*sizes, given.residual_blocks)
        )
        self.add_optimizer("generator", self.generator.parameters(), given.decoder_rate)
        if given.adversarial_weight:
            depth = (given.discriminator_layers, given.discriminator_scales)
            self.discriminator = Discriminator(channels, given.decoder_width, *depth)
            parameters = self.discriminator.parameters()
            self.add_optimizer("discriminator", parameters, given.decoder_rate, betas=(0.5, 0.999))

    @classmethod
    def check(cls, spec: RunSpec) -> None:
        cls.Hyperparameters.model_validate(spec.hyperparameters).require_fit(spec.pixels)

    def semantics(self, images: Tensor) -> Tensor:
        """s(x), as the decoder was trained to read it."""
        return self.classifier.featurizer(images)

    def swap(self, semantic_donors: Tensor, variation_donors: Tensor) -> Tensor:
        """D(s(a), v(b)) for each pair of images a and b."""
        variation = self.generator.encode(variation_donors)
        return self.generator.decode(self.semantics(semantic_donors), variation)

    def loss(self, batch: Batch) -> Terms:
        """Besides "loss", which trains the classifier: "generator" and "discriminator"."""
        given, images = self.hyperparameters, batch.images
        partners = [batch.partners] if self.needs_partners and batch.partners is not None else []
        semantics, *of_partners = self.through(self.classifier.featurizer, images, *partners)
        code = self.generator.encode(images)
        variation, others = self._with_noise(code), send(derangement(len(images)), code)

        if given.reading == "printed":
            errors = self.generator.decode(semantics, variation[others]) - images
            distance = (errors.abs().flatten(1).mean(dim=1) - given.margin).relu().mean()
        else:
            errors = self.generator.decode(of_partners[0], variation) - images
            distance = errors.abs().mean()

        risk = self.risk(batch, semantics, code[others])
        terms = {"risk": risk, "distance": distance}
        if "generator" in self.optimizers:
            terms |= self._code_terms(code, batch.labels)
            terms["blurred"] = F.avg_pool2d(errors, 5, 1, padding=2).abs().mean()
            if given.class_weight or given.adversarial_weight or given.cycle_weight:
                terms |= self._swap_terms(batch, semantics.detach(), variation, others)
            weights = given.generator_weights(batch.step)
            terms["generator"] = distance + sum(w * terms[n] for n, w in weights.items() if w)
        return terms | {"loss": risk + self.constraint.penalty(distance)}

    def risk(self, batch: Batch, semantics: Tensor, other_variation: Tensor) -> Tensor:
        return F.cross_entropy(self.classifier.head(semantics), batch.labels)

    def _with_noise(self, code: Tensor) -> Tensor:
        noise = self.hyperparameters.variation_noise * torch.randn(code.shape)
        noise[:, : self.generator.pose_size] = 0
        return code + send(noise, code)

    def _code_terms(self, code: Tensor, labels: Tensor) -> Terms:
        """Norms are summed over channels, and averaged over the places of a map."""
        classmates = (labels[:, None] == labels).to(code)
        class_means = (classmates / classmates.sum(dim=1, keepdim=True)) @ code.flatten(1)
        terms = {
            "variation": code[:, self.generator.pose_size :].square().sum(dim=1).mean(),
            "class_mean": class_means.view(code.shape).square().sum(dim=1).mean(),
        }
        return terms | ({"strain": strain(code).mean()} if self.generator.pose_size else {})

    def _swap_terms(
        self, batch: Batch, semantics: Tensor, variation: Tensor, others: Tensor
    ) -> Terms:
        given, terms = self.hyperparameters, {}
        swaps = self.generator.decode(semantics, variation[others])
        if given.class_weight or given.cycle_weight:
            reread = self.classifier.featurizer(swaps)
            cycled = self.generator.decode(reread, self.generator.encode(swaps)[others.argsort()])
            terms["class"] = F.cross_entropy(self.classifier.head(reread), batch.labels)
            terms["cycle"] = F.l1_loss(cycled, batch.images)
        if given.adversarial_weight:
            real = centre(batch.images).requires_grad_()
            real_scores, swap_scores = self.discriminator(real), self.discriminator(centre(swaps))
            terms["adversarial"] = least_squares(swap_scores, 1)
            terms["discriminator"] = (
                least_squares(real_scores, 1)
                + least_squares(swap_scores, 0)
                + given.gradient_penalty * gradient_penalty(real_scores, real)
            )
        return terms

    def update(self, batch: Batch) -> Terms:
        if batch.step == 0 and "generator" in self.optimizers:
            self.generator.start_at_mean_colour(batch.images)
        terms = self.loss(batch)
        losses = {name: terms["loss" if name == "classifier" else name] for name in self.optimizers}
        self.descend_together(losses, batch.step)
        self.constraint.step(terms["distance"])
        return terms | {"multiplier": self.constraint.multiplier.clone()}


class DDG(JointDDG, name="ddg", title="DDG"):
    """Joint training, or with `pretrained`, a fresh classifier against a frozen v and D.

    The constraint then asks the classifier for features that the frozen D can decode. Swaps are
    made with the featurizer that D was trained with, so they are good from the first step.
    """

    Hyperparameters = DDGSettings
    accepts_generator = True

    @classmethod
    def generator_for(cls, spec: RunSpec) -> str | None:
        return JointDDG.name if spec.hyperparameters["pretrained"] else None

    @classmethod
    def settings_for_generator(cls, spec: RunSpec) -> dict[str, Any]:
        shared = {name: spec.hyperparameters[name] for name in JointSettings.model_fields}
        return shared | spec.model_dump(
            include={"pixels", "steps", "batch_size", *NETWORK_SETTINGS}
        )

    @classmethod
    def check(cls, spec: RunSpec) -> None:
        if spec.generator is None:
            return super().check(spec)
        own, frozen = (s.hyperparameters | dict(s) for s in (spec, spec.generator))
        for name in ("pixels", "width", "backbone"):
            if own[name] != frozen[name]:
                raise InputError(
                    f"The generator has {name}={frozen[name]}, so it cannot decode the features "
                    f"of a classifier with {name}={own[name]}. Give both the same."
                )

    def add_generator(self) -> None:
        if self.spec.generator is None:
            return super().add_generator()
        self.use_generator(JointDDG(self.spec.generator, self.task))

    def use_generator(self, trained: Learner) -> None:
        assert isinstance(trained, JointDDG)
        self.generator = trained.generator.requires_grad_(False)
        self.frozen_featurizer = trained.classifier.featurizer.requires_grad_(False)

    def semantics(self, images: Tensor) -> Tensor:
        if self.spec.generator is None:
            return super().semantics(images)
        return self.frozen_featurizer.eval()(images)


class DDGAug(DDG, name="ddg-aug", title="DDG-Aug"):
    """DDG with the risk ℓ(x) + ℓ(x*). The swap x* has the label of x, which gave its semantics."""

    Hyperparameters = AugmentedSettings
    search = {"swap_weight": choice(0.1, 0.2, 0.5, 1.0)}

    def risk(self, batch: Batch, semantics: Tensor, other_variation: Tensor) -> Tensor:
        given = self.hyperparameters
        with torch.no_grad():
            donated = semantics if self.spec.generator is None else self.semantics(batch.images)
            swaps = self.augment(batch.images, donated, other_variation)
        on_swaps = F.cross_entropy(self.classifier(swaps), batch.labels)
        return super().risk(batch, semantics, other_variation) + given.swap_weight * on_swaps

    def augment(self, images: Tensor, semantics: Tensor, other_variation: Tensor) -> Tensor:
        """The x* that the classifier trains on."""
        variation = self.hyperparameters.extrapolation * other_variation
        swaps = self.generator.decode(semantics, variation)
        if self.hyperparameters.keep_detail:
            swaps = swaps + self.generator.detail(images, semantics, variation)
        return swaps.clamp(0, 1)


def derangement(count: int) -> Tensor:
    """A random permutation that moves every position, if there are two or more."""
    order = torch.randperm(count)
    return order.roll(1)[order.argsort()]
