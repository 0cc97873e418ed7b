"""Folders that hold their own manifests: Hugging Face's `imagefolder`, and Roboflow's exports.

Without a domain column, a manifest's folder names the domain, unless that is a split.
"""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from mbdg_repro.applied.images.layouts.folder_names import find_splits
from mbdg_repro.applied.images.layouts.manifest import NO_LABEL, describe, image_rows
from mbdg_repro.applied.images.layouts.sheets import NoHeaderError, read_manifest
from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.table import ONLY_DOMAIN, Found, ImageTable, correspond, tidy


def list_metadata(folder: Path, found: Found, columns: Mapping[str, str]) -> ImageTable | None:
    """The table from metadata files. Without a column for it, their folders name the domains."""
    frames = []
    lacking = None
    splits = find_splits([(*parts[:-1], "images", parts[-1]) for parts in found.metadata])
    for parts in found.metadata:
        file = folder.joinpath(*parts)
        try:
            entries = read_manifest(file, columns)
        except NoHeaderError as error:
            lacking = error
            continue
        if entries.rows["label"].isin(NO_LABEL).all():
            continue
        rows = image_rows(entries, file, file.parent)
        place = "/".join(parts[:-1])
        rows["path"] = [posixpath.normpath(posixpath.join(place, path)) for path in rows["path"]]
        frames.append(rows.assign(folder=tidy("/".join(splits.without(parts)[:-1]))))
        reading = describe(entries, parts[-1])
        groups_from = entries.headers.get("group")
    if not frames:
        if columns and lacking:
            raise lacking
        return None

    rows = pd.concat(frames, ignore_index=True)
    listed = set(map(tidy, rows["path"]))
    paths = [tidy("/".join(parts)) for parts in found.images]
    if listed.isdisjoint(paths):
        return None
    if len(listed) < len(rows):
        twice = rows["path"][rows["path"].duplicated()].head(1).tolist()
        raise InputError(f"Two rows of metadata in {folder} list {', '.join(twice)}. Keep one.")
    rows["domain"] = _domains(rows["domain"], rows.pop("folder"), folder)
    if "split" not in columns:
        rows["split"] = _splits(rows)
    unlisted = {path: "no metadata file gives its label" for path in paths if path not in listed}
    passed_over = {path: why for path, why in found.passed_over.items() if path not in listed}
    reading += f" There are {len(frames)} such files." if frames[1:] else ""
    return ImageTable(folder, folder, rows, passed_over | unlisted, reading, groups_from)


def _domains(column: pd.Series, folders: pd.Series, folder: Path) -> pd.Series | str:
    blank = column == ""
    if not blank.any():
        return column
    if not blank.all():
        raise InputError(f"Only some metadata files in {folder} have a domain. Give it in all.")
    return folders.replace("", ONLY_DOMAIN) if folders.nunique() > 1 else ONLY_DOMAIN


def _splits(rows: pd.DataFrame) -> list[str]:
    """A row's own, or else that of its image's folders."""
    paths = [tuple(path.split("/")) for path in rows["path"]]
    splits = find_splits(paths, strict=False)
    if not splits.are_several:
        return list(rows["split"])
    return [split or splits.of(parts) for split, parts in zip(rows["split"], paths, strict=True)]


def one_reading(described: ImageTable, by_folders: ImageTable) -> ImageTable:
    """The folders' classes and domains if the metadata only repeats them, and else its own."""
    metadata = described.rows.set_index(described.rows["path"].map(tidy))
    folders = by_folders.rows.set_index(by_folders.rows["path"].map(tidy))
    both = metadata.join(folders.add_suffix("_of_folder"), how="inner")
    same_labels = correspond(both["label"], both["label_of_folder"])
    same_domains = correspond(both["domain"], both["domain_of_folder"])
    if len(both) and same_labels and (same_domains or both["domain"].nunique() == 1):
        for name in ("split", "group"):
            column = metadata[name].reindex(folders.index, fill_value="")
            folders[name] = column.where(column != "", folders[name])
        groups_from = described.groups_from or by_folders.groups_from
        return replace(by_folders, rows=folders.reset_index(drop=True), groups_from=groups_from)
    if by_folders.rows["domain"].nunique() > 1:
        raise InputError(
            f"{described.source} can be read in two ways, as its folders and metadata disagree. "
            "Give the path of the metadata file, or --layout domain/class."
        )
    return described
