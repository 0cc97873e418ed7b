"""The first stage of DDG as its authors released it: a GAN that trains v and D, and nothing else.

s is the classifier's featurizer as it is before any training. |·| is a pixel's mean absolute error.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from ..batch import Batch
from ..errors import InputError
from ..networks.classifiers import Classifier
from ..networks.ddg_released import (
    MapGenerator,
    ReleasedDiscriminator,
    ReleasedGenerator,
    VectorGenerator,
)
from ..settings import Setup
from .base import Algorithm, Task, Terms
from .ddg import derangement

CYCLE_START = 0.2
"""The share of the steps that have no cycle term."""
RATE_FALLS = (0.6, 0.9)
"""The shares of the steps at which the learning rates fall to a tenth."""


class FirstStage(Algorithm, name="ddg-first-stage", title="DDG's first stage"):
    """With the swap x* = D(s(x̃), v(x)), and x̃* the swap that has x's semantics, v and D descend

    adversarial  2 (Dis(x*) − 1)²     image  |D(s(x), v(x)) − x|     cycle  |D(s(x̃*), v(x*)) − x|
    """

    class Hyperparameters(Algorithm.Hyperparameters):
        """The defaults are the authors' for digits."""

        learning_rate: PositiveFloat = 1e-4
        weight_decay: NonNegativeFloat = 2.5e-4
        """Of v and D. The authors' is twice this, as is their loss, a sum over two batches."""
        decoder: Literal["vector", "map"] = "vector"
        decoder_width: PositiveInt = 16
        downsamplings: PositiveInt = 2
        residual_blocks: PositiveInt = 1
        discriminator_width: PositiveInt = 16
        discriminator_layers: PositiveInt = 1
        discriminator_blocks: NonNegativeInt = 1
        discriminator_scales: PositiveInt = 2
        gradient_penalty: NonNegativeFloat = 0.01
        adversarial_weight: NonNegativeFloat = 1.0
        image_weight: NonNegativeFloat = 0.5
        cycle_weight: NonNegativeFloat = 2.0
        cycle_steps: PositiveInt = 400
        """Those over which the cycle's weight rises from 0."""

    classifies = False
    shares_the_featurizer = True

    def update(self, batch: Batch) -> Terms:
        settings = self.hyperparameters
        x = batch.images
        D = self.generator.decode
        units = self.generator.units
        s = self.semantics(x)
        v = self.generator.encode(x)
        others = derangement(x)  # x̃ is x[others].
        swaps = D(s[others], v)

        discriminator = self.discriminator.loss(
            units(x), units(swaps.detach()), settings.gradient_penalty
        )
        self.descend("discriminator", discriminator, batch.step)

        adversarial = self.discriminator.generator_loss(units(swaps))
        image = F.l1_loss(D(s, v), x)
        cycled = D(self.semantics(swaps)[others.argsort()], self.variation_of_swaps(swaps))
        cycle = F.l1_loss(cycled, x)
        loss = settings.adversarial_weight * adversarial + settings.image_weight * image
        loss = loss + self.cycle_weight(batch.step) * cycle
        self.descend("generator", loss, batch.step)
        terms = {"adversarial": adversarial, "image": image, "cycle": cycle, "loss": loss}
        return {"discriminator": discriminator} | terms

    def variation_of_swaps(self, swaps: Tensor) -> Tensor:
        """A coin decides whether the cycle trains this pass of v, or what made the swaps."""
        generator = self.generator
        if torch.rand(()) < 0.5:
            return generator.encode(swaps.detach())
        generator.encoder.eval().requires_grad_(False)
        variation = generator.encode(swaps)
        generator.encoder.train().requires_grad_(True)
        return variation

    def cycle_weight(self, step: int) -> float:
        settings = self.hyperparameters
        risen = (step - CYCLE_START * self.spec.steps) / settings.cycle_steps
        return settings.cycle_weight * min(1, max(0, risen))

    def rate_factor(self, step: int) -> float:
        falls = sum(step >= share * self.spec.steps for share in RATE_FALLS)
        return super().rate_factor(step) / 10**falls

    @torch.no_grad()
    def semantics(self, images: Tensor) -> Tensor:
        return self.classifier.featurizer.eval()(images)

    def swap(self, semantic_donors: Tensor, variation_donors: Tensor) -> Tensor:
        """D(s(a), v(b)) for each pair of images a and b."""
        variation = self.generator.encode(variation_donors)
        return self.generator.decode(self.semantics(semantic_donors), variation).clamp(0, 1)

    @property
    def deployed(self) -> ReleasedGenerator:
        return self.generator

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        settings = self.hyperparameters
        featurizer = self.make_featurizer()
        self.classifier = Classifier(featurizer, featurizer.size, len(task.classes))
        self.classifier.requires_grad_(False)
        self.generator = generator_of(spec, task.channels, featurizer.size)
        self.discriminator = ReleasedDiscriminator(
            task.channels,
            settings.discriminator_width,
            settings.discriminator_layers,
            settings.discriminator_blocks,
            settings.discriminator_scales,
        )
        self.add_optimizer("generator", self.generator.parameters(), betas=(0.0, 0.999))
        self.add_optimizer("discriminator", self.discriminator.parameters(), decay=0)

    def worth_compiling(self) -> list[tuple[torch.nn.Module, str]]:
        """The discriminator is differentiated twice, which a compiled pass cannot be."""
        return [(self.generator, "decode")]

    @classmethod
    def check(cls, spec: Setup) -> None:
        settings = cls.Hyperparameters.model_validate(spec.hyperparameters)
        of_discriminator = settings.discriminator_layers + settings.discriminator_scales - 1
        smallest = 2 ** max(settings.downsamplings, of_discriminator) + 1
        if spec.pixels < smallest:
            raise InputError(
                f"This first stage needs at least {smallest} pixels, not {spec.pixels}. Raise its "
                "pixels, or lower its downsamplings, discriminator_layers or discriminator_scales."
            )


def generator_of(first_stage: Setup, channels: int, features: int) -> ReleasedGenerator:
    """Untrained, with the sizes of that run."""
    settings = FirstStage.Hyperparameters.model_validate(first_stage.hyperparameters)
    kind = VectorGenerator if settings.decoder == "vector" else MapGenerator
    sizes = (settings.decoder_width, settings.downsamplings, settings.residual_blocks)
    return kind(channels, first_stage.pixels, *sizes, features)
