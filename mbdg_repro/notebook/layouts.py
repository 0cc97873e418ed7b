"""Our results in the shape of a paper's table, beside its numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mbdg_repro.core.methods.base import ALGORITHMS
from mbdg_repro.core.transformations.registry import TRANSFORMATIONS
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.tables.accuracy import tabulate
from mbdg_repro.experiments.tables.labels import Row
from mbdg_repro.experiments.tables.published import row_number, with_published
from mbdg_repro.experiments.tables.selection import LAST_STEP, RULES, Rule, outcome_of
from mbdg_repro.experiments.tables.tables import (
    MISSING,
    NOT_RUN,
    Table,
    count_range,
    estimate,
    side_by_side,
)


@dataclass(frozen=True)
class Layout:
    """The table that a notebook answers. Its rows stand whether or not we have run them."""

    dataset: str
    domains: Sequence[str]
    rows: Sequence[str]
    """Algorithms' names, or labels such as "MBDG (cj G)"."""
    paper: str | None = None
    """Whose numbers stand beside ours: "DomainBed", "MBDG" or "DDG"."""
    selection: str = ""
    """The rule behind those numbers."""


def fitting_rule(records: Sequence[Record], wanted: str) -> Rule:
    """The rule `wanted`, if the runs leave it a choice to make. Otherwise the nearest one."""
    searched = any(record.spec.draw for record in records)
    if RULES[wanted].uses_pairs and all(len(record.spec.held_out) == 1 for record in records):
        return RULES["training-domain"] if searched else LAST_STEP
    return LAST_STEP if wanted == "oracle" and not searched else RULES[wanted]


def compare(records: Sequence[Record], rule: Rule, layout: Layout) -> Table:
    """Held-out accuracy under `rule`. A cell without a run says so."""
    outcomes = [outcome_of(record) for record in records if rule.reads(record.spec.draw)]
    dataset = records[0].spec.dataset if records else layout.dataset
    rows: list[dict[str, Any]] = []
    ours = Table(pd.DataFrame(), pd.DataFrame(), f"Held-out accuracy (%) on {dataset}: {NOT_RUN}.")
    domains = list(layout.domains)
    if outcomes:
        alone = {name for o in outcomes if len(o.held_out) == 1 for name in o.held_out}
        domains = [name for name in outcomes[0].domains if name in {*alone, *layout.domains}]
        ours = tabulate(outcomes, rule, domains)
        rows = ours.numbers.query("kind != 'worst'").to_dict("records")
    present = {row[key] for row in rows for key in ("algorithm", "label")}
    wanted = {name: _row_called(name) for name in layout.rows}
    rows += [
        {"dataset": dataset, "algorithm": row.algorithm, "label": row.label}
        | {"domain": domain, "kind": "domain", "mean": math.nan, "stderr": math.nan, "n": 0}
        | {"missing": "every run"}
        for name, row in wanted.items()
        if name not in present
        for domain in domains
    ]
    methods = [*(outcome.method for outcome in outcomes), *wanted.values()]
    as_published = {row.label for row in methods if row.as_published}
    papers = [layout.paper] if layout.paper else []
    is_whole = len(layout.domains) > 1
    numbers = with_published(pd.DataFrame(rows), layout.selection, as_published, papers, is_whole)
    numbers = numbers.sort_values(
        "algorithm", key=lambda names: names.map(row_number), kind="stable"
    )

    caption = ours.caption
    notes = []
    if numbers["published"].notna().any():
        caption += f" Published: {layout.paper}, at full size, {RULES[layout.selection].title}."
    if _incomplete(numbers).any():
        notes.append("* Some of this cell's runs are missing. The CSV lists them.")
    if outcomes and numbers.eval("kind == 'domain' and n == 0").any():
        notes.append(f"{MISSING} This cell has no run.")
    notes += [note for note in ours.notes if not note.startswith("* ")]
    return Table(
        _cells(numbers, MISSING if outcomes else NOT_RUN),
        numbers,
        caption,
        notes,
        ours.traces,
        ours.best,
    )


def beside_paper(records: Sequence[Record], layout: Layout) -> Table:
    """The algorithms of `layout` alone, under its paper's rule or the nearest that they allow."""
    shown = [record for record in records if record.spec.algorithm in layout.rows]
    return compare(shown, fitting_rule(shown, layout.selection), layout)


def _row_called(name: str) -> Row:
    """The row of an algorithm's name, or of the label that it has alone or with one G."""
    if name in ALGORITHMS:
        return Row.of(name)
    usual = (Row.of(algorithm, G) for algorithm in ALGORITHMS for G in (None, *TRANSFORMATIONS))
    return next((row for row in usual if row.label == name), Row(name, name, as_published=False))


def _incomplete(numbers: pd.DataFrame) -> pd.Series:
    return numbers["missing"].str.len().gt(0) & numbers["n"].gt(0)


def _cells(numbers: pd.DataFrame, without_runs: str) -> pd.DataFrame:
    def text(row: Any, star: bool) -> str | None:
        if row.kind == "domain" and not row.n:
            return without_runs
        if row.kind == "published":
            return None
        return estimate(row.mean, row.stderr) + ("*" if star else "")

    texts = map(text, numbers.itertuples(), _incomplete(numbers))
    return side_by_side(numbers, texts, count_range(numbers.query("kind == 'domain' and n > 0")))
