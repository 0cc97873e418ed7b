"""The folder that a manifest's paths start from. Lists are often kept beside their images.

It is the manifest's own, or else the one above it, or one up to two levels below that. Two folders
that fit are an error.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from mbdg_repro.applied.images.layouts.sheets import is_image_name
from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.files import find_files
from mbdg_repro.experiments.datasets.table import locate, tidy

log = logging.getLogger(__name__)

PATHS_TRIED, SHARE_FOUND = 20, 0.8
USUAL_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".JPG", ".JPEG")
LEVELS_BESIDE = 2


def starting_folder(paths: pd.Series, file: Path) -> Path:
    """The manifest's own, unless none of its files lies in or below that."""
    named = [path for path in paths if path]
    tried = named[:: max(1, len(named) // PATHS_TRIED)]
    if not tried or _count_in(file.parent, tried) or _any_below(file.parent, named):
        return file.parent
    fitting = {
        folder.resolve()
        for folder in _folders_from(file.parent.resolve().parent, LEVELS_BESIDE)
        if _count_in(folder, tried) >= SHARE_FOUND * len(tried)
    }
    if len(fitting) == 1:
        return fitting.pop()
    remedy = "Put it, or a link to it, in the folder that its paths start from."
    if fitting:
        places = " or ".join(map(str, sorted(fitting)[:3]))
        raise InputError(f"The paths of {file} may start from {places}. {remedy}")
    log.warning("No image of %s lies in, below or beside its folder. %s", file, remedy)
    return file.parent


def _count_in(folder: Path, paths: Sequence[str]) -> int:
    count = 0
    for path in paths:
        suffixes = ("",) if is_image_name(path) else ("", *USUAL_SUFFIXES)
        count += any(os.path.isfile(locate(folder, path + end)) for end in suffixes)  # noqa: PTH113
    return count


def _any_below(folder: Path, paths: Sequence[str]) -> bool:
    """By the files' names, with or without their suffixes."""
    names = {tidy(parts[-1]) for parts in find_files(folder).images}
    names |= {name.rpartition(".")[0] for name in names}
    return any(tidy(path.rpartition("/")[2]) in names for path in paths)


def _folders_from(top: Path, levels: int) -> Iterator[Path]:
    yield top
    with suppress(OSError):  # The manifest's neighbours may be anybody's.
        for folder in sorted(top.glob("[!.]*/")) if levels else ():
            yield from _folders_from(folder, levels - 1)
