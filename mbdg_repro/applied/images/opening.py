"""Opening a folder, a manifest or torch Datasets as a benchmark."""

import os
from collections.abc import Mapping
from pathlib import Path

from mbdg_repro.applied.images.layouts import list_path
from mbdg_repro.applied.images.own_images import OwnImages
from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.experiments.datasets.benchmark import Origin
from mbdg_repro.experiments.datasets.catalog import DIGITS, PUBLISHED
from mbdg_repro.experiments.datasets.classes import match_classes
from mbdg_repro.experiments.datasets.table import ImageTable, tidy


def own_table(location: str, columns: Mapping[str, str], layout: str | None) -> ImageTable:
    path = Path(os.path.abspath(Path(location).expanduser()))  # noqa: PTH100  (keeps a link's name)
    if not (location and path.exists()):
        if os.sep in location or path.suffix:
            raise InputError(f"There is no folder or manifest {path}.")
        require_choice("dataset or path", location, [*DIGITS, *PUBLISHED])
    return list_path(path, columns, layout)


def own_images(location: str, origin: Origin) -> OwnImages:
    table = own_table(location, origin.columns, origin.layout)
    name = tidy(table.source.name if table.source.is_dir() else table.source.stem)
    # Only a copy whose counts were checked may carry a benchmark's name into a table.
    if name in (*DIGITS, *PUBLISHED):
        name += "-own"
    if origin.pool_splits:
        table = table.with_columns(split="")
    return OwnImages(name, match_classes(table, origin.class_map), origin)
