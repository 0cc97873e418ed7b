"""A manifest's cells: CSV or TSV as spreadsheets save it, JSON lines, or `path label` lines.

Commas, semicolons, tabs, title rows, blank rows and any header case are accepted. The encoding is
UTF-8, UTF-16 or Windows-1252, and any other is guessed. An open quote that would swallow rows is an
error.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd
from bs4 import UnicodeDammit

from mbdg_repro.applied.images.layouts.columns import (
    BITS,
    ROLES,
    Entries,
    find_columns,
    read_entries,
)
from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.experiments.datasets.decoding import SUFFIXES

MOST_ROWS = 10_000_000
HEADER_WITHIN = 100
ENCODINGS = ("utf-8", "windows-1252")
PATH_AND_LABEL = re.compile(r"(.+?\.\w+)(?:\t+([^\t]+)| +(\S+))")


class NoHeaderError(InputError):
    """The file names no path and label, so it may be some other table."""


def read_manifest(file: Path, columns: Mapping[str, str]) -> Entries:
    """Every cell is text, 01 and NA included. `columns` names the column of some roles."""
    for role in columns:
        require_choice("role of a column", role, ROLES)
    lines = list(io.StringIO(_text(file), newline=""))
    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("{") and first.endswith("}"):
        return read_entries(_json_lines(lines, file, columns), file, columns)
    for number, line in enumerate(lines[:HEADER_WITHIN], start=1):
        for delimiter in ",\t;|":
            header = _cells(line[:10_000], delimiter)
            below = next((text for text in lines[number : number + 9] if text.strip()), "")
            if _is_header(header, _cells(below[:10_000], delimiter), file, columns):
                path_at = find_columns(header, file, columns)["path"]
                rows = dict(_delimited(lines, number, delimiter, header, path_at, file))
                return read_entries(_as_sheet(rows, header), file, columns)
    match = PATH_AND_LABEL.fullmatch(first)
    if match and is_image_name(match[1]) and not columns:
        sheet = _as_sheet(dict(_listed(lines, file)), ["path", "label"])
        return Entries(read_entries(sheet, file, {}).rows, headers={})
    raise _no_header(file, columns, first)


def is_image_name(path: str) -> bool:
    return f".{path.rpartition('.')[2].strip().lower()}" in SUFFIXES and "." in path


def _text(file: Path) -> str:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{file} is a spreadsheet or an archive. Save it as CSV first.")
    if max(content.count(b"\n"), content.count(b"\r")) > MOST_ROWS + 1:
        raise InputError(f"{file} has over {MOST_ROWS:,} rows, the limit. Use a part.")
    return UnicodeDammit(content, user_encodings=list(ENCODINGS)).unicode_markup or ""


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _is_header(header: list[str], row: list[str], file: Path, columns: Mapping[str, str]) -> bool:
    """Whether a line is a header. It may have a column for each class, as `row` then shows."""
    found = find_columns(header, file, columns)
    named = {role for role, name in columns.items() if name}
    has_labels = "label" in found or sum(cell.strip().lower() in BITS for cell in row) > 1
    return has_labels and {"path", *named} <= set(found)


def _as_sheet(rows: Mapping[int, list[str]], header: list[str]) -> pd.DataFrame:
    """Each cell under its header, and beside its line's number."""
    names = [name.strip() for name in header]
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=names, dtype=object)


def _no_header(file: Path, columns: Mapping[str, str], first: str) -> NoHeaderError:
    named = f", with the columns {', '.join(columns.values())}" if columns else ""
    return NoHeaderError(
        f"{file} has no header that names a path and a label column{named}. It begins with "
        f"{first[:200]!r}. Name its columns, as in --column label=NAME, or begin it with the "
        "line: path,label,domain (the domain is optional)."
    )


def _delimited(
    lines: list[str], start: int, delimiter: str, header: list[str], path_at: int, file: Path
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    end = start
    try:
        for cells in reader:
            line = end + 1
            end = start + reader.line_num
            if not "".join(cells).strip() or cells == header:
                continue
            row = [cell.strip() for cell in cells[: len(header)]]
            row += [""] * (len(header) - len(row))
            swallowed = (text.split(delimiter) for text in lines[line:end])
            if any(_is_a_row(more, path_at, len(header), row[path_at]) for more in swallowed):
                raise InputError(
                    f"{file}, line {line}: a cell spans lines, up to line {end}, and would swallow "
                    "their rows. Close its quote, or remove it."
                )
            if "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{file}, line {line}: more cells than the header has. "
                    f"Put quotes around text that contains {delimiter!r}."
                )
            yield line, row
    except csv.Error as error:
        raise InputError(f"{file}, line {end + 1}: {error}. Is a quote left open?") from None


def _is_a_row(cells: list[str], at: int, width: int, usual_path: str) -> bool:
    """Whether a line is a row, and not more of a note. Without suffixes, cells are counted."""
    if len(cells) > max(at, 1) and is_image_name(cells[at].strip('" \r\n')):
        return True
    return len(cells) >= width and not is_image_name(usual_path)


def _json_lines(lines: list[str], file: Path, columns: Mapping[str, str]) -> pd.DataFrame:
    objects = {}
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                objects[number] = {**json.loads(line, parse_int=str, parse_float=str)}
        except (ValueError, TypeError):
            raise InputError(f"{file}, line {number}: not a JSON object. Repair it.") from None
    keys = list(dict.fromkeys(key for entry in objects.values() for key in entry))
    rows = {
        number: ["" if entry.get(key) is None else str(entry[key]).strip() for key in keys]
        for number, entry in objects.items()
    }
    if not _is_header(keys, next(iter(rows.values())), file, columns):
        raise _no_header(file, columns, ", ".join(keys))
    for role, at in find_columns(keys, file, columns).items():
        for number, entry in objects.items():
            if isinstance(entry.get(keys[at]), list | dict):
                raise InputError(f"{file}, line {number}: the {role} must be a single value.")
    return _as_sheet(rows, keys)


def _listed(lines: list[str], file: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines, start=1):
        match = PATH_AND_LABEL.fullmatch(line.strip())
        if match:
            yield number, [match[1], match[2] or match[3]]
        elif line.strip():
            raise InputError(f"{file}, line {number}: not a path and then one label. Repair it.")
