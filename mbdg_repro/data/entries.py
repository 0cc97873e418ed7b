"""From a manifest's rows to image files: finding each, and counting it once."""

import logging
import os
import posixpath
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from mbdg_repro.data.files import find_files
from mbdg_repro.data.listing import ONLY_DOMAIN, Listing, correspond, locate, tidy
from mbdg_repro.data.manifest import Manifest, is_image_name, read_manifest
from mbdg_repro.data.splits import find_splits
from mbdg_repro.errors import InputError

log = logging.getLogger(__name__)

Entry = tuple[str, str, str, int]
"""A path, its label, its domain or "", and its line."""


def list_manifest(file: Path, columns: Mapping[str, str]) -> Listing:
    """Relative paths start from the manifest's folder."""
    manifest = read_manifest(file, columns)
    rows, reading = entries_of(manifest, file), describe(manifest, file.name)
    if (rows["domain"] == "").all():
        above = None if manifest.names else domains_in_paths(rows)
        rows["domain"] = ONLY_DOMAIN if above is None else above
        reading += (
            " All its images form one domain."
            if above is None
            else " Its folders name the domains."
        )
    return Listing(file, file.parent, rows, reading=reading)


def describe(manifest: Manifest, name: str) -> str:
    roles = ", ".join(f"{role} from {column.strip()!r}" for role, column in manifest.names.items())
    return f"The manifest {tidy(name)}: {roles or 'a path and a label on each line'}."


def entries_of(manifest: Manifest, file: Path) -> pd.DataFrame:
    entries = []
    for line, row in manifest.rows:
        for name in ("path", "label"):
            if not row.get(name):
                raise InputError(f"{file}, line {line}: no {name}. Fill it in or remove it.")
        if any(mark in cell for cell in row.values() for mark in "\0\r\n"):
            raise InputError(f"{file}, line {line}: a NUL or a line break in a cell. Remove it.")
        path = row["path"].replace("\\", "/").removeprefix("./")
        entries.append((path, tidy(row["label"]), tidy(row.get("domain", "")), line))
    if (blank := [line for *_, domain, line in entries if not domain]) and len(blank) < len(
        entries
    ):
        raise InputError(f"{file}, line {blank[0]}: no domain. Give one in every row or in none.")
    unique = [entry[:3] for entry in _each_once(_with_suffixes(entries, file), file)]
    return pd.DataFrame(unique, columns=["path", "label", "domain"], dtype=object)


def domains_in_paths(rows: pd.DataFrame) -> list[str] | None:
    """If the paths are DOMAIN/CLASS/IMAGE, with any splits and any shared folders on top."""
    paths = [tuple(path.split("/")) for path in rows["path"]]
    splits = find_splits(paths)
    folders = pd.DataFrame([splits.without(parts)[:-1] for parts in paths])
    varying = [folders[level] for level in folders if folders[level].nunique() > 1]
    if len(varying) < 2 or folders.isna().any(axis=None):
        return None
    classes = rows["label"].groupby(varying[0])
    if not all(correspond(own, varying[-1][own.index]) for _, own in classes):
        return None
    return list(map(tidy, varying[0]))


def _with_suffixes(entries: list[Entry], file: Path) -> list[Entry]:
    """An id stands for the image of that name: where it points, or else in a folder below."""
    ids = {p for p, *_ in entries if not is_image_name(p) and not locate(file.parent, p).is_file()}
    if not ids:
        return entries
    beside, below = defaultdict(list), defaultdict(list)
    for parts in find_files(file.parent).images:
        path = "/".join(parts)
        beside[tidy(path.rpartition(".")[0])].append(path)
        below[tidy(parts[-1].rpartition(".")[0])].append(path)
    found = []
    for path, label, domain, line in entries:
        name = tidy(posixpath.normpath(path))
        files = (beside.get(name) or below.get(name) or [path]) if path in ids else [path]
        if files[1:]:
            raise InputError(
                f"{file}, line {line}: {path} may be {' or '.join(files[:3])}. Say which."
            )
        found.append((files[0], label, domain, line))
    if all(path in ids for path, *_ in found):
        raise InputError(
            f"No row of {file} names an image in or below its folder, as {found[0][0]!r} does not. "
            "If another column has the files, give --column path=NAME."
        )
    return found


def _each_once(entries: list[Entry], file: Path) -> list[Entry]:
    """However its path is spelt. One file with two labels or domains is an error.

    But links to it may lie in several domains, as copies may. Training warns of both.
    """
    places: dict[object, Entry] = {}
    targets: dict[object, Entry] = {}
    for entry in entries:
        path = locate(file.parent, entry[0])
        first = places.setdefault(_identity(path, follow=False), entry)
        if first[1:3] != entry[1:3]:
            raise InputError(
                f"{file}: lines {first[3]} and {entry[3]} give {entry[0]} different labels or "
                "domains. Keep one of them."
            )
        targets.setdefault((_identity(path, follow=True), entry[1:3]), entry)
    if repeated := len(entries) - len(targets):
        log.warning("%s has %d rows that repeat a file. Each file counts once.", file, repeated)
    return list(targets.values())


def _identity(path: Path, follow: bool) -> object:
    try:
        facts = path.stat(follow_symlinks=follow)
        if facts.st_nlink > 1 or not facts.st_ino:  # Hard links are files in their own right.
            return path.resolve() if follow else path.parent.resolve() / path.name
    except OSError:
        return os.path.normpath(path)
    return facts.st_dev, facts.st_ino
