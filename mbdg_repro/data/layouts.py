"""Which reader a path needs: a manifest's, Hugging Face's `imagefolder`, or that of folders."""

import posixpath
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import pandas as pd

from mbdg_repro.data.entries import describe, entries_of, list_manifest
from mbdg_repro.data.files import Found, find_files
from mbdg_repro.data.folders import list_folder
from mbdg_repro.data.listing import ONLY_DOMAIN, Listing, correspond, match_classes, tidy
from mbdg_repro.data.manifest import NoHeaderError, read_manifest
from mbdg_repro.data.splits import find_splits
from mbdg_repro.errors import InputError

NO_LABEL = ("", "-1")
"""What the rows of a test split hold in place of one."""


def list_path(path: Path, columns: Mapping[str, str], layout: str | None) -> Listing:
    if layout and (columns or not path.is_dir()):
        raise InputError("A layout is for folders, and columns are for a manifest. Leave one out.")
    if not path.is_dir():
        return list_manifest(path, columns)
    found = find_files(path)
    described = None if layout else _by_metadata(path, found, columns)
    if described is None:
        if columns:
            raise InputError(f"{path} has no metadata.csv or .jsonl. Give the manifest's own path.")
        return list_folder(path, found, layout)
    by_folders = None
    with suppress(InputError):
        by_folders = None if columns else match_classes(list_folder(path, found), {})
    return described if by_folders is None else _one_of(described, by_folders)


def _one_of(described: Listing, by_folders: Listing) -> Listing:
    """The folders' reading if the metadata only repeats it, and else the metadata's."""
    tidied = (
        each.rows.assign(path=each.rows["path"].map(tidy)) for each in (described, by_folders)
    )
    both = pd.merge(*tidied, on="path", suffixes=("", "_of_folder"))
    same = {name: correspond(both[name], both[f"{name}_of_folder"]) for name in ("label", "domain")}
    if len(both) and same["label"] and (same["domain"] or both["domain"].nunique() == 1):
        return by_folders
    if by_folders.rows["domain"].nunique() > 1:
        raise InputError(
            f"{described.source} can be read in two ways, as its folders and metadata disagree. "
            "Give the path of the metadata file, or --layout domain/class."
        )
    return described


def _by_metadata(folder: Path, found: Found, columns: Mapping[str, str]) -> Listing | None:
    """Without a domain column, the folder of each metadata file names its domain."""
    frames, reading, lacking = [], "", None
    splits = find_splits([(*parts[:-1], "images", parts[-1]) for parts in found.metadata])
    for parts in found.metadata:
        try:
            manifest = read_manifest(file := folder.joinpath(*parts), columns)
        except NoHeaderError as error:
            lacking = error
            continue
        if all(row.get("label", "") in NO_LABEL for _, row in manifest.rows):
            continue
        rows, place = entries_of(manifest, file), "/".join(parts[:-1])
        rows["path"] = [posixpath.normpath(posixpath.join(place, path)) for path in rows["path"]]
        frames.append(rows.assign(folder=tidy("/".join(splits.without(parts)[:-1]))))
        reading = describe(manifest, parts[-1])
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
        raise InputError(f"Two metadata files in {folder} list {', '.join(twice)}. Keep one.")
    of_folder = rows.pop("folder")
    if (blank := rows["domain"] == "").all():
        rows["domain"] = (
            of_folder.replace("", ONLY_DOMAIN) if of_folder.nunique() > 1 else ONLY_DOMAIN
        )
    elif blank.any():
        raise InputError(f"Only some metadata files in {folder} have a domain. Give it in all.")
    unlisted = {path: "no metadata file gives its label" for path in paths if path not in listed}
    passed_over = {path: why for path, why in found.passed_over.items() if path not in listed}
    reading += f" {len(frames)} such files are pooled." if frames[1:] else ""
    pooled = len(frames) > of_folder.nunique()
    return Listing(folder, folder, rows, passed_over | unlisted, reading, pooled)
