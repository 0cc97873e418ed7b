"""DomainBed's augmentation of training images."""

import torch
from torch import Tensor
from torchvision.transforms import v2

from mbdg_repro.data.channels import from_rgb, to_rgb


def domainbed_augmentation(images: Tensor) -> Tensor:
    """(N, C, H, W) in [0, 1]: a crop, a flip, a colour jitter and sometimes grey."""
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(images.shape[-2:], scale=(0.7, 1.0)),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.3, 0.3, 0.3, 0.3),
            v2.RandomGrayscale(0.1),
        ]
    )
    # Given a batch, torchvision would use one draw for all of it.
    augmented = torch.stack([transform(image) for image in to_rgb(images)])
    return from_rgb(augmented.clamp(0, 1), images.shape[1])
