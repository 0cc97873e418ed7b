"""Featurizers by name: our small networks, timm's, the Hub's, a folder's, or the user's own."""

import copy
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.networks.classifiers import LAYOUTS, Backbone, ConvNet, Featurizer, probe
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.registry import OWN
from mbdg_repro.experiments.backbones.sources import folder_of
from mbdg_repro.experiments.backbones.timm_models import Pretrained, TimmNetwork, weights_on_disk
from mbdg_repro.experiments.plugins import note_code
from mbdg_repro.experiments.spec import FOLDER, RunSpec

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
    return _hub().describe(spec) if kind_of(spec.backbone) == "hub" else None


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
    if spec.crop < 1:
        featurizer.register_forward_pre_hook(lambda _, inputs: centre_of(inputs[0], spec.crop))
    return featurizer


def _network_of(
    spec: RunSpec, extra: int, own: nn.Module | None, architecture: Mapping[str, Any] | None
) -> nn.Module:
    kind = kind_of(spec.backbone)
    if kind == "timm":
        pixels = spec.cropped_pixels
        return TimmNetwork(spec.backbone, extra, spec.frozen_stages, pixels, spec.dropped_stages)
    if kind == "hub":
        return _hub().HubNetwork(spec, architecture or _hub().describe(spec))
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
        _hub().describe(spec)
    elif spec.backbone_weights == "pretrained":
        TimmNetwork(spec.backbone).load_pretrained()


def weights_revision(spec: RunSpec) -> str | None:
    """The Hub's commit that the weights are from, once they are fetched. It names their folder."""
    if spec.backbone_weights != "pretrained" or spec.backbone_folder is not None:
        return None
    folder = folder_of(spec) if kind_of(spec.backbone) == "hub" else weights_on_disk(spec.backbone)
    return None if folder is None else folder.name


def own_features(spec: RunSpec, networks: nn.Module) -> list[float] | None:
    """Some features that the user's own backbone gives for fixed images, if the run has one."""
    backbones = [module for module in networks.modules() if isinstance(module, Backbone)]
    if not (backbones and spec.backbone.startswith(OWN)):
        return None
    network = copy.deepcopy(backbones[0].network).cpu()
    with seeded("probe"):
        features = probe(network, *backbones[0].shape).flatten()
    return features[:: max(1, len(features) // 16)].tolist()


def load_pretrained(networks: nn.Module) -> None:
    """Load the pretrained weights of every backbone by name that `networks` holds."""
    for module in networks.modules():
        if isinstance(module, Pretrained):
            module.load_pretrained()


def centre_of(images: Tensor, share: float) -> Tensor:
    """The central crop of square images."""
    side = max(1, round(images.shape[2] * share))
    start = (images.shape[2] - side) // 2
    return images[:, :, start : start + side, start : start + side]


def _hub() -> ModuleType:
    from mbdg_repro.applied.foundation import hub

    return hub
