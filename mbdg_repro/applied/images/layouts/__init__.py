"""The layouts that people keep images in. Each has a function that gives an `ImageTable`."""

from collections.abc import Mapping
from pathlib import Path

from mbdg_repro.applied.images.layouts.classes import match_classes
from mbdg_repro.applied.images.layouts.folders import list_folder
from mbdg_repro.applied.images.layouts.manifest import list_manifest
from mbdg_repro.applied.images.layouts.metadata import list_metadata, one_reading
from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.table import ImageTable, find_files


def list_path(path: Path, columns: Mapping[str, str], layout: str | None) -> ImageTable:
    if layout and (columns or not path.is_dir()):
        raise InputError("A layout is for folders, and columns are for a manifest. Leave one out.")
    if not path.is_dir():
        return list_manifest(path, columns)
    found = find_files(path)
    described = None if layout else list_metadata(path, found, columns)
    if described is None:
        if columns:
            raise InputError(f"{path} has no metadata.csv or .jsonl. Give the manifest's own path.")
        return list_folder(path, found, layout)
    if columns:
        return described
    try:
        by_folders = match_classes(list_folder(path, found), {})
    except InputError:
        return described
    return one_reading(described, by_folders)
