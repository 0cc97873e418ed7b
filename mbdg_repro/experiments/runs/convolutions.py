"""Faster ways through a wide MUNIT's convolutions on a CPU. Only the rounding differs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbdg_repro.core.networks.munit import Decoder, Discriminator, StyleEncoder

FEW_OUTPUTS = 16
"""Up to this many positions, reordering the filters costs torch more than convolving with them."""
FEW_CHANNELS = 64
SAME_PIXEL = torch.tensor([[0, 0, 1, 1, 2], [0, 1, 1, 2, 2]])
"""For even and odd outputs: which of three pixels each of five taps reads in a doubled map."""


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
