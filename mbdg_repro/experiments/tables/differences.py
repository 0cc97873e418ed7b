"""Each row's paired difference from a baseline, as one more column of a table of accuracy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from mbdg_repro.experiments.tables.cells import Cell
from mbdg_repro.experiments.tables.claims import ERROR_RATE, FEWEST_TRIALS, Effect
from mbdg_repro.experiments.tables.labels import Row
from mbdg_repro.experiments.tables.tables import MISSING, Table, signed, standard_error

OF_THE_TABLE = ("dataset", "selection", "sees_target", "profile", "fingerprint")


def with_differences(table: Table, rows: Mapping[Row, Sequence[Cell]], baseline: Row) -> Table:
    """Of the mean over the baseline's domains, within each trial in which both rows have all."""
    domains = [cell.name for cell in rows[baseline] if cell.kind == "domain" and cell.accuracies]
    reference = _mean_over(domains, rows[baseline])
    column = f"difference from {baseline.label}"
    shared = table.numbers.iloc[0][list(OF_THE_TABLE)].to_dict()
    texts = {}
    numbers = []
    for row in (row for row in rows if row != baseline):
        difference = _mean_over(domains, rows[row]) - reference
        low, high = (end if math.isfinite(end) else math.nan for end in difference.interval)
        is_incomplete = any(
            cell.missing for cell in (*rows[row], *rows[baseline]) if cell.name in domains
        )
        texts[row.label] = _in_words(difference, low, high) + ("*" if is_incomplete else "")
        numbers.append(
            shared
            | {"algorithm": row.algorithm, "label": row.label}
            | {"domain": column, "kind": "difference", "n": len(difference.values)}
            | {"mean": difference.mean, "stderr": standard_error(difference.values)}
            | {"low": low, "high": high}
        )
    cells = table.cells.copy()
    ours = table.numbers[["kind", "domain"]].drop_duplicates()
    cells.insert(len(ours), column, pd.Series(texts, dtype=object), allow_duplicates=True)
    note = (
        f"The difference is in points, averaged over {', '.join(domains) or 'no domain'}, and "
        f"paired within each trial. From {FEWEST_TRIALS} pairs on, it has Student's "
        f"{1 - 2 * ERROR_RATE:.0%} interval, which does not allow for the number of rows."
    )
    everything = pd.concat([table.numbers, pd.DataFrame(numbers)], ignore_index=True)
    return replace(table, cells=cells, numbers=everything, notes=[*table.notes, note])


def _mean_over(domains: Sequence[str], cells: Sequence[Cell]) -> Effect:
    own = {cell.name: cell.accuracies for cell in cells if cell.kind == "domain"}
    by_trial = pd.DataFrame({name: own[name] for name in domains}, dtype=float)
    return Effect(by_trial.dropna().mean(axis=1))


def _in_words(difference: Effect, low: float, high: float) -> str:
    if difference.values.empty:
        return MISSING
    if math.isnan(low):
        return f"{signed(difference.mean)} (n = {len(difference.values)})"
    return f"{signed(difference.mean)} ({signed(low)} to {signed(high)})"
