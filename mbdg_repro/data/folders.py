"""Reading domain/class/image and class/image folders."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from mbdg_repro.data.decoding import SUFFIXES
from mbdg_repro.data.listing import ONLY_DOMAIN, Listing, tidy
from mbdg_repro.errors import InputError

CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
LAYOUT = "Arrange them as DOMAIN/CLASS/IMAGE or CLASS/IMAGE, or list them in a CSV manifest."

Parts = tuple[str, ...]


def image_files(folder: Path, above: Parts = (), visited: Parts = ()) -> Iterator[Parts]:
    """The path of each image below `folder`, in order. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    if real in visited:
        return
    try:
        with os.scandir(folder) as found:
            entries = sorted(found, key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in CLUTTER:
            continue
        path = folder / entry.name
        if os.path.isdir(entry):  # noqa: PTH112  (entry.is_dir raises on a link to itself)
            yield from image_files(path, (*above, entry.name), (*visited, real))
        elif path.suffix.lower() in SUFFIXES:
            yield (*above, entry.name)
        elif entry.is_symlink() and not path.suffix and not path.exists():
            raise InputError(f"The link {path} leads nowhere. Repair it or remove it.")


def list_folder(folder: Path, has_domains: bool | None = None) -> Listing:
    """The depth of most images tells the layout, unless `has_domains` does."""
    files = list(image_files(folder))
    if not files:
        raise InputError(f"{folder} holds no images. {LAYOUT}")
    top, depth = _layout(files, has_domains)
    if depth == 1:
        raise InputError(f"The images in {folder} are not in two or more class folders. {LAYOUT}")
    if depth > 3:
        example = "/".join(next(parts for parts in files if len(parts) == len(top) + depth))
        raise InputError(
            f"The images in {folder} lie too deep to tell domain from class, as in {example}. "
            f"{LAYOUT}"
        )
    rows, misplaced = [], {}
    for parts in files:
        inner, path = parts[len(top) :], "/".join(parts)
        if parts[: len(top)] != top or len(inner) < depth:
            misplaced[tidy(path)] = "not inside a class folder"
        else:
            rows.append(
                (path, tidy(inner[depth - 2]), tidy(inner[0]) if depth == 3 else ONLY_DOMAIN)
            )
    table = pd.DataFrame(rows, columns=["path", "label", "domain"], dtype=object)
    return Listing(folder, folder, table, misplaced)


def _layout(files: list[Parts], has_domains: bool | None) -> tuple[Parts, int]:
    """The extra folders on top, and the number of levels below them, the file's included."""
    ((depth, _),) = Counter(map(len, files)).most_common(1)
    usual = [parts for parts in files if len(parts) >= depth]
    extra, least = 0, 3 if has_domains else 1
    while depth - extra > least and len({parts[extra] for parts in usual}) == 1:
        extra += 1
    top = usual[0][:extra]
    # Nested folders in one large class or domain must not make its neighbours look misplaced.
    beside = [p for p in files if extra and len(p) > extra + 1 and p[:extra] != top]
    return ((), min(map(len, beside))) if beside else (top, depth - extra)
