"""Faster ways to compute the same convolutions on a CPU.

In one dimension, a tile of outputs is A [(G w) ⊙ (B x)]: G evaluates the filter as a polynomial at
a few points, and B and A are the transposes of interpolating and evaluating at those. In two,
each matrix applies along both sides, and ⊙ also sums over the input channels.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbdg_repro.core.networks.munit import Decoder, Discriminator, StyleEncoder

FEW_OUTPUTS = 16
"""Up to this many positions, reordering the filters costs torch more than convolving with them."""
FEW_CHANNELS = 64
SAME_PIXEL = torch.tensor([[0, 0, 1, 1, 2], [0, 1, 1, 2, 2]])
"""For even and odd outputs: which of three pixels each of five taps reads in a doubled map."""
POINTS = (0, 1, -1, 2, -2, 0.5, -0.5, 4)
"""With ∞, these leave an error of at most about 4e-5 of the output's size in float32."""
TILES = {
    4: (4, range(256, 257)),
    5: (5, range(256, 513)),
    7: (7, range(128, 257)),
    8: (4, range(128, 513)),
    9: (3, range(256, 513)),
    14: (7, range(1, 513)),
    18: (6, range(128, 513)),
}
"""By the side of a map: its tiles' side, and the channels at which they beat torch's own way."""
FEWEST_IMAGES = 16
"""A smaller batch does not repay transforming the filters."""


def use_faster_convolutions(networks: nn.Module) -> None:
    """Change how MUNIT's networks compute, in place. Their state stays as it is."""
    for network in networks.modules():
        if isinstance(network, Decoder):
            for place, layer in enumerate(network.enlarge):
                if isinstance(layer, nn.Upsample):
                    network.enlarge[place] = nn.Identity()
                    network.enlarge[place + 1].__class__ = DoublingConv2d
        elif isinstance(network, StyleEncoder | Discriminator):
            for layer in network.modules():
                if isinstance(layer, nn.Conv2d) and layer.stride == (2, 2):
                    layer.__class__ = HalvingConv2d


class HalvingConv2d(nn.Conv2d):
    """A 4×4 convolution of stride 2, as one matrix product where the maps are tiny."""

    def forward(self, maps: Tensor) -> Tensor:
        count, channels, height, width = maps.shape
        if count * (height // 2) * (width // 2) > FEW_OUTPUTS or channels < FEW_CHANNELS:
            return super().forward(maps)
        patches = F.unfold(F.pad(maps, (1, 1, 1, 1), "reflect"), 4, stride=2)
        outputs = F.linear(patches.mT.contiguous(), self.weight.flatten(1), self.bias)
        return outputs.mT.reshape(count, -1, height // 2, width // 2)


class DoublingConv2d(nn.Conv2d):
    """Nearest-neighbour doubling and then a 5×5 convolution, in 9/25 of the multiplications.

    Taps that read copies of one pixel are summed beforehand. That leaves a 3×3 convolution of the
    small map for each of the four places in a 2×2 block of the output.
    """

    def forward(self, maps: Tensor) -> Tensor:
        taps = F.one_hot(SAME_PIXEL).to(self.weight)
        summing = torch.einsum("pka,qlb->klpqab", taps, taps).reshape(25, 36)
        filters = (self.weight.flatten(2) @ summing).unflatten(2, (4, 3, 3))
        padded = F.pad(maps, (1, 1, 1, 1), "replicate")
        assert self.bias is not None
        blocks = F.conv2d(
            padded, filters.transpose(1, 2).flatten(0, 1), self.bias.repeat_interleave(4)
        )
        return self._with_reflected_border(F.pixel_shuffle(blocks, 2), maps)

    def _with_reflected_border(self, outputs: Tensor, maps: Tensor) -> Tensor:
        """The doubled map is padded by reflection, and so far it was padded by repetition.

        The two differ only in their outermost ring, which only the filters' outermost taps read.
        """
        inner_rows = _doubled(maps[:, :, [1, -2]], "reflect")
        rows = inner_rows - _doubled(maps[:, :, [0, -1]], "replicate")
        columns = _doubled((maps[..., [1, -2]] - maps[..., [0, -1]]).mT, "replicate")
        columns = F.pad(columns[..., 1:-1], (1, 1))  # The rows have the corners.
        outputs[:, :, :: outputs.shape[2] - 1] += _along_edges(rows, self.weight[:, :, ::4])
        sides = _along_edges(columns, self.weight[..., ::4].mT)
        outputs[..., :: outputs.shape[3] - 1] += sides.mT
        return outputs


def _doubled(lines: Tensor, padding: str) -> Tensor:
    """(N, C, 2, L) → (N, C, 2, 2·L + 4)."""
    return F.pad(lines.repeat_interleave(2, dim=3), (2, 2, 0, 0), padding)


def _along_edges(lines: Tensor, taps: Tensor) -> Tensor:
    """Each of two lines (N, C, 2, L + 4) with its own taps (O, C, 2, 5) → (N, O, 2, L)."""
    return torch.einsum("ncelk,ocek->noel", lines.unfold(3, 5, 1), taps)


def use_winograd(network: nn.Module) -> None:
    """Change how the 3×3 layers of `network` compute, in place. Its state stays as it is."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and _suits(layer):
            layer.__class__ = WinogradConv2d


def _suits(layer: nn.Conv2d) -> bool:
    plain = (layer.stride, layer.padding, layer.dilation) == ((1, 1),) * 3 and layer.groups == 1
    square = layer.kernel_size == (3, 3) and layer.in_channels == layer.out_channels
    return plain and square and layer.padding_mode == "zeros"


class WinogradConv2d(nn.Conv2d):
    """Only the maps of `TILES` take the other way."""

    def forward(self, maps: Tensor) -> Tensor:
        count, channels, height, width = maps.shape
        tile, gaining = TILES.get(height, (0, ()))
        if count < FEWEST_IMAGES or height != width or channels not in gaining:
            return super().forward(maps)
        result = convolve(maps, self.weight, tile)
        return result if self.bias is None else result + self.bias[:, None, None]


def convolve(maps: Tensor, filters: Tensor, tile: int) -> Tensor:
    """`F.conv2d(maps, filters, padding=1)`, for square maps whose side is a multiple of `tile`."""
    count, channels, side, _ = maps.shape
    tiles = side // tile
    span = tile + 2
    a, g, b = (matrix.to(maps) for matrix in _matrices(tile, tiles))
    weights = torch.kron(g, g) @ filters.permute(2, 3, 1, 0).reshape(9, -1)
    values = _along_both_sides(b, maps.permute(2, 3, 0, 1))
    # One matrix product for each pair of points, over all tiles of all images.
    values = values.view(span, tiles, span, -1).transpose(1, 2).reshape(span**2, -1, channels)
    products = values @ weights.view(span**2, channels, -1)
    products = products.view(span, span, tiles, -1).transpose(1, 2)
    outputs = _along_both_sides(a, products.reshape(len(b), len(b), count, -1))
    return outputs.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _along_both_sides(matrix: Tensor, maps: Tensor) -> Tensor:
    """(Q, P) and (P, P, N, C) → (Q, Q, N, C)."""
    rows, columns = matrix.shape
    down = (matrix @ maps.reshape(columns, -1)).view(rows, columns, -1)
    return torch.bmm(matrix.expand(rows, -1, -1), down).view(rows, rows, *maps.shape[2:])


@cache
def _matrices(tile: int, tiles: int) -> tuple[Tensor, Tensor, Tensor]:
    """A, G and B for a whole side, in the order (point, tile). B also pads it."""
    side = tiles * tile
    span = tile + 2
    windows = F.pad(torch.eye(side, dtype=torch.float64), (1, 1)).unfold(1, span, tile)
    b = torch.einsum("jp,xtj->ptx", torch.linalg.inv(_evaluation(span, span)), windows)
    a = torch.einsum("py,tu->typu", _evaluation(span, tile), torch.eye(tiles, dtype=torch.float64))
    return a.reshape(side, -1), _evaluation(span, 3), b.reshape(-1, side)


def _evaluation(points: int, coefficients: int) -> Tensor:
    """A polynomial's coefficients → its values at the first `POINTS`, and its leading one for ∞."""
    finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64)
    powers = finite[:, None] ** torch.arange(coefficients)
    return torch.cat([powers, torch.eye(coefficients, dtype=torch.float64)[-1:]])
