"""A G as one safetensors file, with its sizes and the domains that it saw."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import InputError, RunError
from ..seeding import seeded
from .authors import AuthorsG, read_authors_checkpoint
from .base import Chain, Transformation
from .colour import ColourShift, HueTurn
from .fixed import Batched
from .known import Recolouring, Rotation
from .learned import Restyling
from .optics import Blur, Zoom
from .registry import links_of, make_transformation, require_strength
from .style import Style

SUFFIX = ".safetensors"
OF_THE_AUTHORS = (".pt", ".pth")
VERSION = 1
KINDS: dict[str, type[Transformation]] = {
    "authors": AuthorsG,
    "blur": Blur,
    "chain": Chain,
    "colour": ColourShift,
    "hue": HueTurn,
    "learned": Restyling,
    "recipe": Batched,
    "recolouring": Recolouring,
    "rotation": Rotation,
    "style": Style,
    "zoom": Zoom,
}
"""Files hold these names, so none may change."""


def load_transformation(name: str | os.PathLike[str], strength: float = 1.0) -> Transformation:
    """A fixed G by its name, such as "hue+blur", or a saved one by its path. It is on the CPU.

    A path that ends in .pt or .pth is read as a checkpoint of the MBDG authors.
    """
    if is_a_path(name):
        if strength != 1:
            raise InputError("A saved G keeps the strength that it had. Leave out strength.")
        return read(Path(name).expanduser())
    for link, kind in links_of(str(name)).items():
        if not isinstance(kind.definition, Transformation):
            raise InputError(
                f"The {link} G depends on the data. Give the path of a saved one, or take it from "
                "learn_transformation or from a run's transformation()."
            )
    require_strength(str(name), strength)
    return make_transformation(str(name), strength)


def is_a_path(name: object) -> bool:
    if isinstance(name, str):
        return name.lower().endswith((SUFFIX, *OF_THE_AUTHORS)) or os.sep in name
    return isinstance(name, os.PathLike)


def save(G: Transformation, path: Path) -> None:
    if path.suffix.lower() != SUFFIX:
        raise InputError(f"A G is saved as safetensors. Give a name that ends in {SUFFIX}.")
    about = {"format": VERSION, "sha256": checksum(G), "G": _description(G)}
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


def read(path: Path) -> Transformation:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the path of a saved G, or a G's name.")
    is_theirs = path.suffix.lower() in OF_THE_AUTHORS
    try:
        with seeded("G"):  # Building its networks leaves the caller's draws as they were.
            return read_authors_checkpoint(path) if is_theirs else _read_ours(path)
    except InputError:
        raise
    except Exception as error:  # torch and safetensors report a wrong file in many ways.
        wanted = "a generator's checkpoint of the MBDG authors" if is_theirs else "a saved G"
        raise InputError(
            f"{path} is not {wanted}, or it is damaged or cannot be read ({type(error).__name__}). "
            "Copy or save it again."
        ) from error


def checksum(G: Transformation) -> str:
    """Of all that its file holds."""
    sha = hashlib.sha256(json.dumps(_description(G), sort_keys=True).encode())
    sha.update(safetensors.torch.save(_weights(G)))
    return sha.hexdigest()


def _read_ours(path: Path) -> Transformation:
    with safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["transformation"])
    if about["format"] > VERSION:
        raise InputError(f"{path} is of a later format. Upgrade mbdg-repro to open it.")
    G = _built(about["G"])
    G.load_state_dict(safetensors.torch.load_file(path))
    if checksum(G) != about["sha256"]:
        raise ValueError("its checksum differs")
    return G


def _weights(G: Transformation) -> dict[str, Tensor]:
    weights = G.state_dict().items()
    return {
        name: tensor.to("cpu", torch.float32, copy=True).contiguous() for name, tensor in weights
    }


def _description(G: Transformation) -> dict[str, Any]:
    kind = next((name for name, ours in KINDS.items() if type(G) is ours), None)
    if kind is None:
        raise InputError(
            "This G is code of your own, which a file cannot hold. Register it under a name in a "
            "plug-in, or hand its function to fit."
        )
    if isinstance(G, Chain):
        return {"kind": kind, "links": [_description(link) for link in G.links], "seen": G.seen}
    return {"kind": kind, "sizes": G.sizes(), "seen": G.seen, "origin": G.origin}


def _built(description: Mapping[str, Any]) -> Transformation:
    if "links" in description:
        G: Transformation = Chain([_built(link) for link in description["links"]])
    else:
        G = KINDS[description["kind"]].from_sizes(**description["sizes"])
        G.origin = description["origin"]
    G.seen = None if description["seen"] is None else tuple(description["seen"])
    return G
