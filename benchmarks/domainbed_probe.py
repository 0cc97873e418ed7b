"""A child process of speed.py: DomainBed's own training script, from a checkout on PYTHONPATH.

    python benchmarks/domainbed_probe.py PIXELS [DOMAINBED'S OPTIONS]...

Two things that it fixes for image files are changed, so that it trains what the laptop profile
does: the size of 224 pixels, and where ResNet-18's weights come from.
"""

import runpy
import sys
from unittest.mock import MagicMock

import timm
import torchvision
from torch import nn
from torchvision import transforms

WILDS = ("", ".datasets", ".datasets.camelyon17_dataset", ".datasets.fmow_dataset")
"""DomainBed imports these modules of wilds, which neither MNIST nor PACS uses."""


def use_size(pixels: int) -> None:
    resize = transforms.Resize
    crop = transforms.RandomResizedCrop
    transforms.Resize = lambda _: resize((pixels, pixels))
    transforms.RandomResizedCrop = lambda _, **options: crop(pixels, **options)


def use_weights_from_the_hub() -> None:
    """They are torchvision's own, under the same names."""
    untrained = torchvision.models.resnet18

    def pretrained(**_: object) -> nn.Module:
        network = untrained()
        network.load_state_dict(timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict())
        return network

    torchvision.models.resnet18 = pretrained


if __name__ == "__main__":
    for name in WILDS:
        sys.modules[f"wilds{name}"] = MagicMock()
    use_size(int(sys.argv.pop(1)))
    use_weights_from_the_hub()
    runpy.run_module("domainbed.scripts.train", run_name="__main__", alter_sys=True)
