"""Whether the images of a class have an up, or a left and a right.

If a mirror keeps the class, it gives images that the class could have had anyway. It then changes
each image in its own way, and the changes of two images have nothing in common.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Mirror = Callable[[Tensor], Tensor]
LEFT_RIGHT: list[Mirror] = [lambda images: images.flip(3)]
EVERY_WAY: list[Mirror] = [*LEFT_RIGHT, lambda images: images.flip(2), lambda images: images.mT]
"""Every quarter turn is made of these."""
DIRECTIONS, CELLS = 8, 4
MOST_ON_AVERAGE, MOST_IN_ONE_CLASS = 0.04, 0.1
"""Of `_in_common`. Cells and land have up to 0.03 on average, and PACS has 0.05 or more."""


def is_symmetric(
    images: Tensor, labels: Tensor, domains: Tensor, units: Tensor, mirrors: Sequence[Mirror]
) -> bool:
    """Whether every class looks the same in each mirror. `units` are shared by a group's images."""
    before = _edges(images)
    for mirror in mirrors:
        changes = before - _edges(mirror(images))
        found = []
        for label in labels.unique():
            own = labels == label
            # A camera or a slide has a direction of its own, which is not the class's.
            origins = domains[own] if len(domains[own].unique()) > 1 else units[own]
            if len(origins.unique()) > 1:
                found.append(_in_common(before[own], changes[own], origins))
        if not found:
            return False
        shares, errors = torch.stack(found).T
        if shares.mean() > MOST_ON_AVERAGE or (shares - 2 * errors).max() > MOST_IN_ONE_CLASS:
            return False
    return True


def _in_common(edges: Tensor, changes: Tensor, origins: Tensor) -> Tensor:
    """The mean product of the changes of two images of different origins, and its standard error.

    The unit is the mean squared distance between two of the images.
    """
    products = (changes @ changes.T)[origins[:, None] != origins]
    error = (2 * products.square().sum()).sqrt() / len(products)
    return torch.stack([products.mean(), error]) / (2 * edges.var(dim=0).sum()).clamp(min=1e-9)


def _edges(images: Tensor) -> Tensor:
    """A few images at a time, which then stay in the processor's cache."""
    return torch.cat([_edges_of(some) for some in images.split(32)])


def _edges_of(images: Tensor) -> Tensor:
    """(N, C, H, W) → (N, F): how strong the edges of each direction are.

    For each cell of a grid, dark on light is the same as light on dark. For the whole image it is
    not, which tells where a small thing points, wherever it lies.
    """
    grey = images.mean(dim=1, keepdim=True)
    down = F.avg_pool2d(grey.diff(dim=2), (1, 2), stride=1)
    across = F.avg_pool2d(grey.diff(dim=3), (2, 1), stride=1)
    angles = torch.arange(DIRECTIONS)[:, None, None] * 2 * torch.pi / DIRECTIONS
    along = (across * angles.cos() + down * angles.sin()).relu()
    strengths = along**3 / (across.square() + down.square() + 1e-7)
    strengths = strengths / (strengths.mean(dim=(1, 2, 3), keepdim=True) + 1e-7)
    in_cells = F.adaptive_avg_pool2d(torch.add(*strengths.chunk(2, dim=1)), CELLS).flatten(1)
    return torch.cat([in_cells, strengths.mean(dim=(2, 3))], dim=1).sqrt()
