"""Reading a CSV or TSV of path, label and domain, as people and spreadsheets save it."""

import codecs
import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

import pandas as pd

from mbdg_repro.data.listing import ONLY_DOMAIN, Listing, tidy
from mbdg_repro.errors import InputError

log = logging.getLogger(__name__)

MOST_ROWS = 10_000_000
HEADER_WITHIN = 100
COLUMNS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "class"),
    "domain": ("domain",),
}
"""The headers that each column may have, best first, without case, spaces or underscores."""


def list_manifest(manifest: Path) -> Listing:
    """Relative paths start from the manifest's folder. Every cell is text, 01 and NA included."""
    try:
        encoding = _encoding(manifest)
        with manifest.open(encoding=encoding, newline="") as file:
            rows = list(_unique(_entries(file, manifest), manifest))
    except OSError as error:
        raise InputError(f"Cannot read {manifest}: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(f"{manifest} is not text ({error}). Save it as CSV in UTF-8.") from None
    table = pd.DataFrame(rows, columns=["path", "label", "domain", "line"], dtype=object)
    if (blank := table["domain"] == "").all():
        table["domain"] = ONLY_DOMAIN
    elif blank.any():
        line = table["line"][blank].iloc[0]
        raise InputError(f"{manifest}, line {line}: no domain. Give one in every row or in none.")
    return Listing(manifest, manifest.parent, table.drop(columns="line"))


def _encoding(manifest: Path) -> str:
    """Also counts the lines, so that a manifest over the limit is refused before it is parsed."""
    decoder, encoding, lines = codecs.getincrementaldecoder("utf-8")(), "utf-8-sig", 0
    with manifest.open("rb") as file:
        if file.peek(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{manifest} is a spreadsheet or an archive. Save it as CSV first.")
        if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        while block := file.read(2**20):
            lines += max(block.count(b"\n"), block.count(b"\r"))
            if lines > MOST_ROWS + 1:
                raise InputError(f"{manifest} has over {MOST_ROWS:,} rows, the limit. Use a part.")
            if encoding == "utf-8-sig":
                try:
                    decoder.decode(block)
                except UnicodeDecodeError:
                    encoding = "cp1252"
    return encoding


def _header(file: TextIO, manifest: Path) -> tuple[int, str, list[str], dict[str, int]]:
    """The header's line number, its delimiter, its cells, and the position of each column."""
    for number, line in enumerate(islice(file, HEADER_WITHIN), start=1):
        for delimiter in ",\t;|":
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            names = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
            found = {
                column: [name for name in aliases if name in names]
                for column, aliases in COLUMNS.items()
            }
            if not (found["path"] and found["label"]):
                continue
            best = {column: matches[0] for column, matches in found.items() if matches}
            if twice := [name for name in best.values() if names.count(name) > 1]:
                raise InputError(f"{manifest} has two columns named {twice[0]}. Remove one.")
            return number, delimiter, cells, {key: names.index(name) for key, name in best.items()}
    raise InputError(
        f"{manifest} has no header that names a path and a label column. "
        "Begin it with the line: path,label,domain (the domain is optional)."
    )


def _entries(file: TextIO, manifest: Path) -> Iterator[tuple[str, str, str, int]]:
    start, delimiter, header, positions = _header(file, manifest)
    if "domain" not in positions and sum(bool(cell.strip()) for cell in header) > 2:
        log.warning("%s has no column named domain, so all its images form one.", manifest)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            line = start + reader.line_num
            if not "".join(cells).strip() or cells == header:
                continue
            if "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{manifest}, line {line}: more cells than the header has. "
                    f"Put quotes around text that contains {delimiter!r}."
                )
            row = {name: cells[at].strip() for name, at in positions.items() if at < len(cells)}
            for name in ("path", "label"):
                if not row.get(name):
                    raise InputError(
                        f"{manifest}, line {line}: no {name}. Fill it in or remove it."
                    )
            if any("\0" in cell for cell in row.values()):
                raise InputError(f"{manifest}, line {line}: a NUL character. Remove it.")
            if any(mark in cell for cell in row.values() for mark in "\r\n"):
                raise InputError(f"{manifest}, line {line}: a cell spans lines. Close its quotes.")
            path = row["path"].replace("\\", "/").removeprefix("./")
            yield path, tidy(row["label"]), tidy(row.get("domain", "")), line
    except csv.Error as error:
        raise InputError(f"{manifest}, line {start + reader.line_num}: {error}.") from None


def _unique(
    entries: Iterator[tuple[str, str, str, int]], manifest: Path
) -> Iterator[tuple[str, str, str, int]]:
    """A repeated row counts once. One file with two labels or domains is an error."""
    seen: dict[str, tuple[str, str, str, int]] = {}
    for entry in entries:
        first = seen.setdefault(entry[0], entry)
        if first is entry:
            yield entry
        elif first[:3] != entry[:3]:
            raise InputError(
                f"{manifest}: lines {first[3]} and {entry[3]} give {entry[0]} different labels or "
                "domains. Keep one of them."
            )
