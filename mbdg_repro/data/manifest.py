"""Reading a manifest's rows: CSV or TSV as spreadsheets save it, JSON lines, or `path label`."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bs4 import UnicodeDammit

from mbdg_repro.data.decoding import SUFFIXES
from mbdg_repro.errors import InputError, require_choice

log = logging.getLogger(__name__)

MOST_ROWS = 10_000_000
HEADER_WITHIN = 100
ENCODINGS = ("utf-8", "windows-1252")
COLUMNS = {
    "path": (
        *("path", "filepath", "imagepath", "file", "filename", "image"),
        *("imagename", "imageid", "id"),
    ),
    "label": ("label", "class"),
    "domain": ("domain",),
}
"""The headers that each column may have, best first, without case, spaces or underscores."""
PATH_AND_LABEL = re.compile(r"(.+?\.\w+)(?:\t+([^\t]+)| +(\S+))")

Row = tuple[int, dict[str, str]]
"""The number of a line, and its cells by role."""


class NoHeaderError(InputError):
    """It names no path and label, so it may be some other table."""


@dataclass(frozen=True)
class Manifest:
    rows: list[Row]
    names: dict[str, str]
    """The column of each role. A list of `path label` lines has none."""


def read_manifest(file: Path, columns: Mapping[str, str]) -> Manifest:
    """Every cell is text, 01 and NA included. `columns` names the column of some roles."""
    for role in columns:
        require_choice("role of a column", role, COLUMNS)
    lines = list(io.StringIO(_text(file), newline=""))
    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("{") and first.endswith("}"):
        return _json_lines(lines, file, columns)
    for number, line in enumerate(lines[:HEADER_WITHIN], start=1):
        for delimiter in ",\t;|":
            header = _cells(line[:10_000], delimiter)
            if positions := _positions(header, file, columns):
                rows = _delimited(lines, number, delimiter, header, positions, file)
                return Manifest(list(rows), {role: header[at] for role, at in positions.items()})
    if (match := PATH_AND_LABEL.fullmatch(first)) and is_image_name(match[1]) and not columns:
        return Manifest(list(_listed(lines, file)), {})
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


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()) or name.strip()


def _positions(header: Sequence[str], file: Path, columns: Mapping[str, str]) -> dict[str, int]:
    """Of each role's column. Empty unless this is the header."""
    names, taken = [_plain(cell) for cell in header], set(map(_plain, columns.values()))
    usual = {role: [n for n in aliases if n not in taken] for role, aliases in COLUMNS.items()}
    wanted = usual | {role: [_plain(name)] for role, name in columns.items()}
    best = {role: n for role, aliases in wanted.items() for n in aliases[::-1] if n in names}
    if not {"path", "label", *columns} <= set(best):
        return {}
    if twice := [name for name in best.values() if names.count(name) > 1]:
        raise InputError(f"{file} has two columns named {twice[0]}. Remove one.")
    return {role: names.index(name) for role, name in best.items()}


def _no_header(file: Path, columns: Mapping[str, str], first: str) -> NoHeaderError:
    named = f", with the columns {', '.join(columns.values())}" if columns else ""
    return NoHeaderError(
        f"{file} has no header that names a path and a label column{named}. It begins with "
        f"{first[:200]!r}. Name its columns, as in --column label=NAME, or begin it with the "
        "line: path,label,domain (the domain is optional)."
    )


def _delimited(
    lines: list[str],
    start: int,
    delimiter: str,
    header: list[str],
    positions: Mapping[str, int],
    file: Path,
) -> Iterator[Row]:
    if "domain" not in positions and sum(bool(cell.strip()) for cell in header) > 2:
        log.warning(
            "%s has no column named domain. If one holds it, give --column domain=NAME.", file
        )
    reader, end = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True), start
    try:
        for cells in reader:
            line, end = end + 1, start + reader.line_num
            if not "".join(cells).strip() or cells == header:
                continue
            row = {role: cells[at].strip() for role, at in positions.items() if at < len(cells)}
            swallowed = (each.split(delimiter) for each in lines[line:end])
            if any(mark in cell for cell in row.values() for mark in "\r\n") or any(
                _is_a_row(each, positions["path"], len(header), row.get("path", ""))
                for each in swallowed
            ):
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
    """As opposed to a further line of a note. Paths with no suffix leave only the cells' count."""
    if len(cells) > max(at, 1) and is_image_name(cells[at].strip('" \r\n')):
        return True
    return len(cells) >= width and not is_image_name(usual_path)


def _json_lines(lines: list[str], file: Path, columns: Mapping[str, str]) -> Manifest:
    objects = {}
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                objects[number] = {**json.loads(line, parse_int=str, parse_float=str)}
        except (ValueError, TypeError):
            raise InputError(f"{file}, line {number}: not a JSON object. Repair it.") from None
    keys = list(dict.fromkeys(key for each in objects.values() for key in each))
    if not (names := {role: keys[at] for role, at in _positions(keys, file, columns).items()}):
        raise _no_header(file, columns, ", ".join(keys))
    rows = []
    for number, each in objects.items():
        cells = {role: each[name] for role, name in names.items() if each.get(name) is not None}
        if nested := [role for role, cell in cells.items() if isinstance(cell, list | dict)]:
            raise InputError(f"{file}, line {number}: the {nested[0]} must be a single value.")
        rows.append((number, {role: str(cell).strip() for role, cell in cells.items()}))
    return Manifest(rows, names)


def _listed(lines: list[str], file: Path) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if match := PATH_AND_LABEL.fullmatch(line.strip()):
            yield number, {"path": match[1], "label": match[2] or match[3]}
        elif line.strip():
            raise InputError(f"{file}, line {number}: not a path and then one label. Repair it.")
