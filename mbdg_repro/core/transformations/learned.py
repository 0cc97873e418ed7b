"""G from a trained MUNIT."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from ..batch import Batch
from ..detail import with_detail
from ..errors import InputError
from ..generator_checks import GeneratorChecks
from ..networks.layers import centre, uncentre
from ..networks.munit import Autoencoder
from ..tensors import from_rgb, resize, send, to_rgb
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

    as_released = False
    """Whether its networks read and paint RGB in [0, 1], as the MBDG authors' do."""
    checks: GeneratorChecks | None = None
    """What `learn_transformation` measured."""

    def __init__(
        self,
        side_a: Autoencoder,
        side_b: Autoencoder,
        pixels: int,
        seen: tuple[str, ...] | None,
        as_released: bool = False,
    ) -> None:
        self.content_encoder = copy.deepcopy(side_a.content_encoder)
        self.style_encoder = copy.deepcopy(side_b.style_encoder)
        self.decoder = copy.deepcopy(side_b.decoder)
        self.requires_grad_(False)
        self.of_a_side = side_a.sizes
        self.pixels = pixels
        self.seen = seen
        self.as_released = as_released

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        small = resize(images, self.pixels)
        content = self.content_encoder(self._as_input(small))
        output = self.decoder(content, send(codes, images)).tanh()
        if self.as_released:
            return with_detail(images, small, from_rgb(output.clamp(min=0), images.shape[1]))
        return with_detail(images, small, uncentre(output))

    def draw_codes(self, count: int) -> Tensor:
        return torch.randn(count, self.of_a_side["style_size"])

    @torch.no_grad()
    def codes_towards(self, batch: Batch, examples: Batch) -> Tensor:
        return self.style_encoder(self._as_input(resize(examples.images, self.pixels)))

    def sizes(self) -> dict[str, Any]:
        sizes = self.of_a_side | {"pixels": self.pixels}
        # A file's checksum covers these, and the files of format 1 have no such entry.
        return sizes | {"as_released": True} if self.as_released else sizes

    @classmethod
    def from_sizes(cls, **sizes: Any) -> Self:
        pixels = sizes.pop("pixels")
        as_released = sizes.pop("as_released", False)
        side = Autoencoder(**sizes)
        return cls(side, side, pixels, (), as_released)

    def _as_input(self, images: Tensor) -> Tensor:
        if self.as_released:
            return to_rgb(images)
        channels = self.of_a_side["channels"]
        if images.shape[1] != channels:
            raise InputError(
                f"This G was learned on images of {channels} channels, and these have "
                f"{images.shape[1]}. Choose another G."
            )
        return centre(images)
