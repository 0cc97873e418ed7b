"""Tables, and their CSV, Markdown, LaTeX and HTML forms."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, pstdev

import jinja2
import pandas as pd

MISSING = "–"
NOT_RUN = "not run"
PUBLISHED = "published, "
"""How the name of a column of published numbers begins."""
MARKS = {
    "reproduced": ("✔", "#029e73"),
    "not reproduced": ("✘", "#d55e00"),
    "inconclusive": ("?", "#2b8fd4"),
    "not tested": ("○", "#949494"),
}
"""A sign and a colour for each verdict, in HTML."""
LONGEST_UNBROKEN = 22
GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon varphi chi psi omega"
)
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{
        letter: f"$\\{name}$"
        for letter, name in zip("αβγδεζηθικλμνξπρστυφχψω", GREEK.split(), strict=True)
    },
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # The \\ that ends a row would take these two from the start of the next.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "°": r"$^\circ$",
    "−": "$-$",
    "×": r"$\times$",
    "–": "--",
}
NUMBER = re.compile(r"[+-]?\d[\d.,]*(e[+-]\d+)?(?!\w)")


def standard_error(values: Collection[float]) -> float:
    """DomainBed's: the population standard deviation over √n. One trial has none."""
    known = [value for value in values if not math.isnan(value)]
    return pstdev(known) / len(known) ** 0.5 if len(known) > 1 else math.nan


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def trials_among(counts: Iterable[int]) -> str:
    """A caption's "3 trials" or "1 to 3 trials", from the number of trials in each cell."""
    found = [count for count in counts if count] or [0]
    fewest = f"{min(found)} to " if min(found) < max(found) else ""
    return fewest + counted(max(found), "trial")


def earlier_code(commits: Iterable[str | None]) -> str:
    """The end of a caption that names the commits in the runs' `superseded`."""
    marks = list(commits)
    named = sorted(set(filter(None, marks)))
    if not named:
        return ""
    return f", {'' if all(marks) else 'partly '}by earlier code ({', '.join(named)})"


def count_range(numbers: pd.DataFrame) -> dict[str, str]:
    """For each label: the number of trials in its cells, such as "3" or "1–3"."""
    counts = numbers.groupby("label")["n"].agg(["min", "max"]).itertuples()
    return {label: str(high) if low == high else f"{low}–{high}" for label, low, high in counts}


def estimate(mean: float, stderr: float, digits: int = 1) -> str:
    if math.isnan(mean):
        return MISSING
    return f"{mean:z.{digits}f}" + ("" if math.isnan(stderr) else f" ± {stderr:.{digits}f}")


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{100 * share:z.1f}"


def with_interval(share: float, low: float, high: float) -> str:
    return MISSING if math.isnan(share) else f"{percent(share)} ({percent(low)} to {percent(high)})"


def signed(value: float) -> str:
    return MISSING if math.isnan(value) else f"{value:+z.{2 if abs(value) < 1 else 1}f}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def side_by_side(
    numbers: pd.DataFrame, texts: Iterable[str | None], counts: Mapping[str, str]
) -> pd.DataFrame:
    """Our `texts`, one for each row of `numbers`, then n, then the published columns.

    Columns are told apart by their kind, as a user's domain may be called "n" or "worst".
    """
    ours: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    theirs: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for row, text in zip(numbers.itertuples(), texts, strict=True):
        if text is not None:
            ours[row.kind, row.domain][row.label] = text
        if not pd.isna(row.published):
            printed = estimate(row.published, row.published_stderr)
            theirs["", PUBLISHED + row.domain][row.label] = printed
    columns = ours | ({("", "n"): dict(counts)} if counts else {}) | theirs
    cells = pd.DataFrame(list(columns.values()), [name for _, name in columns]).T
    return cells.reindex(numbers["label"].unique())


@dataclass(frozen=True)
class Table:
    """Text cells for reading, and the tidy numbers behind them for the CSV."""

    cells: pd.DataFrame
    numbers: pd.DataFrame
    caption: str
    notes: Sequence[str] = ()
    traces: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """By row and column: the runs behind a cell, which a notebook shows under the pointer."""
    best: Collection[tuple[str, str]] = ()
    """The cells that HTML and LaTeX set in bold."""
    asides: Collection[str] = ()
    """The columns that a notebook sets in small print under each row's name, to save width."""
    label: str = ""
    """What a LaTeX document refers to it by, after `tab:`."""

    def _rows(self) -> list[list[str]]:
        body = self.cells.fillna(MISSING).itertuples()
        return [[str(cell) for cell in row] for row in [("", *self.cells.columns), *body]]

    def _alignment(self) -> str:
        """For each column: r if each of its cells starts with a number, and otherwise l."""
        _, *columns = zip(*self._rows(), strict=True)
        return "l" + "".join("r" if all(map(_is_number, column[1:])) else "l" for column in columns)

    def __repr__(self) -> str:
        header, *body = self._rows()
        widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
        lines = [
            "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in (header, *body)
        ]
        return "\n".join([self.caption, *lines, *self.notes])

    def _repr_html_(self) -> str:
        """Published columns go below ours, so that a window of 1280 pixels shows them all."""
        header, *body = self._rows()
        theirs = [n for n, name in enumerate(header) if name.startswith(PUBLISHED)]
        theirs += [n for n, name in enumerate(header) if name == "published in" and theirs]
        asides = [n for n, name in enumerate(header) if name in self.asides]
        ours = [n for n in range(1, len(header)) if n not in asides]
        parts = [([n for n in ours if n not in theirs or len(theirs) < 3], "")]
        parts += [(theirs, "Published")] if len(theirs) >= 3 else []
        blocks = []
        for columns, title in parts:
            names = [header[n].removeprefix(PUBLISHED if title else "") for n in columns]
            rows = [
                {
                    "cells": [row[0], *(row[n] for n in columns)],
                    "small_print": [row[n] for n in asides if row[n] != MISSING],
                }
                for row in body
                if not title or {row[n] for n in columns} != {MISSING}
            ]
            blocks.append({"header": [title, *names], "body": rows})
        template = templates().get_template("table.html")
        return template.render(vars(self), blocks=blocks, marks=MARKS, longest=LONGEST_UNBROKEN)

    def _render(self, template: str) -> str:
        header, *body = self._rows()
        parts = {"header": header, "body": body, "alignment": self._alignment()}
        return templates().get_template(template).render(vars(self) | parts)

    def to_csv(self) -> str:
        return to_csv(self.numbers)

    def to_markdown(self) -> str:
        return self._render("table.md")

    def to_latex(self) -> str:
        """Needs the booktabs package. With graphicx, a wide table shrinks to fit."""
        return self._render("table.tex")


def to_csv(frame: pd.DataFrame) -> str:
    return frame.map(_inert).to_csv(index=False, float_format="%.4f", lineterminator="\n")


def _is_number(cell: str) -> bool:
    return cell.removesuffix("*") in (MISSING, NOT_RUN) or NUMBER.match(cell) is not None


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mbdg_repro.experiments.tables"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"markdown": _markdown, "latex": _latex, "label": _label}
    return environment


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX_ESCAPES))


def _label(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", text).strip("-")


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def _inert(cell: object) -> object:
    """Quote text that a spreadsheet would run as a formula. A name like -90% is only a number."""
    if isinstance(cell, str) and re.match(r"[=@\t\r]|[+-](?![\d.]+%?$)", cell):
        return f"'{cell}"
    return cell


@dataclass(frozen=True)
class Cell:
    name: str
    kind: str = "domain"
    """Or "average", "worst" or "worst-region"."""
    accuracies: dict[int, float] = field(default_factory=dict)
    """In percent, by trial."""
    runs: list[str] = field(default_factory=list)
    """RUN@STEP for each accuracy."""
    missing: list[str] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return fmean(self.accuracies.values()) if self.accuracies else math.nan

    @property
    def stderr(self) -> float:
        return standard_error(self.accuracies.values())
