"""Learning G: MUNIT (Huang et al., 2018) with the pooled training domains on both sides."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
)
from torch import Tensor, nn

from ..batch import Batch
from ..errors import InputError
from ..networks.layers import start_at_mean_colour
from ..networks.munit import Autoencoder, Discriminator, Scaling, least_squares
from ..settings import Setup
from ..tensors import send
from ..transformations.learned import Restyling
from .base import Algorithm, Task, Terms

Codes = tuple[Tensor, Tensor]
"""The content and the style of a batch."""


class MUNIT(Algorithm, name="munit", title="MUNIT"):
    """Each step trains the discriminators, then the autoencoders. No label is read.

    From side A to side B, with (c, s) = Enc_A(x), e ~ N(0, I), x′ = Dec_B(c, e) and
    (c′, e′) = Enc_B(x′), the autoencoders' terms are

        adversarial  (Dis_B(x′) − 1)²     content  |c′ − c|     cycle  |Dec_A(c′, s) − x|
        image        |Dec_A(c, s) − x|    style    |e′ − e|

    and those from B to A are added. The defaults are MUNIT's own.
    """

    class Hyperparameters(Algorithm.Hyperparameters):
        learning_rate: PositiveFloat = 1e-4
        weight_decay: NonNegativeFloat = 1e-4
        halve_rate_every: PositiveInt = 100_000
        width: PositiveInt = 64
        downsamplings: NonNegativeInt = 2
        residual_blocks: PositiveInt = 4
        style_size: PositiveInt = 8
        style_downsamplings: PositiveInt = 4
        discriminator_layers: PositiveInt = 4
        discriminator_scales: PositiveInt = 3
        shared: bool = False
        """One autoencoder and one discriminator serve both sides, at half the cost."""
        colour_blind_start: bool = False
        """The content encoder starts out unable to tell the channels apart, and may learn to."""
        headroom: float = Field(default=0.0, ge=0, lt=1)
        """Ours: how far black and white lie inside the range of the decoder's tanh."""
        adversarial_weight: NonNegativeFloat = 1.0
        image_weight: NonNegativeFloat = 10.0
        content_weight: NonNegativeFloat = 1.0
        style_weight: NonNegativeFloat = 1.0
        cycle_weight: NonNegativeFloat = 0.0
        as_released: bool = False
        """Train as the MBDG authors' code does. Images are in [0, 1] and have three channels, the
        output layer keeps Kaiming's initialisation, and `batch_size` counts all domains together.
        """

        @model_serializer(mode="wrap")
        def _dump(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
            """A run's name is a hash of this, and stored runs lack the two that are left out."""
            values = dump(self)
            for name in ("headroom", "as_released"):
                if not values[name]:
                    del values[name]
            return values

    classifies = False

    def __init__(self, spec: Setup, task: Task) -> None:
        super().__init__(spec, task)
        settings = self.hyperparameters
        self.scaling = Scaling(settings.headroom, settings.as_released)
        sides = range(1 if settings.shared else 2)
        channels = 3 if settings.as_released else task.channels
        autoencoders = [
            Autoencoder(
                channels,
                settings.width,
                settings.downsamplings,
                settings.residual_blocks,
                settings.style_size,
                settings.style_downsamplings,
            )
            for _ in sides
        ]
        if settings.colour_blind_start:
            for autoencoder in autoencoders:
                autoencoder.content_encoder.start_colour_blind()
        shape = (
            channels,
            settings.width,
            settings.discriminator_layers,
            settings.discriminator_scales,
        )
        discriminators = [Discriminator(*shape) for _ in sides]
        self.autoencoders = nn.ModuleList(autoencoders)
        self.discriminators = nn.ModuleList(discriminators)
        # The side that encodes, the side that decodes, and the judge of the result.
        self.directions = list(
            zip(autoencoders, autoencoders[::-1], discriminators[::-1], strict=True)
        )
        self.add_optimizer("autoencoders", self.autoencoders.parameters(), betas=(0.5, 0.999))
        self.add_optimizer("discriminators", self.discriminators.parameters(), betas=(0.5, 0.999))

    @classmethod
    def check(cls, spec: Setup) -> None:
        settings = cls.Hyperparameters.model_validate(spec.hyperparameters)
        if settings.as_released and settings.headroom:
            raise InputError("as_released has its own range of images. Leave out headroom.")
        multiple = 2**settings.downsamplings
        smallest = max(
            4,
            2 * multiple,
            2**settings.style_downsamplings,
            Discriminator.smallest_input(
                settings.discriminator_layers, settings.discriminator_scales
            ),
        )
        if spec.pixels < smallest or spec.pixels % multiple:
            raise InputError(
                f"This MUNIT needs pixels to be a multiple of {multiple} and at least {smallest}, "
                f"not {spec.pixels}. Change the generator's pixels, or lower its downsamplings, "
                "style_downsamplings, discriminator_layers or discriminator_scales."
            )

    def worth_compiling(self) -> list[tuple[nn.Module, str]]:
        sides = [(side, name) for side in self.autoencoders for name in ("encode", "decode")]
        return [*sides, *((judge, "forward") for judge in self.discriminators)]

    @property
    def deployed(self) -> nn.Module:
        return self.autoencoders

    def rate_factor(self, step: int) -> float:
        return super().rate_factor(step) / 2 ** (step // self.hyperparameters.halve_rate_every)

    def update(self, batch: Batch) -> Terms:
        images = self.scaling.to_networks(self.chosen(batch.images))
        if batch.step == 0 and not self.hyperparameters.as_released:
            for side, _, _ in self.directions:
                start_at_mean_colour(side.decoder.output, images)
        # The discriminators' step leaves the encoders as they are, so both steps share these.
        codes = [source.encode(images) for source, _, _ in self.directions]
        discriminator = self.discriminator_loss(images, codes)
        self.descend("discriminators", discriminator, batch.step)
        terms = self.autoencoder_terms(images, codes)
        weighted = [getattr(self.hyperparameters, f"{n}_weight") * t for n, t in terms.items()]
        loss = torch.stack(weighted).sum()
        self.descend("autoencoders", loss, batch.step)
        return {"discriminator": discriminator, **terms, "loss": loss}

    def chosen(self, images: Tensor) -> Tensor:
        """The images of a batch that a step trains on."""
        if not self.hyperparameters.as_released:
            return images
        positions = torch.randperm(len(images))[: self.spec.batch_size]
        return images[send(positions, images)]

    def discriminator_loss(self, images: Tensor, codes: list[Codes]) -> Tensor:
        losses = []
        for (content, _), (_, target, discriminator) in zip(codes, self.directions, strict=True):
            with torch.no_grad():
                fakes = target.decode(content, self._draw_styles(images))
            scales = [scores.chunk(2) for scores in discriminator(torch.cat([fakes, images]))]
            losses.append(least_squares([of_fakes for of_fakes, _ in scales], 0))
            losses.append(least_squares([of_images for _, of_images in scales], 1))
        return torch.stack(losses).sum()

    def autoencoder_terms(self, images: Tensor, codes: list[Codes]) -> Terms:
        """`codes` has each side's content and style of `images`."""
        both = [
            self._translation_terms(images, of_source, of_target, *direction)
            for of_source, of_target, direction in zip(
                codes, codes[::-1], self.directions, strict=True
            )
        ]
        return {name: torch.stack([terms[name] for terms in both]).sum() for name in both[0]}

    def _translation_terms(
        self,
        images: Tensor,
        of_source: Codes,
        of_target: Codes,
        source: Autoencoder,
        target: Autoencoder,
        judge: Discriminator,
    ) -> Terms:
        """The target side also rebuilds its own image here, in one pass with the translation."""
        content, style = of_source
        own_content, own_style = of_target
        drawn = self._draw_styles(images)
        decoded = target.decode(torch.cat([content, own_content]), torch.cat([drawn, own_style]))
        translated, rebuilt = decoded.chunk(2)
        recovered_content, recovered_style = target.encode(translated)
        terms = {
            "image": F.l1_loss(rebuilt, images),
            "adversarial": least_squares(judge(translated), 1),
            "content": F.l1_loss(recovered_content, content),
            "style": F.l1_loss(recovered_style, drawn),
        }
        if self.hyperparameters.cycle_weight:
            terms["cycle"] = F.l1_loss(source.decode(recovered_content, style), images)
        return terms

    def _draw_styles(self, images: Tensor) -> Tensor:
        return send(torch.randn(len(images), self.hyperparameters.style_size), images)

    def as_transformation(self) -> Restyling:
        """The learned G, from side A to side B."""
        side_a, side_b, _ = self.directions[0]
        return Restyling(side_a, side_b, self.spec.pixels, self.task.sources, self.scaling)
