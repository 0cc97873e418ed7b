"""G from a trained MUNIT."""

import copy
from dataclasses import asdict
from typing import Any, Self

import torch
from torch import Tensor

from ..batch import Batch
from ..detail import with_detail
from ..errors import InputError
from ..generator_checks import GeneratorChecks
from ..networks.munit import Autoencoder, Scaling
from ..tensors import resize, send
from .base import Transformation
from .registry import register_transformation


@register_transformation(
    "learned",
    learned_by="munit",
    aims=True,
    does="redraws an image in a style that a network learned",
)
class Restyling(Transformation):
    """G(x, e) = Decoder_B(Content_A(x), e), with e ~ N(0, I). It holds copies of those networks.

    Images of another size than G was learned at are resized on the way in and out. The
    fine detail that shrinking loses is added back in the new colours, so a small G does not blur
    large images.
    """

    saved_as = "learned"
    scaling = Scaling()
    checks: GeneratorChecks | None = None
    """What `learn_transformation` measured."""

    def __init__(
        self,
        side_a: Autoencoder,
        side_b: Autoencoder,
        pixels: int,
        seen: tuple[str, ...] | None,
        scaling: Scaling,
    ) -> None:
        self.content_encoder = copy.deepcopy(side_a.content_encoder)
        self.style_encoder = copy.deepcopy(side_b.style_encoder)
        self.decoder = copy.deepcopy(side_b.decoder)
        self.requires_grad_(False)
        self.of_a_side = side_a.sizes
        self.pixels = pixels
        self.seen = seen
        self.scaling = scaling

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        small = resize(images, self.pixels)
        content = self.content_encoder(self._as_input(small))
        output = self.decoder(content, send(codes, images)).tanh()
        return with_detail(images, small, self.scaling.to_images(output, images.shape[1]))

    def draw_codes(self, count: int) -> Tensor:
        return torch.randn(count, self.of_a_side["style_size"])

    @torch.no_grad()
    def codes_towards(self, batch: Batch, examples: Batch) -> Tensor:
        return self.style_encoder(self._as_input(resize(examples.images, self.pixels)))

    def sizes(self) -> dict[str, Any]:
        sizes: dict[str, Any] = self.of_a_side | {"pixels": self.pixels}
        if self.scaling != Scaling():  # A file's checksum covers these, and older files lack it.
            sizes["scaling"] = asdict(self.scaling)
        return sizes

    @classmethod
    def from_sizes(cls, **sizes: Any) -> Self:
        pixels = sizes.pop("pixels")
        scaling = Scaling(**sizes.pop("scaling", {}))
        side = Autoencoder(**sizes)
        return cls(side, side, pixels, (), scaling)

    def _as_input(self, images: Tensor) -> Tensor:
        channels = self.of_a_side["channels"]
        if images.shape[1] != channels and not self.scaling.as_released:
            raise InputError(
                f"This G was learned on images of {channels} channels, and these have "
                f"{images.shape[1]}. Choose another G."
            )
        return self.scaling.to_networks(images)
