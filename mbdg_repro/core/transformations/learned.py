"""G from a trained MUNIT."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mbdg_repro.core.networks.layers import centre, uncentre
from mbdg_repro.core.networks.munit import Autoencoder
from mbdg_repro.core.transformations.base import Transformation
from mbdg_repro.core.transformations.registry import register_transformation
from mbdg_repro.experiments.datasets import Batch
from mbdg_repro.experiments.datasets.benchmark import resize


@register_transformation(
    "learned",
    learned_by="munit",
    aims=True,
    does="redraws an image in a style that a network learned",
)
@dataclass
class Restyling(Transformation):
    """G(x, e) = Decoder_B(Content_A(x), e), with e ~ N(0, I).

    Images of another size than G was learned at are resized on the way in and out. The
    fine detail that shrinking loses is added back, so a small G does not blur large images.
    """

    side_a: Autoencoder
    side_b: Autoencoder
    style_size: int
    pixels: int
    seen: tuple[str, ...]

    @torch.no_grad()
    def __call__(self, images: Tensor, codes: Tensor) -> Tensor:
        content = self.side_a.content_encoder(self._prepare(images))
        restyled = uncentre(self.side_b.decode(content, codes.to(images.dtype)))
        size = images.shape[-1]
        detail = images - resize(resize(images, self.pixels), size) if size > self.pixels else 0
        return (resize(restyled, size) + detail).clamp(0, 1)

    def draw_codes(self, count: int) -> Tensor:
        return torch.randn(count, self.style_size)

    @torch.no_grad()
    def codes_towards(self, batch: Batch, examples: Batch) -> Tensor:
        return self.side_b.style_encoder(self._prepare(examples.images))

    def _prepare(self, images: Tensor) -> Tensor:
        return centre(resize(images, self.pixels))
