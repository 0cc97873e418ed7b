"""DDG's hyperparameters, and which of them fit together."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ..errors import InputError
from .base import Constrained

AGAINST_LEAKS = {
    "variation_noise": 1.0,
    "variation_weight": 1e-3,
    "class_mean_weight": 5e-3,
    "strain_weight": 5e-3,
    "blurred_weight": 3.0,
}
"""Our additions that the partner reading has by default. The printed one starts without them."""
WITH_ADAIN = {"adversarial_weight": 2.0, "cycle_weight": 4.0}
"""The authors' weights, as multiples of their reconstruction's. The simple autoencoder has none."""


class JointSettings(Constrained):
    reading: Literal["partner", "printed"] = "partner"
    dual_step: NonNegativeFloat | Literal["auto"] = 0.01
    multiplier: NonNegativeFloat = 0.5
    decoder: Literal["concat", "adain"] = "concat"
    decoder_rate: PositiveFloat = 1e-3
    """The learning rate of v, D and the discriminator."""
    decoder_width: PositiveInt = 16
    downsamplings: PositiveInt = 2
    upsamplings: NonNegativeInt = 2
    """For concat. The AdaIN decoder has as many as there are downsamplings."""
    residual_blocks: PositiveInt = 4
    """For adain, and for the discriminator."""
    variation_size: PositiveInt = 8
    """The length of v, for concat."""
    adversarial_weight: NonNegativeFloat = 0.0
    cycle_weight: NonNegativeFloat = 0.0
    gradient_penalty: NonNegativeFloat = 0.01
    discriminator_layers: PositiveInt = 2
    discriminator_scales: PositiveInt = 2

    # Our additions. ddg_additions.py describes the terms.
    warp: bool = False
    """For concat: v has six more numbers, an affine map that moves the decoded image."""
    tint: bool = False
    """For concat: v has one more number for each channel, which shifts the decoded colour."""
    variation_noise: NonNegativeFloat = 0.0
    variation_weight: NonNegativeFloat = 0.0
    class_mean_weight: NonNegativeFloat = 0.0
    strain_weight: NonNegativeFloat = 0.0
    warm_up: PositiveInt = 500
    """Steps over which those three weights grow. At full strength they can silence a new v."""
    blurred_weight: NonNegativeFloat = 0.0
    class_weight: NonNegativeFloat = 0.0

    @model_validator(mode="before")
    @classmethod
    def _fill_in_by_reading_and_decoder(cls, values: Any) -> Any:
        by_reading = {} if values.get("reading") == "printed" else AGAINST_LEAKS
        by_decoder = WITH_ADAIN if values.get("decoder") == "adain" else {}
        return by_reading | by_decoder | values

    def generator_weights(self, step: int) -> dict[str, float]:
        growth = min(1, step / self.warm_up) ** 2
        return {
            "blurred": self.blurred_weight,
            "variation": growth * self.variation_weight,
            "class_mean": growth * self.class_mean_weight,
            "strain": growth * self.strain_weight if self.warp else 0.0,
            "class": self.class_weight,
            "adversarial": self.adversarial_weight,
            "cycle": self.cycle_weight,
        }

    def require_fit(self, pixels: int) -> None:
        halvings = self.downsamplings
        if self.decoder == "concat":
            halvings = max(halvings, self.upsamplings)
        if self.adversarial_weight:
            halvings = max(halvings, self.discriminator_layers + self.discriminator_scales - 1)
        smallest = 2**halvings + 1
        if pixels < smallest:
            raise InputError(
                f"This generator needs at least {smallest} pixels, not {pixels}. Raise pixels, or "
                "lower downsamplings, upsamplings, discriminator_layers or discriminator_scales."
            )
        for name in ("warp", "tint"):
            if getattr(self, name) and self.decoder != "concat":
                raise InputError(f"Only decoder=concat can {name}. Set {name}=false.")


class DDGSettings(JointSettings):
    pretrained: bool = False
    """Take v and D, frozen, from a run of ddg-generator. It is trained first if it is missing."""


class AugmentedSettings(DDGSettings):
    swap_weight: NonNegativeFloat = 1.0

    # Our additions.
    keep_detail: bool = False
    """Add to each swap what decoding loses of its semantic donor."""
    extrapolation: PositiveFloat = 1.0
    """A factor on the variation of the swaps. Above 1 they go beyond the training domains."""
