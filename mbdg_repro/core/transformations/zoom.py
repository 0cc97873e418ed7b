"""Our G for sites whose images differ in scale."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tensors import send
from .base import Transformation
from .registry import register_transformation

MOST_ZOOM = 1.3


@register_transformation("zoom", does="zooms in or out about the centre")
class Zoom(Transformation):
    """Zooms about the centre by `MOST_ZOOM` to the power of −e, with e uniform in ±1."""

    def forward(self, images: Tensor, codes: Tensor) -> Tensor:
        factors = MOST_ZOOM ** send(codes, images)[:, None, None]
        matrices = send(torch.eye(2, 3), images) * factors
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        zoomed = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
        return zoomed.clamp(0, 1)

    def draw_codes(self, count: int) -> Tensor:
        return 2 * torch.rand(count) - 1
