"""A trained classifier on image files."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import torch

from mbdg_repro.algorithms import Algorithm
from mbdg_repro.data.benchmark import from_rgb
from mbdg_repro.data.decoding import DARK, UnreadableImageError, White, read_image, to_square
from mbdg_repro.data.files import find_files
from mbdg_repro.data.images import describe_files
from mbdg_repro.data.listing import tidy
from mbdg_repro.devices import in_precision
from mbdg_repro.errors import InputError
from mbdg_repro.system import PathLike

log = logging.getLogger(__name__)

CHUNK = 32


def predict_files(
    model: Algorithm, paths: Iterable[PathLike], skip_unreadable: bool, white: White
) -> pd.DataFrame:
    files, unreadable, classes = list(_files(paths)), {}, model.task.classes
    rows: list[tuple[object, ...]] = []
    dark = 0
    for start in range(0, len(files), CHUNK):
        images = []
        for file in files[start : start + CHUNK]:
            try:
                image = read_image(file, white)
                images.append((tidy(str(file)), to_square(image, model.spec.pixels)))
                dark += white is None and image.info.get("peak", 1) < DARK
            except UnreadableImageError as error:
                unreadable[tidy(str(file))] = str(error)
        if images and (skip_unreadable or not unreadable):
            batch = torch.stack([torch.tensor(image) for _, image in images]) / 255
            with in_precision(model.spec.precision):
                logits = model.predict(from_rgb(batch, model.task.channels).to(model.device))
            for (path, _), each in zip(images, logits.softmax(dim=1).tolist(), strict=True):
                rows.append((path, classes[each.index(max(each))], max(each), *each))
    if unreadable and not skip_unreadable:
        raise InputError(
            f"Found {describe_files(unreadable)}\n"
            "Leave them out with --skip-unreadable (skip_unreadable=True in Python)."
        )
    if dark:
        log.warning(
            "%d of the 16-bit images use so little of their range that they are black.", dark
        )
    if unreadable:
        log.warning("Left out %s", describe_files(unreadable))
    of_each = [f"probability:{name}" for name in classes]
    return pd.DataFrame(rows, columns=["path", "label", "probability", *of_each])


def _files(paths: Iterable[PathLike]) -> Iterator[Path]:
    for given in paths:
        if not isinstance(given, str | os.PathLike):
            raise InputError(
                f"predict takes paths, not a {type(given).__name__}. For a tensor of images, "
                "use run.model().predict."
            )
        path = Path(given).expanduser()
        if not path.exists():
            raise InputError(f"There is no image or folder {path}.")
        found = find_files(path) if path.is_dir() else None
        inside = found.images if found else [()]
        if found and found.passed_over:
            log.warning("Leaving out %s", describe_files(found.passed_over))
        if not inside:
            raise InputError(f"{path} holds no images.")
        yield from (path.joinpath(*parts) for parts in inside)
