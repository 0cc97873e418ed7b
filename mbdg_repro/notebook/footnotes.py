"""Short names for a table's rows, with our departures from a paper in notes below it."""

import re
from dataclasses import replace

from mbdg_repro.experiments.tables.tables import Table

MARKS = "†‡§¶"
LABEL = re.compile(r"([\w-]+) \(([^()]+)\)(, \S+=.*)?")
"""A title, the words in brackets, and any settings: see `label`."""
SHORT = {"with our additions": "ours", "known G: prior knowledge": "known G"}
EXPLAINED = {
    "with our additions": "with our additions, so it is not the paper's method",
    "known G: prior knowledge": "with the benchmark's true G, which is prior knowledge",
}


def with_short_labels(table: Table) -> Table:
    """The CSV keeps the full labels."""
    notes: dict[str, str] = {}
    names = {}
    for name in table.cells.index:
        match = LABEL.fullmatch(str(name))
        if match is None:
            continue
        title, words, settings = match.groups()
        first, *rest = words.split(", ")
        rest += [settings.removeprefix(", ")] if settings else []
        if first not in SHORT and not rest:
            continue
        note = "; ".join([EXPLAINED.get(first, first), *rest])
        mark = notes.setdefault(note, MARKS[len(notes) % 4] * (1 + len(notes) // 4))
        names[name] = f"{title} ({SHORT.get(first, first)}) {mark}"
    return replace(
        table,
        cells=table.cells.rename(index=names),
        notes=[
            *(f"{mark} {note[0].upper()}{note[1:]}." for note, mark in notes.items()),
            *table.notes,
        ],
        traces={
            (names.get(row, row), column): runs for (row, column), runs in table.traces.items()
        },
        best={(names.get(row, row), column) for row, column in table.best},
    )
