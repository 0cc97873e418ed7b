"""Featurizers by name: our small networks, timm's, the Hub's, a folder's, or the user's own."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from mbdg_repro.applied.foundation.hub import HubNetwork, describe
from mbdg_repro.core.errors import InputError
from mbdg_repro.core.networks.classifiers import LAYOUTS, ConvNet, Featurizer
from mbdg_repro.core.seeding import seeded, stream
from mbdg_repro.experiments.backbones.sources import folder_of
from mbdg_repro.experiments.backbones.timm_models import TimmNetwork, weights_on_disk
from mbdg_repro.experiments.plugins import note_code
from mbdg_repro.experiments.spec import BACKBONE, FOLDER, OWN, RunSpec

Builder = TypeVar("Builder", bound=Callable[[], nn.Module])
REGISTERED: dict[str, Callable[[], nn.Module]] = {}


def register_backbone(name: str) -> Callable[[Builder], Builder]:
    """Decorates a class or a function that gives the module when it is called with no argument."""

    def register(build: Builder) -> Builder:
        if not isinstance(name, str) or name in LAYOUTS or "/" in name or ":" in name:
            raise InputError(f"A backbone cannot be called {name!r}. Give it a plain, new name.")
        REGISTERED[name] = build
        note_code("backbone", name, build)
        return build

    return register


def kind_of(backbone: str) -> Literal["small", "own", "hub", "timm"]:
    """A local folder is laid out as on the Hub, and counts as that."""
    if backbone in LAYOUTS:
        return "small"
    if backbone.startswith(OWN) or backbone in REGISTERED:
        return "own"
    return "hub" if backbone.startswith(FOLDER) or "/" in backbone else "timm"


def architecture_of(spec: RunSpec) -> dict[str, Any] | None:
    """What a record must hold, so that its backbone can be built with no Hub and no folder."""
    builds_one = kind_of(spec.backbone) == "hub" and BACKBONE not in spec.needs
    return describe(spec) if builds_one else None


def featurizer_for(
    spec: RunSpec,
    channels: int,
    extra: int = 0,
    own: nn.Module | None = None,
    architecture: Mapping[str, Any] | None = None,
) -> Featurizer:
    """The one that `spec` names, for images with `extra` channels after their colours."""
    if kind_of(spec.backbone) == "small":
        width = int(spec.hyperparameters["width"] or 0)
        featurizer: Featurizer = ConvNet(channels + extra, width, spec.dropout, spec.backbone)
    else:
        network = _network_of(spec, extra, own, architecture)
        shape = (channels + extra, spec.cropped_pixels)
        featurizer = Backbone(network, shape, spec.freeze_batch_norm, spec.dropout)
    featurizer.crop = spec.crop
    return featurizer


def _network_of(
    spec: RunSpec, extra: int, own: nn.Module | None, architecture: Mapping[str, Any] | None
) -> nn.Module:
    kind = kind_of(spec.backbone)
    if kind == "timm":
        pixels = spec.cropped_pixels
        return TimmNetwork(spec.backbone, extra, spec.frozen_stages, pixels, spec.dropped_stages)
    if kind == "hub":
        return HubNetwork(spec, architecture or describe(spec))
    if spec.backbone in REGISTERED:
        return REGISTERED[spec.backbone]()
    if own is None:
        raise InputError(
            f"{spec.key} has your own backbone ({spec.backbone}), whose code is not stored. "
            "In Python, hand the module to fit(..., backbone=) or open_run(..., backbone=)."
        )
    return copy.deepcopy(own)


def fetch_pretrained(spec: RunSpec) -> None:
    """Bring what the backbone takes from the Hub into the cache."""
    if kind_of(spec.backbone) == "hub":
        describe(spec)
    elif spec.backbone_weights == "pretrained":
        TimmNetwork(spec.backbone).load_pretrained()


def weights_revision(spec: RunSpec) -> str | None:
    """The Hub's commit that the weights are from, once they are fetched. It names their folder."""
    if spec.backbone_weights != "pretrained" or spec.backbone_folder is not None:
        return None
    folder = folder_of(spec) if kind_of(spec.backbone) == "hub" else weights_on_disk(spec.backbone)
    return None if folder is None else folder.name


def own_features(spec: RunSpec, networks: nn.Module) -> list[float] | None:
    """Some that the user's own module gives for fixed images, if the run has such a module."""
    backbones = [module for module in networks.modules() if isinstance(module, Backbone)]
    if not (backbones and spec.backbone.startswith(OWN)):
        return None
    network = copy.deepcopy(backbones[0].network).cpu()
    with seeded("probe"):
        features = probe(network, *backbones[0].shape).flatten()
    return features[:: max(1, len(features) // 16)].tolist()


def load_pretrained(networks: nn.Module) -> None:
    """Into every backbone by name that `networks` holds."""
    for module in networks.modules():
        if isinstance(module, Backbone) and type(module.network) in (TimmNetwork, HubNetwork):
            module.network.load_pretrained()  # type: ignore[operator]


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
        self.shape = shape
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
