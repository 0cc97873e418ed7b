"""Which of a manifest's columns holds the path, the label, the domain, the split and the group.

With a column of 0 and 1 for each class, a row of zeros is unlabelled, and two ones are an error.
The split is the column `split` or `partition`, any column whose cells all name splits, or a flag
such as `is_valid`. The numbers 0, 1 and 2 mean train, val and test.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mbdg_repro.applied.images.layouts.folder_names import is_only_a_split, split_named
from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.table import COLUMNS, TEST, TRAIN, VALIDATION

log = logging.getLogger(__name__)

GROUPS = ("patient", "subject", "participant", "case", "group", "slide", "wsi", "lesion")
"""From the widest on: a patient's slides stay together if the patient does."""
FLAGS = {"istrain": TRAIN, "istrainingimage": TRAIN, "isvalid": VALIDATION, "isval": VALIDATION}
FLAGS |= {"istest": TEST}
"""Columns that say whether a row is in one split."""
ROLES = {
    "path": (
        *("path", "filepath", "imagepath", "file", "filename", "image"),
        *("imagename", "imageid", "id"),
    ),
    "label": ("label", "class"),
    "domain": ("domain",),
    "split": ("split", "partition", *FLAGS),
    "group": tuple(f"{name}{end}" for name in GROUPS for end in ("id", "", "no", "number", "name")),
}
"""The headers that each column may have, best first, without case, spaces or underscores."""
BITS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
NUMBERED_SPLITS = {"0": TRAIN, "1": VALIDATION, "2": TEST}
"""As in CelebA and Waterbirds."""
NO_VALUE = ("", "na", "n/a", "nan", "none", "null", "unknown", "-", "-1", "?")


@dataclass(frozen=True)
class Entries:
    rows: pd.DataFrame
    """`COLUMNS`, beside the number of each row's line."""
    headers: dict[str, str]
    """The column that each role was taken from."""


def find_columns(header: Sequence[str], file: Path, columns: Mapping[str, str]) -> dict[str, int]:
    """The position of each role that has one. `columns` names some, and "" rules one out."""
    names = [_plain(cell) for cell in header]
    taken = {_plain(name) for name in columns.values()}
    positions: dict[str, int] = {}
    for role, usual in ROLES.items():
        wanted = (
            [_plain(columns[role])] if role in columns else [n for n in usual if n not in taken]
        )
        name = next((name for name in wanted if name and name in names), None)
        if name is None:
            continue
        if names.count(name) > 1 and "path" in {role, *positions}:
            raise InputError(f"{file} has two columns named {name}. Remove one.")
        positions[role] = names.index(name)
    return positions


def read_entries(sheet: pd.DataFrame, file: Path, columns: Mapping[str, str]) -> Entries:
    header = list(sheet.columns)
    positions = find_columns(header, file, columns)
    unused = [at for at, name in enumerate(header) if name and at not in positions.values()]
    if "split" not in positions and "split" not in columns:
        for at in [at for at in unused if _holds_splits(sheet.iloc[:, at])][:1]:
            positions["split"] = at
            unused.remove(at)

    rows = pd.DataFrame("", index=sheet.index, columns=COLUMNS, dtype=object)
    headers = {}
    for role, at in positions.items():
        rows[role] = sheet.iloc[:, at]
        headers[role] = header[at]
    if "label" not in positions:
        bits = [at for at in unused if sheet.iloc[:, at].str.lower().isin(BITS).all()]
        rows["label"] = _marked_labels(sheet.iloc[:, bits], file)
        headers["label"] = ", ".join(header[at] for at in bits)
        unused = [at for at in unused if at not in bits]
    if "split" in positions:
        rows["split"] = _splits(rows["split"], headers["split"], file)
    rows["group"] = rows["group"].mask(rows["group"].str.lower().isin(NO_VALUE), "")
    if unused and "domain" not in {*positions, *columns}:
        log.warning(
            "%s has no column named domain. If one holds it, give --column domain=NAME.", file
        )
    return Entries(rows, headers)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()) or name.strip()


def _holds_splits(cells: pd.Series) -> bool:
    """Whatever its header is, as `set`, `phase` and `usage` do."""
    values = set(cells.unique()) - {""}
    return all(map(is_only_a_split, values)) and len(set(map(split_named, values))) > 1


def _splits(cells: pd.Series, header: str, file: Path) -> pd.Series:
    values = set(cells.unique())
    flagged = FLAGS.get(_plain(header))
    if flagged and all(value.lower() in BITS for value in values):
        other = TEST if flagged == TRAIN else TRAIN
        return cells.map({value: flagged if BITS[value.lower()] else other for value in values})
    if values == set(NUMBERED_SPLITS):
        return cells.map(NUMBERED_SPLITS)
    splits = cells.map({value: split_named(value) for value in values})
    unclear = splits == ""
    if unclear.any() and values != {""}:
        line = unclear.idxmax()
        raise InputError(
            f"{file}, line {line}: {header} is {cells[line]!r}, which is not train, val or test. "
            "Write one of those. If the column is no split, give --column split= with no name."
        )
    return splits


def _marked_labels(columns: pd.DataFrame, file: Path) -> pd.Series:
    """The labels, from a column of 0 and 1 for each class. A row of zeros has no label."""
    if columns.shape[1] < 2:
        raise InputError(
            f"{file} has neither a label column, nor a column for each class that holds only 0 "
            "and 1. Name the label's column with --column label=NAME."
        )
    marks = columns.map(lambda cell: BITS[cell.lower()])
    counts = marks.sum(axis=1)
    if (counts > 1).any():
        line = (counts > 1).idxmax()
        marked = " and ".join(marks.columns[marks.loc[line] == 1])
        raise InputError(
            f"{file}, line {line}: {marked} are both 1. A table with a column for each class must "
            "give an image one class. If one column holds the label, give --column label=NAME."
        )
    return marks.idxmax(axis=1).where(counts == 1, "unlabelled")
