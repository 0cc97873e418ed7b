"""Where a backbone's files are: in the user's folder, or in the Hugging Face Hub's cache."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.spec import FOLDER, RunSpec

CONFIGURATION = "config.json"
PROCESSORS = ("preprocessor_config.json", "processor_config.json")
WEIGHTS, SHARDS = "model.safetensors", "model.safetensors.index.json"
FILES = (CONFIGURATION, *PROCESSORS, "*.safetensors", "*.safetensors.index.json")
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")


def locate(text: str) -> dict[str, str]:
    """The fields of a spec for the backbone `text`. A folder is named by what it holds."""
    name = re.sub(r"^(hf[-_]hub|local-dir):", "", text)
    path = Path(name).expanduser()
    if (path / CONFIGURATION).is_file():
        path = path.resolve()
        return {"backbone": _name_of(path), "backbone_folder": str(path)}
    if "/" not in name:
        return {"backbone": f"timm/{name}" if "@" in name else name}
    if path.exists() or not HUB_ID.fullmatch(name):
        raise InputError(
            f"There is no {path / CONFIGURATION}. Give a model's folder, as transformers' "
            "save_pretrained writes it, or a Hugging Face id such as facebook/dinov2-small."
        )
    return {"backbone": name if "@" in name else name.removeprefix("timm/")}


def timm_name(backbone: str, backbone_folder: str | None = None) -> str | None:
    """ARCHITECTURE or ARCHITECTURE.TAG, for one of timm's as a folder or as an id at a revision."""
    if backbone_folder is None:
        repository = backbone.partition("@")[0]
        return repository.removeprefix("timm/") if repository.startswith("timm/") else None
    config = _configuration(Path(backbone_folder))
    if "architecture" not in config:
        return None
    tag = config.get("pretrained_cfg", {}).get("tag")
    return f"{config['architecture']}.{tag}" if tag else config["architecture"]


def is_the_network(name: str | None, backbone: str, backbone_folder: str | None = None) -> bool:
    """Whether what `locate` found is the backbone `name`, by that name or as a copy of it."""
    if name is None:
        return False
    own = timm_name(backbone, backbone_folder)
    return name == backbone or own in (name, name.partition(".")[0])


def _configuration(folder: Path) -> dict[str, Any]:
    file = folder / CONFIGURATION
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {file}: {error}. Copy the model's folder again.") from None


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
        folder = on_disk(spec.backbone)
        return folder if folder and _is_described(folder) else _download(spec.backbone)
    folder = Path(spec.backbone_folder)
    if _name_of(folder) != spec.backbone:
        raise InputError(f"{folder} has changed or moved since the run was planned. Plan it again.")
    return folder


def is_of_timm(folder: Path) -> bool:
    return "architecture" in _configuration(folder)


def _is_described(folder: Path) -> bool:
    """Another program may have fetched the weights, and not the files beside them."""
    if not (folder / CONFIGURATION).is_file():
        return False
    return is_of_timm(folder) or any((folder / name).is_file() for name in PROCESSORS)


def on_disk(name: str) -> Path | None:
    """The cached copy of ID or ID@REVISION, if it has its weights.

    The Hub is not asked. So runs share their weights when it is down, and after it has moved on.
    """
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = name.partition("@")
    for weights in (WEIGHTS, SHARDS):
        found = try_to_load_from_cache(repository, weights, revision=revision or None)
        if isinstance(found, str) and _has_every_shard(Path(found)):
            return Path(found).parent
    return None


def _has_every_shard(weights: Path) -> bool:
    if weights.name != SHARDS:
        return True
    shards = set(json.loads(weights.read_bytes())["weight_map"].values())
    return all(weights.with_name(shard).is_file() for shard in shards)


@cache
def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        folder = snapshot_download(
            repository, revision=revision or None, allow_patterns=list(FILES)
        )
    except Exception as error:  # The client's errors have no common base.
        raise InputError(
            f"Cannot fetch {name} from the Hugging Face Hub: {str(error).strip().rstrip('.')}. "
            "Check the id, or give the path of a folder that holds the model."
        ) from None
    return Path(folder)
