"""Finding the images below a folder, and the files that may be images and cannot be used."""

import mimetypes
import os
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.decoding import SUFFIXES, open_image
from mbdg_repro.experiments.datasets.table import tidy

CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
METADATA = ("metadata.csv", "metadata.jsonl", "_classes.csv")
UNREAD = frozenset(
    f".{suffix}"
    for kind in (
        "dcm dicom nii nrrd mha svs ndpi czi nd2 lif",
        "raw dng cr2 cr3 nef arw orf raf rw2",
        "svg exr hdr jxl jxr pam npy",
    )
    for suffix in kind.split()
)
"""Medical, microscope, camera and other formats that Pillow does not know."""
TYPES = mimetypes.MimeTypes().types_map[True]
"""Python's own table, which is the same on every machine."""

Parts = tuple[str, ...]


@dataclass
class Found:
    images: list[Parts] = field(default_factory=list)
    metadata: list[Parts] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)
    """By path: the reason."""


def find_files(folder: Path) -> Found:
    """In order. Links are followed, but not in circles."""
    found = Found()
    _walk(folder, (), (), found)
    return found


def _walk(folder: Path, above: Parts, visited: Parts, found: Found) -> None:
    real = os.path.realpath(folder)
    if real in visited:
        return
    try:
        with os.scandir(folder) as listed:
            entries = sorted(listed, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in CLUTTER:
            continue
        path = folder / entry.name
        parts = (*above, entry.name)
        if os.path.isdir(entry):  # noqa: PTH112  (entry.is_dir raises on a link to itself)
            _walk(path, parts, (*visited, real), found)
        elif path.suffix.lower() in SUFFIXES:
            found.images.append(parts)
        else:
            reason = _reason_to_report(path)
            if reason:
                found.passed_over[tidy("/".join(parts))] = reason
            elif entry.name in METADATA:
                found.metadata.append(parts)


def _reason_to_report(path: Path) -> str | None:
    suffix = path.suffix.lower()
    kind = TYPES.get(suffix, "")
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a link to itself)
        if kind and not suffix[1:].isdecimal() and len(suffix) > 2:
            return "a link that leads nowhere"
        raise InputError(f"The link {path} leads nowhere. Repair it or remove it.")
    known = suffix in Image.registered_extensions() and not kind.startswith(("app", "video"))
    if suffix in UNREAD or kind.startswith("image/") or known or path.name.endswith(".nii.gz"):
        return f"{suffix} is not a format that can be read: convert it to PNG"
    if kind.startswith("text/") or not path.is_file():
        return None
    try:
        with open_image(path):
            pass
    except Exception:  # Pillow rejects other files with many kinds of exception.
        return None
    return "an image without an image's suffix: rename it"
