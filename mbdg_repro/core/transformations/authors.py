"""The G that the MBDG authors publish, from the checkpoints that their MUNIT writes.

Such a file holds the weights of both sides, as {"a": …, "b": …}, and their shapes give the sizes.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..networks.layers import perceptron
from ..networks.munit import ContentEncoder, Decoder
from ..tensors import from_rgb, resize, send, to_rgb
from .base import Transformation


class StandardisingNorm(nn.GroupNorm):
    """The authors' layer norm. It divides by the unbiased standard deviation plus ε."""

    def forward(self, maps: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(maps, dim=(1, 2, 3), keepdim=True)
        standardised = (maps - mean) / (deviation + self.eps)
        return standardised * self.weight[:, None, None] + self.bias[:, None, None]


class AuthorsG(Transformation):
    """The authors' G, from side A to side B, at the images' own size.

    As in their code, images go in as they are, and the tanh's output is the new image. They
    leave its negative values, which we clip. Their digits get a third channel of zeros.
    """

    saved_as = "authors"
    seen = None

    def __init__(self, width: int, halvings: int, blocks: int, style: int, hidden: int) -> None:
        self.built_from = dict(
            width=width, halvings=halvings, blocks=blocks, style=style, hidden=hidden
        )
        self.content_encoder = ContentEncoder(3, width, halvings, blocks)
        self.decoder = Decoder(3, width, halvings, blocks, style)
        self.decoder.statistics = perceptron(style, hidden, 4 * blocks * (width << halvings))
        for place, layer in enumerate(self.decoder.enlarge):
            if isinstance(layer, nn.GroupNorm):
                self.decoder.enlarge[place] = StandardisingNorm(1, layer.num_channels)
        self.requires_grad_(False)

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        content = self.content_encoder(to_rgb(images))
        restyled = self.decoder(content, send(codes, images).flatten(1)).tanh()
        return from_rgb(resize(restyled, images.shape[-2:]).clamp(0, 1), images.shape[1])

    def draw_codes(self, count: int) -> Tensor:
        return torch.randn(count, self.built_from["style"])

    def sizes(self) -> dict[str, Any]:
        return self.built_from


def read_authors_checkpoint(path: Path) -> AuthorsG:
    sides = torch.load(path, "cpu", weights_only=True)
    encoding = _weights(sides["a"], r"enc_content\..*conv")
    decoding = _weights(sides["b"], r"dec\..*conv")
    styling = _weights(sides["b"], r"mlp\..*fc")
    norms = _weights(sides["b"], r"dec\..*norm", "gamma|beta")
    kernels = [weight.shape[-1] for weight in encoding[::2]]
    hidden, style = styling[0].shape
    width = len(encoding[0])
    G = AuthorsG(width, kernels.count(4), kernels.count(3) // 2, style, hidden)

    # For each AdaIN, they give the shifts before the scales.
    depth = width << kernels.count(4)
    for weight in styling[-2:]:
        weight.copy_(weight.unflatten(0, (-1, 2, depth)).flip(1).flatten(0, 2))
    _fill(G.content_encoder, nn.Conv2d, encoding)
    _fill(G.decoder, nn.Conv2d, decoding)
    _fill(G.decoder, nn.Linear, styling)
    _fill(G.decoder, StandardisingNorm, norms)
    return G


def _weights(side: Mapping[str, Tensor], layers: str, kinds: str = "weight|bias") -> list[Tensor]:
    """The weights of the matching layers, in the layers' order."""
    names = [name for name in side if re.fullmatch(rf"{layers}\.({kinds})", name)]
    return [side[name].clone() for name in names]


def _fill(network: nn.Module, kind: type[nn.Module], weights: Sequence[Tensor]) -> None:
    layers = [layer for layer in network.modules() if isinstance(layer, kind)]
    ours = [weight for layer in layers for weight in layer.parameters()]
    for own, theirs in zip(ours, weights, strict=True):
        if own.shape != theirs.shape:
            raise ValueError(f"a layer has the shape {tuple(theirs.shape)}")
        own.copy_(theirs)
