"""Summaries over trials, and their CSV, Markdown, LaTeX and HTML forms."""

import html
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from statistics import pstdev

import pandas as pd

from mbdg_repro.errors import InputError
from mbdg_repro.record import Record
from mbdg_repro.report import latex
from mbdg_repro.report.frames import scores

MISSING = "–"
NOT_RUN = "not run"
NUMBER = re.compile(r"[+-]?\d[\d.,]*(e[+-]\d+)?(?!\w)")


def standard_error(values: Collection[float]) -> float:
    """DomainBed's: the population standard deviation over √n. One trial has none."""
    known = [value for value in values if not math.isnan(value)]
    return pstdev(known) / len(known) ** 0.5 if len(known) > 1 else math.nan


def summarise(frame: pd.DataFrame, by: Sequence[str], value: str) -> pd.DataFrame:
    """The mean of `value` over trials, with its standard error, n and the runs behind it."""
    if frame.duplicated([*by, "trial"]).any():
        raise InputError("Two runs of one trial fall in the same cell. Give each setting a label.")
    groups = frame.groupby(list(by), sort=False)
    columns = {
        "mean": groups[value].mean(),
        "stderr": groups[value].agg(standard_error),
        "n": groups[value].count(),
        "runs": groups["run"].agg(" ".join),
    }
    return pd.DataFrame(columns).reset_index()


def last_step_accuracy(records: Sequence[Record]) -> pd.DataFrame:
    """Held-out accuracy in percent for each algorithm and domain. No checkpoint is selected."""
    describe(records)
    by = ["dataset", "profile", "algorithm", "label", "domain"]
    return summarise(scores(records).query("last"), by, "accuracy")


def describe(records: Sequence[Record]) -> str:
    """The data, profile and trials behind a table or figure. A mix of these is refused."""
    specs = [record.spec for record in records]
    kinds = sorted({(spec.dataset, spec.profile, spec.fingerprint) for spec in specs})
    if len(kinds) != 1:
        raise InputError(f"Runs of different data or profiles are never pooled. Got: {kinds}.")
    cells: dict[tuple[object, ...], set[int]] = defaultdict(set)
    for spec in specs:
        cells[spec.algorithm, spec.held_out, *sorted(spec.changed.items())].add(spec.trial)
    fewest, most = min(map(len, cells.values())), max(map(len, cells.values()))
    trials = f"{fewest} to " * (fewest < most) + counted(most, "trial")
    return f"{kinds[0][0]}, {kinds[0][1]} profile, {trials}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def count_range(numbers: pd.DataFrame) -> dict[str, str]:
    """For each label: the number of trials in its cells, such as "3" or "1–3"."""
    counts = numbers.groupby("label")["n"].agg(["min", "max"]).itertuples()
    return {label: str(high) if low == high else f"{low}–{high}" for label, low, high in counts}


def estimate(mean: float, stderr: float, digits: int = 1) -> str:
    if math.isnan(mean):
        return MISSING
    return f"{mean:z.{digits}f}" + ("" if math.isnan(stderr) else f" ± {stderr:.{digits}f}")


def spread(summary: pd.DataFrame, rows: str, columns: str, digits: int = 1) -> pd.DataFrame:
    """A summary as text cells, "mean ± stderr", in order of first appearance."""
    text = [
        estimate(*pair, digits) for pair in zip(summary["mean"], summary["stderr"], strict=True)
    ]
    wide = summary.assign(text=text).pivot(index=rows, columns=columns, values="text")
    return wide.reindex(index=summary[rows].unique(), columns=summary[columns].unique())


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
            theirs["", f"published, {row.domain}"][row.label] = printed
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
    """The cells that a notebook sets in bold."""

    def _rows(self) -> list[list[str]]:
        body = self.cells.fillna(MISSING).itertuples()
        return [[str(cell) for cell in row] for row in [("", *self.cells.columns), *body]]

    def _alignment(self) -> str:
        """For each column: r if each of its cells starts with a number, and otherwise l."""
        _, *columns = zip(*self._rows(), strict=True)
        return "l" + "".join("r" if all(map(_is_number, each[1:])) else "l" for each in columns)

    def __repr__(self) -> str:
        header, *body = self._rows()
        widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
        lines = [
            "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in (header, *body)
        ]
        return "\n".join([self.caption, *lines, *self.notes])

    def _repr_html_(self) -> str:
        names, *body = self._rows()
        header = [html.escape(name) for name in names]
        rows = "".join(
            f"<tr>{''.join(map(self._td, repeat(row[0]), names, row))}</tr>" for row in body
        )
        notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in self.notes)
        # The classes stop JupyterLab from reading a dollar sign as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self.caption)}</p><table>'
            f"<thead><tr><th>{'</th><th>'.join(header)}</th></tr></thead>"
            f"<tbody>{rows}</tbody></table>{notes}</div>"
        )

    def _td(self, row: str, column: str, text: str) -> str:
        trace, text = self.traces.get((row, column)), html.escape(text)
        title = f' title="{html.escape(trace)}"' if trace else ""
        return f"<td{title}>{f'<b>{text}</b>' if (row, column) in self.best else text}</td>"

    def to_csv(self) -> str:
        return to_csv(self.numbers)

    def to_markdown(self) -> str:
        header, *body = ([_markdown(cell) for cell in row] for row in self._rows())
        rule = ["---" if side == "l" else "---:" for side in self._alignment()]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
        notes = [f"\n{_markdown(note)}" for note in self.notes]
        return "\n".join([_markdown(self.caption), "", *lines, *notes, ""])

    def to_latex(self) -> str:
        """Needs the booktabs package. With graphicx, a wide table shrinks to fit."""
        return latex.table(self._rows(), self._alignment(), self.caption, self.notes)


def to_csv(frame: pd.DataFrame) -> str:
    return frame.map(_inert).to_csv(index=False, float_format="%.4f", lineterminator="\n")


def _is_number(cell: str) -> bool:
    return cell in (MISSING, NOT_RUN) or NUMBER.match(cell) is not None


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def _inert(cell: object) -> object:
    """Quote text that a spreadsheet would run as a formula. A name like -90% is only a number."""
    if isinstance(cell, str) and re.match(r"[=@\t\r]|[+-](?![\d.]+%?$)", cell):
        return f"'{cell}"
    return cell
