"""The layout and the precision in which a featurizer is fastest."""

import torch

from mbdg_repro.core.networks.classifiers import Featurizer
from mbdg_repro.experiments.backbones.by_name import kind_of
from mbdg_repro.experiments.devices import has_bfloat16
from mbdg_repro.experiments.spec import RunSpec

WIDE = 32
"""Below this width, channels-last slows a ConvNet on a CPU."""


def takes_channels_last(spec: RunSpec, device: torch.device) -> bool:
    kind = kind_of(spec.backbone)
    if kind == "own":  # The user's module may call view on its maps.
        return False
    large = kind != "small" or int(spec.hyperparameters.get("width") or 0) >= WIDE
    return device.type == "cuda" or (device.type == "cpu" and large)


def takes_bfloat16(spec: RunSpec, device: torch.device) -> bool:
    if spec.precision != "auto":
        return spec.precision == "bfloat16"
    return takes_channels_last(spec, device) and has_bfloat16(device)


def speed_up(featurizer: Featurizer, channels_last: bool, bfloat16: bool) -> None:
    featurizer.channels_last = channels_last
    featurizer.in_bfloat16 = bfloat16
    if channels_last:
        featurizer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
