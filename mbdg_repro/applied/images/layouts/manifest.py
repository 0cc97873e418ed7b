"""From a manifest's rows to image files: finding each, and counting it once.

A path may use backslashes. A name that lacks its suffix or its first folders stands for the one
such image below the manifest's folder. One file with two labels is an error.

It is the manifest's own, or else the one above it, or one up to two levels below that. Two folders
that fit are an error.
"""

import logging
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from mbdg_repro.applied.images.layouts.columns import Entries
from mbdg_repro.applied.images.layouts.folder_names import Splits, find_splits
from mbdg_repro.applied.images.layouts.sheets import is_image_name, read_manifest
from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.table import (
    ONLY_DOMAIN,
    TEST,
    ImageTable,
    correspond,
    find_files,
    locate,
    tidy,
)

log = logging.getLogger(__name__)

NO_LABEL = ("", "-1")
"""What the rows of a test split hold in place of one."""
PATHS_TRIED, SHARE_FOUND = 20, 0.8
USUAL_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".JPG", ".JPEG")
LEVELS_BESIDE = 2


def list_manifest(file: Path, columns: Mapping[str, str]) -> ImageTable:
    """Relative paths start from the manifest's folder, or else from one beside or above it."""
    entries = read_manifest(file, columns)
    start = starting_folder(entries.rows["path"].map(_with_slashes), file)
    rows = image_rows(entries, file, start)
    reading = describe(entries, file.name)
    if start != file.parent:
        reading += f" Its paths start from {tidy(os.path.relpath(start, file.parent.resolve()))}."
    paths = [tuple(path.split("/")) for path in rows["path"]]
    splits = find_splits(paths, strict=False)
    if "split" not in {*entries.headers, *columns} and splits.are_several:
        rows["split"] = [splits.of(parts) for parts in paths]
        reading += " Its folders name the splits."
    if (rows["domain"] == "").all():
        is_a_list = not entries.headers
        domains = _domains_in_paths(paths, rows["label"], splits) if is_a_list else None
        if domains is None:
            rows["domain"] = ONLY_DOMAIN
            reading += " All its images form one domain."
        else:
            rows["domain"] = domains
            reading += " Its folders name the domains."
    return ImageTable(file, start, rows, {}, reading, entries.headers.get("group"))


def describe(entries: Entries, name: str) -> str:
    roles = ", ".join(f"{role} from {column!r}" for role, column in entries.headers.items())
    return f"The manifest {tidy(name)}: {roles or 'a path and a label on each line'}."


def image_rows(entries: Entries, file: Path, start: Path) -> pd.DataFrame:
    """The table's rows, with paths from the folder `start`. A domain may still be blank."""
    rows = entries.rows.copy()
    tested = rows["split"] == TEST
    if rows["label"][tested].isin(NO_LABEL).all():
        rows.loc[tested, "label"] = "unlabelled"
    _require_cells(rows, file)
    rows["path"] = list(map(_with_slashes, rows["path"]))
    for name in ("label", "domain", "group"):
        rows[name] = rows[name].map({cell: tidy(cell) for cell in rows[name].unique()})
    rows["path"] = _found_files(rows["path"], file, start)
    return _each_once(rows, file, start).reset_index(drop=True)


def _with_slashes(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./")


def _require_cells(rows: pd.DataFrame, file: Path) -> None:
    problems = {
        "no path. Fill it in or remove it": rows["path"] == "",
        "no label. Fill it in or remove it": rows["label"] == "",
    }
    if (rows["domain"] != "").any():
        problems["no domain. Give one in every row or in none"] = rows["domain"] == ""
    broken = [any(mark in "".join(row) for mark in "\0\r\n") for row in rows.to_numpy()]
    problems["a NUL, or a cell that spans lines. Close its quote"] = pd.Series(broken, rows.index)
    for problem, found in problems.items():
        if found.any():
            raise InputError(f"{file}, line {found.idxmax()}: {problem}.")


def _domains_in_paths(
    paths: list[tuple[str, ...]], labels: pd.Series, splits: Splits
) -> list[str] | None:
    """The domains, if the paths are DOMAIN/CLASS/IMAGE under any splits and shared folders."""
    folders = pd.DataFrame([splits.without(parts)[:-1] for parts in paths])
    varying = [folders[level] for level in folders if folders[level].nunique() > 1]
    if len(varying) < 2 or folders.isna().any(axis=None):
        return None
    if not all(correspond(part, varying[-1][part.index]) for _, part in labels.groupby(varying[0])):
        return None
    return list(map(tidy, varying[0]))


def _found_files(paths: pd.Series, file: Path, start: Path) -> list[str]:
    """A path that leads nowhere may lack its suffix, or the folders that it lies in."""
    lost = {path for path in paths if not os.path.lexists(locate(start, path))}
    lost |= {p for p in paths if not is_image_name(p) and not locate(start, p).is_file()}
    if not lost:
        return list(paths)
    by_name = defaultdict(list)
    for parts in find_files(start).images:
        by_name[tidy(parts[-1])].append("/".join(parts))
        by_name[tidy(parts[-1].rpartition(".")[0])].append("/".join(parts))
    found = []
    for line, path in paths.items():
        files = _files_meant(path, by_name) if path in lost else [path]
        if len(files) > 1:
            raise InputError(
                f"{file}, line {line}: {path} may be {' or '.join(files[:3])}. Say which."
            )
        found.append(files[0] if files else path)
    if all(path in lost and not is_image_name(path) for path in found):
        raise InputError(
            f"No row of {file} names an image in or below its folder, as {found[0]!r} does not. "
            "If another column has the files, give --column path=NAME."
        )
    return found


def _files_meant(path: str, by_name: Mapping[str, list[str]]) -> list[str]:
    """The files of that name in the folder that `path` names, or else in one further down."""
    folder, name = posixpath.split(tidy(posixpath.normpath(path)))
    places = {file: tidy(posixpath.dirname(file)) for file in by_name.get(name, [])}
    here = [file for file, place in places.items() if place == folder]
    below = [file for file, place in places.items() if not folder or place.endswith(f"/{folder}")]
    return here or below


def _each_once(rows: pd.DataFrame, file: Path, start: Path) -> pd.DataFrame:
    """However its path is spelt. One file with two labels or domains is an error.

    But links to it may lie in several domains, as copies may.
    """
    first_rows: dict[object, tuple[int, str, str]] = {}
    lines: dict[object, int] = {}
    for line, spelling, label, domain, split, group in rows.itertuples(name=None):
        path = locate(start, spelling)
        first_line, *names = first_rows.setdefault(_identity(path, False), (line, label, domain))
        if names != [label, domain]:
            raise InputError(
                f"{file}: lines {first_line} and {line} give {spelling} different labels or "
                "domains. Keep one of them."
            )
        lines.setdefault((_identity(path, follow=True), label, domain, split, group), line)
    repeated = len(rows) - len(lines)
    if repeated:
        log.warning("%s has %d rows that repeat a file. Each file counts once.", file, repeated)
    return rows.loc[list(lines.values())]


def _identity(path: Path, follow: bool) -> object:
    try:
        facts = path.stat(follow_symlinks=follow)
        if facts.st_nlink > 1 or not facts.st_ino:  # Hard links are files in their own right.
            return path.resolve() if follow else path.parent.resolve() / path.name
    except OSError:
        return os.path.normpath(path)
    return facts.st_dev, facts.st_ino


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
    """Whether any listed file is below the folder, with or without its suffix."""
    names = {tidy(parts[-1]) for parts in find_files(folder).images}
    names |= {name.rpartition(".")[0] for name in names}
    return any(tidy(path.rpartition("/")[2]) in names for path in paths)


def _folders_from(top: Path, levels: int) -> Iterator[Path]:
    yield top
    with suppress(OSError):  # The manifest's neighbours may be anybody's.
        for folder in sorted(top.glob("[!.]*/")) if levels else ():
            yield from _folders_from(folder, levels - 1)
