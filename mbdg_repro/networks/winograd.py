"""A 3×3 convolution in a fifth of the multiplications (Lavin and Gray, 2016).

In one dimension, a tile of outputs is A [(G w) ⊙ (B x)]: G evaluates the filter as a polynomial at
nine points, and B and A are the transposes of interpolating and evaluating at those points. In two,
each matrix applies along both sides, and ⊙ also sums over the input channels.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TILE = 7
POINTS = (0, 1, -1, 2, -2, 0.5, -0.5, 4)
"""With ∞, these leave an error of about 4e-5 of the output's size in float32."""
SPAN = len(POINTS) + 1
GAINING_SIDES = {TILE: range(128, 257), 2 * TILE: range(1, 513)}
"""For each side of a map: the numbers of channels at which this beats torch's own convolution."""
FEWEST_IMAGES = 16
"""A smaller batch does not repay transforming the filters."""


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
    """Only the maps of `GAINING_SIDES` take the other way."""

    def forward(self, maps: Tensor) -> Tensor:
        count, channels, height, width = maps.shape
        gains = height == width and channels in GAINING_SIDES.get(height, ())
        if count < FEWEST_IMAGES or not gains:
            return super().forward(maps)
        result = convolve(maps, self.weight)
        return result if self.bias is None else result + self.bias[:, None, None]


def convolve(maps: Tensor, filters: Tensor) -> Tensor:
    """`F.conv2d(maps, filters, padding=1)`, for square maps whose side is a multiple of `TILE`."""
    count, channels, side, _ = maps.shape
    tiles = side // TILE
    a, g, b = (matrix.to(maps) for matrix in _matrices(tiles))
    # The filters at each pair of points, once for each row of tiles, so that no map is copied.
    weights = torch.kron(g, g) @ filters.permute(2, 3, 1, 0).reshape(9, -1)
    weights = weights.view(SPAN, 1, SPAN, channels, -1).expand(-1, tiles, -1, -1, -1).flatten(0, 2)
    values = _along_both_sides(b, maps.permute(2, 3, 0, 1))
    products = values.view(len(weights), tiles * count, channels) @ weights
    outputs = _along_both_sides(a, products.view(len(b), len(b), count, -1)).permute(2, 3, 0, 1)
    return outputs.contiguous(memory_format=torch.channels_last)


def _along_both_sides(matrix: Tensor, maps: Tensor) -> Tensor:
    """(Q, P) and (P, P, N, C) → (Q, Q, N, C)."""
    rows, columns = matrix.shape
    down = (matrix @ maps.reshape(columns, -1)).view(rows, columns, -1)
    return torch.bmm(matrix.expand(rows, -1, -1), down).view(rows, rows, *maps.shape[2:])


@cache
def _matrices(tiles: int) -> tuple[Tensor, Tensor, Tensor]:
    """A, G and B for a whole side, in the order (point, tile). B also pads it."""
    side = tiles * TILE
    windows = F.pad(torch.eye(side, dtype=torch.float64), (1, 1)).unfold(1, SPAN, TILE)
    b = torch.einsum("jp,xtj->ptx", torch.linalg.inv(_evaluation(SPAN)), windows)
    a = torch.einsum("py,tu->typu", _evaluation(TILE), torch.eye(tiles, dtype=torch.float64))
    return a.reshape(side, -1), _evaluation(3), b.reshape(-1, side)


def _evaluation(coefficients: int) -> Tensor:
    """A polynomial's coefficients → its values at `POINTS`, and its leading one for ∞."""
    powers = torch.tensor(POINTS, dtype=torch.float64)[:, None] ** torch.arange(coefficients)
    return torch.cat([powers, torch.eye(coefficients, dtype=torch.float64)[-1:]])
