"""Featurizers for real images: timm's models by name, or the user's own module."""

import copy
from difflib import get_close_matches
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from mbdg_repro.data.benchmark import to_rgb
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.networks.classifiers import ConvNet, Featurizer
from mbdg_repro.seeding import stream
from mbdg_repro.spec import OWN, RunSpec


def featurizer_for(spec: RunSpec, channels: int, extra: int, own: nn.Module | None) -> Featurizer:
    """The one that `spec` names, for images with `extra` channels after their colours."""
    if spec.backbone == "convnet":
        return ConvNet(channels + extra, int(spec.hyperparameters["width"] or 0), spec.dropout)
    if not spec.backbone.startswith(OWN):
        network: nn.Module = TimmNetwork(spec.backbone, extra, spec.frozen_stages)
    elif own is not None:
        network = copy.deepcopy(own)
    else:
        raise InputError(
            f"{spec.key} has your own backbone ({spec.backbone}), whose code is not stored. "
            "In Python, hand the module to fit(..., backbone=) or open_run(..., backbone=)."
        )
    return Backbone(network, (channels + extra, spec.pixels), spec.freeze_batch_norm, spec.dropout)


class Backbone(Featurizer):
    """(N, C, H, W) in [0, 1] → (N, size). A network that returns maps has them averaged."""

    def __init__(
        self,
        network: nn.Module,
        shape: tuple[int, int],
        freeze_batch_norm: bool,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.network = network
        self.dropout = nn.Dropout(dropout)
        self.freeze_batch_norm = freeze_batch_norm
        self.size = probe(network, *shape).shape[1]
        self.train()

    def features(self, images: Tensor) -> Tensor:
        features = self.network(images)
        return self.dropout(features if features.ndim == 2 else features.mean(dim=(2, 3)))

    def train(self, mode: bool = True) -> Self:
        """Frozen BatchNorm keeps its statistics. Its scale and shift are still trained."""
        super().train(mode)
        for layer in self.modules():
            if self.freeze_batch_norm and isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
        return self


class TimmNetwork(nn.Module):
    """A timm model without its head, behind the normalisation that its weights expect.

    The last `extra_channels` of its input are no colours, and pass as they are.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, extra_channels: int = 0, frozen_stages: int = 0) -> None:
        super().__init__()
        self.name, self.extra_channels = name, extra_channels
        self.model = self._create(pretrained=False)
        configuration = self.model.pretrained_cfg
        self.register_buffer("mean", torch.tensor(configuration["mean"]).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(configuration["std"]).view(-1, 1, 1))
        if frozen_stages:
            self._freeze(frozen_stages)

    def forward(self, images: Tensor) -> Tensor:
        colours = images.shape[1] - self.extra_channels
        inputs = (to_rgb(images[:, :colours]) - self.mean) / self.deviation
        if self.extra_channels:
            inputs = torch.cat([inputs, images[:, colours:]], dim=1)
        return self.model(inputs)

    def _create(self, pretrained: bool) -> Any:
        import timm  # It takes a second to import, and the digit benchmarks do without it.

        channels = 3 + self.extra_channels
        return timm.create_model(self.name, pretrained, num_classes=0, in_chans=channels)

    def _freeze(self, count: int) -> None:
        from timm.models import group_parameters

        try:
            stages = group_parameters(self.model, self.model.group_matcher(coarse=True))
        except (AttributeError, AssertionError):  # How timm's models say that they lack this.
            raise InputError(f"timm names no stages of {self.name}. Set frozen_stages=0.") from None
        if count > len(stages):
            raise InputError(f"{self.name} has {len(stages)} stages. Lower frozen_stages={count}.")
        for stage in sorted(stages)[:count]:
            for name in stages[stage]:
                self.model.get_parameter(name).requires_grad_(False)

    def load_pretrained(self) -> None:
        try:
            weights = self._create(pretrained=True).state_dict()
        except Exception as error:  # The hub's client, timm and safetensors each have their own.
            raise InputError(
                f"Cannot load the pretrained weights of {self.name}: {str(error).rstrip('.')}. "
                "They are fetched once from the Hugging Face Hub and kept under HF_HOME. To start "
                "from random weights on purpose, set backbone_weights=random."
            ) from None
        self.model.load_state_dict(weights)


def require_timm_model(name: str) -> None:
    import timm

    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        close = get_close_matches(architecture, timm.list_models(), n=3)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise InputError(f"Unknown backbone {name!r}.{hint} Give convnet, or a name from timm.")
    if tag:
        require_choice("backbone", name, timm.list_pretrained(f"{architecture}.*"))


@cache
def require_stages(name: str, frozen_stages: int) -> None:
    """Only a built model knows its stages. Building one leaves the caller's draws as they were."""
    if frozen_stages:
        with torch.random.fork_rng(devices=[]):
            TimmNetwork(name, frozen_stages=frozen_stages)


def probe(network: nn.Module, channels: int, pixels: int) -> Tensor:
    """The features of two fixed images, or an error that says why `network` cannot serve."""
    images = probe_images(channels, pixels)
    try:
        with torch.no_grad():
            features = network.eval()(images)
    except Exception as error:  # The user's module may raise anything.
        raise InputError(
            f"The backbone fails on images of shape {tuple(images.shape)}: {error}. "
            "If it needs another size, set pixels."
        ) from error
    if not isinstance(features, Tensor) or features.ndim not in (2, 4) or len(features) != 2:
        got = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise InputError(
            f"For 2 images the backbone must return (2, F) or (2, F, h, w), not {got}."
        )
    return features


def probe_images(channels: int, pixels: int) -> Tensor:
    return torch.rand(2, channels, pixels, pixels, generator=stream("probe"))
