"""The multi-scale PatchGAN discriminator and its least-squares losses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbdg_repro.networks.layers import convolution, initialise


class Discriminator(nn.Module):
    """Scores every patch of an image as real (1) or generated (0), with one network a scale."""

    def __init__(self, channels: int, width: int, layers: int, scales: int) -> None:
        super().__init__()
        self.scales = nn.ModuleList(_patch_network(channels, width, layers) for _ in range(scales))
        initialise(self, deviation=0.02)

    @staticmethod
    def smallest_input(layers: int, scales: int) -> int:
        """The fewest pixels that leave the coarsest scale a 1×1 map. Pooling rounds up."""
        return ((2**layers - 1) << (scales - 1)) + 1

    def forward(self, images: Tensor) -> list[Tensor]:
        """(N, C, H, W) → one (N, 1, h, w) map of scores for each scale, finest first."""
        scores = []
        for level, network in enumerate(self.scales):
            if level:
                images = F.avg_pool2d(images, 3, 2, padding=1, count_include_pad=False)
            scores.append(network(images))
        return scores


def least_squares(scores: list[Tensor], target: float) -> Tensor:
    """Σ over scales of mean (score − target)²."""
    return torch.stack([(score - target).square().mean() for score in scores]).sum()


def gradient_penalty(scores: list[Tensor], images: Tensor) -> Tensor:
    """The squared norm of the scores' gradient at each image, averaged (Mescheder et al., 2018)."""
    total = torch.stack([score.flatten(1).mean(dim=1).sum() for score in scores]).sum()
    (gradient,) = torch.autograd.grad(total, images, create_graph=True)
    return gradient.square().flatten(1).sum(dim=1).mean()


def _patch_network(channels: int, width: int, layers: int) -> nn.Sequential:
    stack: list[nn.Module] = []
    for outputs in (width << level for level in range(layers)):
        stack += [convolution(channels, outputs, 4, 2), nn.LeakyReLU(0.2)]
        channels = outputs
    return nn.Sequential(*stack, nn.Conv2d(channels, 1, 1))
