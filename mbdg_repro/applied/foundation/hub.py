"""Image models from the Hugging Face Hub or a local folder, in transformers' format or timm's.

No code is taken from either place. A model's *architecture* is all that builds it again without
its files, and a run's record keeps that.
"""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.tensors import to_rgb
from mbdg_repro.experiments.backbones import timm_models
from mbdg_repro.experiments.backbones.sources import CONFIGURATION, WEIGHTS, folder_of, is_of_timm
from mbdg_repro.experiments.failures import weights_not_loaded
from mbdg_repro.experiments.spec import RunSpec

WITH_A_CLASS_TOKEN = (
    *("vit", "vit_mae", "vit_msn", "deit"),
    *("dinov2", "dinov2_with_registers", "dinov3_vit", "clip"),
)
"""Their features are that token, beside the mean of the patches' tokens."""
POOLED = (
    *("swin", "swinv2", "siglip", "beit"),
    *("resnet", "regnet", "bit", "convnext", "convnextv2", "efficientnet"),
    *("mobilenet_v1", "mobilenet_v2", "mobilevit", "mobilevitv2"),
)
"""Their features are transformers' `pooler_output`, which their own heads read."""
NO_PART_OF_THE_BACKBONE = ("id2label", "label2id", "_name_or_path", "auto_map")


def describe(spec: RunSpec) -> dict[str, Any]:
    folder = folder_of(spec)
    name = spec.backbone_folder or spec.backbone
    try:
        return (
            _describe_timm(folder) if is_of_timm(folder) else _describe_transformers(folder, name)
        )
    except InputError:
        raise
    except Exception as error:  # transformers reports a wrong file in many ways.
        cause = str(error).strip().partition(". ")[0]
        raise InputError(
            f"{name} needs a {CONFIGURATION}, and an image processor with image_mean and image_std "
            f"({type(error).__name__}: {cause}). Choose an image model, and save its image "
            "processor beside it."
        ) from None


def _describe_timm(folder: Path) -> dict[str, Any]:
    """The model's description, as timm's loader reads it. timm saves the pooling apart."""
    config = json.loads((folder / CONFIGURATION).read_bytes())
    usual = config.get("pretrained_cfg", config)
    options = dict(config.get("model_args") or {})
    if config.get("global_pool"):
        options.setdefault("global_pool", config["global_pool"])
    options.pop("num_classes", None)
    return {"timm": config["architecture"], "options": options, "order": [0, 1, 2]} | {
        name: usual[name] for name in ("mean", "std")
    }


def _describe_transformers(folder: Path, name: str) -> dict[str, Any]:
    from transformers import AutoConfig, AutoImageProcessor  # It takes seconds to import.

    kind = json.loads((folder / CONFIGURATION).read_bytes())["model_type"]
    family = kind.removesuffix("_vision_model")
    if family not in WITH_A_CLASS_TOKEN + POOLED:
        raise InputError(
            f"{name} is a {kind} model, whose features we cannot read as its makers do. Choose one "
            f"of {', '.join(sorted(WITH_A_CLASS_TOKEN + POOLED))}, or a model of timm. In Python, "
            "fit also takes any module."
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = getattr(config, "vision_config", config)  # As in CLIP.
    if family == "vit_mae":
        config.mask_ratio = 0.0  # It would hide three quarters of each image.
    fields = json.loads(config.to_json_string(use_diff=False))
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    return {
        "transformers": {n: v for n, v in fields.items() if n not in NO_PART_OF_THE_BACKBONE},
        "pooled": family in POOLED,
        "other_tokens": 1 if family == "deit" else getattr(config, "num_register_tokens", 0),
        **_normalisation(processor, name),
    }


def _normalisation(processor: Any, name: str) -> dict[str, Any]:
    """What the processor does to colours, found by giving it some. Its settings do not all say."""

    def processed(colour: tuple[int, int, int]) -> Any:
        image = Image.new("RGB", (64, 64), colour)
        pixels = processor(images=image, return_tensors="pt")["pixel_values"][0].double().numpy()
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]

    black = processed((0, 0, 0))
    white = processed((255, 255, 255))
    colour = (204, 102, 51)
    std = 1 / (white - black)
    mean = -black * std
    shares = 255 * (processed(colour) * std + mean)
    for order in ([0, 1, 2], [2, 1, 0]):
        if np.allclose(shares, np.take(colour, order), atol=0.1):
            return {"mean": mean.round(6).tolist(), "std": std.round(6).tolist(), "order": order}
    raise InputError(f"The image processor of {name} does more than scale and shift each channel.")


class HubNetwork(timm_models.Pretrained):
    """(N, C, H, W) in [0, 1] → features, or maps of them."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, spec: RunSpec, architecture: Mapping[str, Any]) -> None:
        super().__init__()
        self.spec = spec
        self.architecture = architecture
        for name, key in {"mean": "mean", "deviation": "std"}.items():
            self.register_buffer(name, torch.tensor(architecture[key]).float().view(-1, 1, 1))
        if "timm" in architecture:
            self.model = self._timm_model(pretrained=False)
            timm_models.freeze_stages(self.model, architecture["timm"], spec.frozen_stages)
        else:
            self.model = self._transformers_model()
        self.takes = set(inspect.signature(self.model.forward).parameters)

    def forward(self, images: Tensor) -> Tensor:
        colours = to_rgb(images)
        if self.architecture["order"] == [2, 1, 0]:
            colours = colours.flip(1)
        inputs = (colours - self.mean) / self.deviation
        if "timm" in self.architecture:
            return self.model(inputs)
        output = self.model(pixel_values=inputs, **self._options(inputs))
        if self.architecture["pooled"]:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden
        first_patch = 1 + self.architecture["other_tokens"]
        return torch.cat([hidden[:, 0], hidden[:, first_patch:].mean(dim=1)], dim=1)

    def _options(self, inputs: Tensor) -> dict[str, Any]:
        options: dict[str, Any] = {"interpolate_pos_encoding": True}
        if "noise" in self.takes:  # By which ViT-MAE would shuffle its patches.
            patches = (inputs.shape[-1] // self.model.config.patch_size) ** 2
            order = torch.arange(patches, device=inputs.device, dtype=inputs.dtype)
            options["noise"] = order.expand(inputs.shape[0], -1)
        return {name: value for name, value in options.items() if name in self.takes}

    def load_pretrained(self) -> None:
        folder = folder_of(self.spec)
        try:
            if "timm" in self.architecture:
                loaded = timm_models.from_file(self._timm_model, folder / WEIGHTS)
            else:
                loaded = self._pretrained_transformers_model(folder)
        except Exception as error:  # transformers, timm and safetensors each have their own.
            name = self.spec.backbone_folder or self.spec.backbone
            raise weights_not_loaded(name, error) from None
        self.model.load_state_dict(loaded.state_dict())

    def _timm_model(self, pretrained: bool = True, **source: Any) -> Any:
        name = self.architecture["timm"]
        options = self.architecture["options"] | source
        model = timm_models.create(name, pretrained, self.spec.cropped_pixels, **options)
        timm_models.drop_stages(model, name, self.spec.dropped_stages)
        return model

    def _transformers_model(self) -> Any:
        from transformers import AutoConfig, AutoModel

        try:
            config = AutoConfig.for_model(**self.architecture["transformers"])
            vision = getattr(config, "vision_config", config)
            return AutoModel.from_config(vision, dtype=torch.float32)
        except (ValueError, TypeError) as error:
            reason = str(error).partition(". ")[0]
            raise InputError(f"transformers cannot build {self.spec.backbone}: {reason}.") from None

    def _pretrained_transformers_model(self, folder: Path) -> nn.Module:
        """transformers leaves a missing weight random, and only logs it."""
        loaded, report = type(self.model).from_pretrained(
            folder, config=self.model.config, use_safetensors=True, output_loading_info=True
        )
        # Only pre-training masks patches, so a model with a head may have been saved without that.
        missing = sorted(name for name in report["missing_keys"] if "mask_token" not in name)
        if not self.architecture["pooled"]:
            missing = [name for name in missing if "pooler" not in name]
        if missing:
            raise ValueError(f"its files lack {missing[0]} and {len(missing) - 1} more")
        return loaded
