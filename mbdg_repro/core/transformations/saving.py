"""Writing a G as one safetensors file, with its sizes and the domains that it saw."""

import hashlib
import json
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..errors import InputError, RunError

SUFFIX = ".safetensors"
VERSION = 1


def save(G: Any, path: Path) -> None:
    if path.suffix.lower() != SUFFIX:
        raise InputError(f"A G is saved as safetensors. Give a name that ends in {SUFFIX}.")
    about = {"format": VERSION, "sha256": checksum(G), "G": G.description()}
    content = safetensors.torch.save(_weights(G), {"transformation": json.dumps(about)})
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error


def checksum(G: Any) -> str:
    """A digest of all that G's file holds."""
    sha = hashlib.sha256(json.dumps(G.description(), sort_keys=True).encode())
    sha.update(safetensors.torch.save(_weights(G)))
    return sha.hexdigest()


def _weights(G: Any) -> dict[str, Tensor]:
    weights = G.state_dict().items()
    return {
        name: tensor.to("cpu", torch.float32, copy=True).contiguous() for name, tensor in weights
    }
