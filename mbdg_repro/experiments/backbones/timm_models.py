"""timm's models, by name."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.tensors import to_rgb
from mbdg_repro.experiments.backbones.sources import WEIGHTS, on_disk
from mbdg_repro.experiments.failures import weights_not_loaded


class Pretrained(nn.Module):
    """A network whose makers publish its weights."""

    def load_pretrained(self) -> None:
        raise NotImplementedError


class TimmNetwork(Pretrained):
    """A timm model without its head, behind the normalisation that its weights expect.

    The last `extra_channels` of its input are no colours, and pass as they are.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        name: str,
        extra_channels: int = 0,
        frozen_stages: int = 0,
        pixels: int | None = None,
        dropped_stages: int = 0,
    ) -> None:
        super().__init__()
        self.name = name
        self.extra_channels = extra_channels
        self.pixels = pixels
        self.dropped_stages = dropped_stages
        self.model = self._create(pretrained=False)
        configuration = self.model.pretrained_cfg
        self.register_buffer("mean", torch.tensor(configuration["mean"]).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(configuration["std"]).view(-1, 1, 1))
        freeze_stages(self.model, name, frozen_stages)

    def forward(self, images: Tensor) -> Tensor:
        colours = images.shape[1] - self.extra_channels
        inputs = (to_rgb(images[:, :colours]) - self.mean) / self.deviation
        if self.extra_channels:
            inputs = torch.cat([inputs, images[:, colours:]], dim=1)
        return self.model(inputs)

    def _create(self, pretrained: bool, **options: Any) -> Any:
        channels = 3 + self.extra_channels
        model = create(self.name, pretrained, self.pixels, in_chans=channels, **options)
        drop_stages(model, self.name, self.dropped_stages)
        return model

    def load_pretrained(self) -> None:
        options = {}
        folder = weights_on_disk(self.name)
        if folder is not None:
            source = {"file": str(folder / WEIGHTS), "custom_load": False}
            options["pretrained_cfg_overlay"] = source
        try:
            weights = self._create(pretrained=True, **options).state_dict()
        except Exception as error:  # The hub's client, timm and safetensors each have their own.
            raise weights_not_loaded(self.name, error) from None
        self.model.load_state_dict(weights)


def drop_stages(model: Any, name: str, count: int) -> None:
    if not count:
        return
    try:
        model.prune_intermediate_layers([-1 - count], prune_norm=True)
    except (AttributeError, AssertionError):  # How timm's models say that they cannot.
        raise InputError(
            f"timm cannot drop {count} stages of {name}. Lower dropped_stages."
        ) from None


def freeze_stages(model: Any, name: str, count: int) -> None:
    from timm.models import group_parameters

    if not count:
        return
    try:
        stages = group_parameters(model, model.group_matcher(coarse=True))
    except (AttributeError, AssertionError):  # How timm's models say that they lack this.
        raise InputError(f"timm names no stages of {name}. Set frozen_stages=0.") from None
    if count > len(stages):
        raise InputError(f"{name} has {len(stages)} stages. Lower frozen_stages={count}.")
    for stage in sorted(stages)[:count]:
        for weight in stages[stage]:
            model.get_parameter(weight).requires_grad_(False)


def from_file(build: Callable[..., Any], file: Path) -> Any:
    """The model that `build` creates, with every one of its weights from `file`.

    timm translates a file's keys, loads those that fit, and tells nobody of the rest. So the
    result of its loading is taken from torch. Raises `ValueError` if the file is another model's.
    """
    results = []
    load = nn.Module.load_state_dict

    def noting(*arguments: Any, **options: Any) -> Any:
        results.append(load(*arguments, **options))
        return results[-1]

    # Told of some classes, timm leaves out any head, even for a model that is published with none.
    source = {"file": str(file), "custom_load": False, "num_classes": 1}
    with patch.object(nn.Module, "load_state_dict", noting):
        model = build(pretrained_cfg_overlay=source)
    missing, unexpected = results[-1]
    needed = model.state_dict()
    missing = [key for key in missing if key in needed]
    if missing:
        prefixed = [key for key in unexpected if key.endswith(f".{missing[0]}")]
        hint = f". They have {prefixed[0]}: save them without that prefix" if prefixed else ""
        raise ValueError(f"its files lack {missing[0]} and {len(missing) - 1} more{hint}")
    kinds = set(map(_without_numbers, needed))
    surplus = [key for key in unexpected if _without_numbers(key) in kinds]
    if surplus:
        raise ValueError(f"its files are of a deeper model than it names, with {surplus[0]}")
    return model


def _without_numbers(key: str) -> str:
    return re.sub(r"\.\d+(?=\.)", "", key)


def weights_on_disk(name: str) -> Path | None:
    """The folder in the Hub's cache that timm has fetched the model's weights into."""
    import timm

    usual = timm.get_pretrained_cfg(name)
    return on_disk(usual.hf_hub_id) if usual and usual.hf_hub_id else None


def create(name: str, pretrained: bool, pixels: int | None, **options: Any) -> Any:
    """A timm model without its head. One of a fixed size, such as a ViT, is built for `pixels`."""
    import timm  # It takes a second to import, and the digit benchmarks do without it.

    usual = timm.get_pretrained_cfg(name)
    if not (pixels and usual and usual.fixed_input_size):
        return timm.create_model(name, pretrained, num_classes=0, **options)
    if usual.input_size[-1] != pixels or "img_size" in options:
        options["img_size"] = pixels
    try:
        return timm.create_model(name, pretrained, num_classes=0, **options)
    except (TypeError, AssertionError, ZeroDivisionError):  # How timm's models refuse a size.
        raise InputError(
            f"timm cannot build {name} for {pixels} pixels. Set pixels={usual.input_size[-1]}."
        ) from None


def require_timm_model(name: str) -> None:
    import timm

    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        close = get_close_matches(architecture, timm.list_models(), n=3)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise InputError(
            f"Unknown backbone {name!r}.{hint} Give convnet, compact, a name from timm, a Hugging "
            "Face id such as facebook/dinov2-small, or the path of a model's folder."
        )
    if tag:
        require_choice("backbone", name, timm.list_pretrained(f"{architecture}.*"))


@cache
def require_stages(name: str, frozen: int, dropped: int) -> None:
    """Refuse more stages than the model has. Building it leaves the caller's draws as they were."""
    if frozen or dropped:
        with torch.random.fork_rng(devices=[]):
            TimmNetwork(name, frozen_stages=frozen, dropped_stages=dropped)
