"""Renaming classes, and refusing names that cannot all mean what they say.

Refused are two spellings of one name, a domain or split that has one class in place of another,
numbers that are shifted between domains, -1 beside 0, and a label that lists several classes.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import pandas as pd

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.experiments.assignments import each_once
from mbdg_repro.experiments.datasets.table import (
    UNLABELLED,
    ImageTable,
    correspond,
    plain_spelling,
    spelt_alike,
    tidy,
)

MAPPING = (
    "Map a name to its common one with --map-class OLD=NEW, or class_map={'OLD': 'NEW'} in Python. "
    "Map it to itself if it really is a class of its own."
)
PLACES_SHOWN = 12
BETWEEN_LABELS = re.compile(r"[|;,+&/]| and ")


def match_classes(table: ImageTable, class_map: Mapping[str, str]) -> ImageTable:
    """A key of `class_map` is a class, or DOMAIN/CLASS for that class in one domain."""
    renames = {tidy(str(old)): tidy(str(new)) for old, new in class_map.items()}
    if renames:
        table = table.with_columns(label=_renamed(table.rows, renames))
    else:
        _require_one_numbering(table.rows)
    table = _without_unlabelled(table)
    confirmed = set(renames.values())
    for column in ("domain", "split"):
        _require_agreement(table.rows, column, confirmed)
    names = set(table.rows["label"].unique())
    kept_apart = {name for name in names if renames.get(name) == name}
    alike = spelt_alike(sorted(names - kept_apart), _plain_class)
    if alike:
        raise InputError(f"{table.source} has the classes {alike}. {MAPPING}")
    for name in sorted(names - confirmed):
        if _lists_several(name, names):
            raise InputError(
                f"{table.source} has the label {name!r}, which seems to list several classes. An "
                f"image can have only one. {MAPPING} To leave its images out, map it to unlabelled."
            )
    if {"-1", "0"} <= names and "-1" not in confirmed:
        raise InputError(
            f"{table.source} has the label -1, which often marks an unlabelled image. Leave out "
            "such images with --map-class=-1=unlabelled, or keep the class with --map-class=-1=-1."
        )
    return table


def split_renames(texts: Iterable[str], table: ImageTable) -> dict[str, str]:
    """OLD=NEW, where either may hold "=": at the first one that has a class before it."""
    pairs = table.rows[["domain", "label"]].drop_duplicates()
    known = {*pairs["label"], *(pairs["domain"] + "/" + pairs["label"])}
    renames = []
    for text in texts:
        places = [place for place, character in enumerate(text) if character == "="]
        place = next((place for place in places if tidy(text[:place]) in known), places[0])
        renames.append((text[:place], text[place + 1 :]))
    return each_once("--map-class", renames)


def _renamed(rows: pd.DataFrame, renames: Mapping[str, str]) -> list[str]:
    qualified = rows["domain"] + "/" + rows["label"]
    for old, new in renames.items():
        if not new:
            raise InputError(f"The class {old!r} is mapped to an empty name.")
        if not (qualified == old).any():
            require_choice("class to map", old, sorted(rows["label"].unique()))
    return [
        renames.get(specific, renames.get(label, label))
        for specific, label in zip(qualified, rows["label"], strict=True)
    ]


def _without_unlabelled(table: ImageTable) -> ImageTable:
    rows = table.rows
    marks = [name for name in rows["label"].unique() if not name or UNLABELLED.fullmatch(name)]
    unlabelled = rows["label"].isin(marks)
    left_out = {tidy(path): "it has no label" for path in rows["path"][unlabelled]}
    return replace(table, rows=rows[~unlabelled], left_out=table.left_out | left_out)


def _lists_several(label: str, names: Iterable[str]) -> bool:
    """Whether a label has a bar, or parts that are classes. "tench, Tinca tinca" is one class."""
    parts = [part.strip("[]'\" ") for part in BETWEEN_LABELS.split(label)]
    if len(list(filter(None, parts))) < 2:
        return False
    classes = {name.strip("[]'\" ").casefold() for name in names}
    are_classes = [part.casefold() in classes for part in parts]
    is_a_list = ";" in label or label.startswith("[")
    return "|" in label or all(are_classes) or (is_a_list and any(are_classes))


def _plain_class(name: str) -> str:
    """One spelling for the singular and the plural, and for tumour and tumor."""
    plain = re.sub(r"(?<=[a-z]{3})our", "or", plain_spelling(name))
    plain = re.sub(r"(?<=[a-z]{2})ies$", "y", plain)
    return re.sub(r"(?<=[a-z]{3})(?<!s)s$|(?<=ss|ch|sh|ox)es$", "", plain)


def _require_one_numbering(rows: pd.DataFrame) -> None:
    """Lists that were made for each domain alone may each number the classes in their own way."""
    if rows["domain"].nunique() < 2 or not all(map(str.isdecimal, rows["label"].unique())):
        return
    folders = [path.rpartition("/")[0].rpartition("/")[2] for path in rows["path"]]
    pairs = rows.assign(folder=folders)[["domain", "folder", "label"]].drop_duplicates()
    if not all(correspond(part["folder"], part["label"]) for _, part in pairs.groupby("domain")):
        return
    for folder, part in pairs.groupby("folder"):
        if folder and part["label"].nunique() > 1:
            where = ", ".join(f"{row.label} in {row.domain}" for row in part.itertuples())
            raise InputError(
                f"The domains' labels do not line up: the folder {folder} has the label {where}. "
                "Open the folder itself, or rename labels with --map-class DOMAIN/OLD=NEW."
            )


def _require_agreement(rows: pd.DataFrame, column: str, confirmed: set[str]) -> None:
    """A place is a domain or a split. One may lack a class, if it has no other in its stead."""
    classes = {place: set(labels) for place, labels in rows.groupby(column)["label"] if place}
    suspects = _shifted(classes) | _in_one_place(classes) | _in_each_others_stead(classes)
    suspects -= confirmed
    if not suspects:
        return
    suspects_first = sorted(classes, key=lambda place: not classes[place] & suspects)
    shown = sorted(suspects_first[:PLACES_SHOWN])
    lines = [f"The {column}s disagree on their class names:"]
    lines += [f"  {place}: {', '.join(sorted(classes[place]))}" for place in shown]
    lines += [f"These may be other names, or shifted numbers: {', '.join(sorted(suspects))}."]
    raise InputError("\n".join([*lines, MAPPING]))


def _in_one_place(classes: Mapping[str, set[str]]) -> set[str]:
    """The classes that one place alone has, if it also lacks one."""
    places = _places_of(classes)
    return {
        name
        for names in classes.values()
        if len(names) < len(places)
        for name in names
        if len(places[name]) == 1
    }


def _in_each_others_stead(classes: Mapping[str, set[str]]) -> set[str]:
    """The pairs of which each place has exactly one. A place of one class has no say."""
    varied = {place: names for place, names in classes.items() if len(names) > 1}
    places = _places_of(varied)
    patterns = {frozenset(found) for found in places.values()}
    return {
        name
        for name, found in places.items()
        if len(found) > 1 and len(varied) - len(found) > 1 and frozenset(varied) - found in patterns
    }


def _shifted(classes: Mapping[str, set[str]]) -> set[str]:
    """The highest number, if one place counts from 0 and another as far from 1."""
    numbered = {frozenset(names) for names in classes.values() if len(names) > 1}
    for count in {len(names) for names in numbered}:
        from_zero = frozenset(str(number) for number in range(count))
        from_one = frozenset(str(number + 1) for number in range(count))
        if {from_zero, from_one} <= numbered:
            return {str(count)}
    return set()


def _places_of(classes: Mapping[str, set[str]]) -> dict[str, set[str]]:
    places = defaultdict(set)
    for place, names in classes.items():
        for name in names:
            places[name].add(place)
    return places
