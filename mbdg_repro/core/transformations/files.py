"""Loading a G by its name, from a file that `save` wrote, or from the MBDG authors' checkpoint."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import safe_open

from ..errors import InputError
from ..seeding import seeded
from .authors import AuthorsG, read_authors_checkpoint
from .base import Chain, Transformation
from .colour import ColourShift, HueTurn
from .fixed import Batched
from .known import Recolouring, Rotation
from .learned import Restyling
from .optics import Blur, Zoom
from .registry import links_of, make_transformation, require_strength
from .saving import SUFFIX, VERSION, checksum
from .style import Style

OF_THE_AUTHORS = (".pt", ".pth")
SAVED = (
    AuthorsG,
    Batched,
    Blur,
    ColourShift,
    HueTurn,
    Recolouring,
    Restyling,
    Rotation,
    Style,
    Zoom,
)
KINDS = {kind.saved_as: kind for kind in SAVED}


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


def _built(description: Mapping[str, Any]) -> Transformation:
    if "links" in description:
        G: Transformation = Chain([_built(link) for link in description["links"]])
    else:
        G = KINDS[description["kind"]].from_sizes(**description["sizes"])
        G.origin = description["origin"]
    G.seen = None if description["seen"] is None else tuple(description["seen"])
    return G
