"""Image models from the Hugging Face Hub or a local folder, in transformers' format or timm's.

No code is taken from either place. Only architectures that those two libraries know will load.
"""

import hashlib
import inspect
import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mbdg_repro.data.benchmark import to_rgb
from mbdg_repro.errors import InputError, weights_not_loaded
from mbdg_repro.networks import timm_models
from mbdg_repro.spec import FOLDER, RunSpec

CONFIGURATION, PREPROCESSING, WEIGHTS = "config.json", "preprocessor_config.json", "*.safetensors"
FILES = (CONFIGURATION, PREPROCESSING, WEIGHTS, f"{WEIGHTS}.index.json")
NO_PART_OF_THE_BACKBONE = ("id2label", "label2id", "_name_or_path", "auto_map")


def locate(given: str) -> dict[str, str]:
    """The fields of a spec for the backbone `given`. A folder is named by what it holds."""
    path = Path(given).expanduser()
    if (path / CONFIGURATION).is_file():
        path = path.resolve()
        return {"backbone": _name_of(path), "backbone_folder": str(path)}
    if ("/" in given and path.exists()) or not re.fullmatch(r"[^/]*|\w[\w.-]*/[\w.-]+", given):
        raise InputError(
            f"There is no {path / CONFIGURATION}. Give a model's folder, as transformers' "
            "save_pretrained writes it, or a Hugging Face id such as facebook/dinov2-small."
        )
    return {"backbone": given.removeprefix("timm/")}


def _name_of(folder: Path) -> str:
    files = sorted(file for pattern in FILES for file in folder.glob(pattern))
    digests = "".join(_digest(file, file.stat().st_mtime_ns) for file in files)
    return f"{FOLDER}{hashlib.sha256(digests.encode()).hexdigest()[:12]}"


@cache
def _digest(file: Path, changed_at: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def folder_of(spec: RunSpec) -> Path:
    """The user's folder, or the Hub's copy under HF_HOME."""
    if spec.backbone_folder is None:
        return _download(spec.backbone)
    if _name_of(folder := Path(spec.backbone_folder)) != spec.backbone:
        raise InputError(f"{folder} has changed or moved since the run was planned. Plan it again.")
    return folder


@cache
def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(FILES)))
    except Exception as error:  # The client's errors have no common base.
        raise InputError(
            f"Cannot fetch {name} from the Hugging Face Hub: {str(error).strip().rstrip('.')}. "
            "Check the id, or give the path of a folder that holds the model."
        ) from None


def describe(spec: RunSpec) -> dict[str, Any]:
    """The model's configuration, and the normalisation that its weights expect."""
    folder = folder_of(spec)
    try:
        config = json.loads((folder / CONFIGURATION).read_bytes())
        if "pretrained_cfg" in config:
            given = config["pretrained_cfg"]
            return {"timm": config["architecture"], "mean": given["mean"], "std": given["std"]}
        given = json.loads((folder / PREPROCESSING).read_bytes())
        config = {name: v for name, v in config.items() if name not in NO_PART_OF_THE_BACKBONE}
        if not given.get("do_normalize", True):
            return {"transformers": config, "mean": 0.0, "std": 1.0}
        return {"transformers": config, "mean": given["image_mean"], "std": given["image_std"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{spec.backbone_folder or spec.backbone} needs a {CONFIGURATION}, and a "
            f"{PREPROCESSING} with image_mean and image_std ({type(error).__name__}: {error}). "
            "Choose an image model, and save its image processor beside it."
        ) from None


class HubNetwork(nn.Module):
    """A transformer gives its first token beside the mean of its patches. Others give maps."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, spec: RunSpec, architecture: Mapping[str, Any]) -> None:
        super().__init__()
        self.spec, self.timm_name = spec, architecture.get("timm")
        for name, key in {"mean": "mean", "deviation": "std"}.items():
            self.register_buffer(name, torch.tensor(architecture[key]).float().view(-1, 1, 1))
        if self.timm_name:
            self.model = timm_models.create(self.timm_name, False, spec.pixels)
            return
        from transformers import AutoConfig, AutoModel  # It takes seconds to import.

        try:
            config = AutoConfig.for_model(**architecture["transformers"])
            vision = getattr(config, "vision_config", config)  # As in CLIP.
            self.model = AutoModel.from_config(vision, dtype=torch.float32)
        except (ValueError, TypeError) as error:
            reason = str(error).partition(". ")[0]
            raise InputError(f"transformers cannot build {spec.backbone}: {reason}.") from None
        takes = inspect.signature(self.model.forward).parameters
        self.options = {name: True for name in ["interpolate_pos_encoding"] if name in takes}

    def forward(self, images: Tensor) -> Tensor:
        inputs = (to_rgb(images) - self.mean) / self.deviation
        if self.timm_name:
            return self.model(inputs)
        hidden = self.model(pixel_values=inputs, **self.options).last_hidden_state
        if hidden.ndim == 4:
            return hidden
        first_patch = 1 + getattr(self.model.config, "num_register_tokens", 0)
        return torch.cat([hidden[:, 0], hidden[:, first_patch:].mean(dim=1)], dim=1)

    def load_pretrained(self) -> None:
        folder = folder_of(self.spec)
        try:
            loaded = self._of_timm(folder) if self.timm_name else self._of_transformers(folder)
        except Exception as error:  # transformers, timm and safetensors each have their own.
            raise weights_not_loaded(
                self.spec.backbone_folder or self.spec.backbone, error
            ) from None
        self.model.load_state_dict(loaded.state_dict())

    def _of_timm(self, folder: Path) -> nn.Module:
        source = {"file": str(folder / "model.safetensors"), "custom_load": False}
        name, pixels = str(self.timm_name), self.spec.pixels
        return timm_models.create(name, True, pixels, pretrained_cfg_overlay=source)

    def _of_transformers(self, folder: Path) -> nn.Module:
        """transformers leaves a missing weight random, and only logs it."""
        loaded, report = type(self.model).from_pretrained(
            folder, config=self.model.config, use_safetensors=True, output_loading_info=True
        )
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise ValueError(f"its files lack {missing[0]} and {len(missing) - 1} more")
        return loaded
