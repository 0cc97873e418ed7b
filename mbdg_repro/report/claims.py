"""Verdicts on the papers' claims, computed from recorded runs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pandas as pd
from scipy import stats

from mbdg_repro.record import Record
from mbdg_repro.report.cells import row_of
from mbdg_repro.report.frames import TITLES
from mbdg_repro.report.outcomes import Outcome, outcome_of
from mbdg_repro.report.published import published_row
from mbdg_repro.report.selection import Rule
from mbdg_repro.report.tables import MISSING, NOT_RUN, Table, counted

CONFIDENCE = 0.9
"""Of the two-sided interval, so each of its ends is a one-sided test at 5%."""
COLUMNS = ["label", "domain", "trial", "value", "run"]
REPRODUCED, NOT_REPRODUCED, INCONCLUSIVE = "reproduced", "not reproduced", "inconclusive"


@dataclass(frozen=True)
class Effect:
    """A quantity that a claim says is large, in each trial that measured it."""

    values: pd.Series
    runs: Sequence[str] = ()
    scale: str = ""
    rival: str = ""
    """The best of several methods that it was measured against."""

    @property
    def mean(self) -> float:
        return float(self.values.mean()) if len(self.values) else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """Student's. One trial bounds nothing."""
        if (count := len(self.values)) < 2:
            return -math.inf, math.inf
        half = stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * self.values.sem()
        return self.mean - half, self.mean + half

    def __sub__(self, other: "Effect") -> "Effect":
        """Within each trial that has both."""
        values = (self.values - other.values).dropna()
        scale = "; ".join(dict.fromkeys([self.scale, other.scale]))
        return Effect(values, list(dict.fromkeys([*self.runs, *other.runs])), scale)


def verdict(ours: Effect, needed: float = 0.0, published: float = math.nan) -> str:
    """Whether the effect is over `needed`. Failing that, whether `published` is ruled out."""
    if ours.values.empty:
        return NOT_RUN
    low, high = ours.interval
    if low > needed:
        return REPRODUCED
    claimed = needed if math.isnan(published) else max(needed, published)
    return NOT_REPRODUCED if high <= claimed else INCONCLUSIVE


@dataclass(frozen=True)
class Scores:
    """One measure of several methods, where higher is better. `frame` has the `COLUMNS`."""

    frame: pd.DataFrame
    scale: str = ""

    @classmethod
    def of_column(cls, frame: pd.DataFrame, name: str, records: Sequence[Record] = ()) -> Self:
        """`records` give the scale, if `frame` has no "dataset" and "profile". It may be empty."""
        if frame.empty:
            return cls(pd.DataFrame(columns=COLUMNS))
        first = dict(records[0].spec) if records else frame.iloc[0]
        return cls(frame.assign(value=frame[name]), f"{first['dataset']}, {first['profile']}")

    def negated(self) -> Self:
        """For a measure where lower is better."""
        return replace(self, frame=self.frame.assign(value=-self.frame["value"]))

    def of(self, label: str, domains: Sequence[str]) -> Effect:
        """The mean over `domains`, in each trial that has them all."""
        frame = self.frame.reindex(columns=COLUMNS)
        rows = frame[(_short(frame["label"]) == label) & frame["domain"].isin(domains)]
        rows = rows[rows.groupby("trial")["domain"].transform("nunique") == len(domains)]
        return Effect(rows.groupby("trial")["value"].mean(), list(rows["run"]), self.scale)

    def lead(self, label: str, rivals: Sequence[str], domains: Sequence[str]) -> Effect:
        """Over the rival with the best mean. Nothing is measured unless every rival was run."""
        theirs = {name: self.of(name, domains) for name in rivals}
        if any(each.values.empty for each in theirs.values()):
            return Effect(pd.Series(dtype=float))
        best = max(theirs, key=lambda name: theirs[name].mean)
        return replace(self.of(label, domains) - theirs[best], rival=best * (len(rivals) > 1))


def _short(labels: pd.Series) -> pd.Series:
    return labels.astype(str).str.removesuffix(" (learned G)")


def accuracies(records: Sequence[Record], rule: Rule) -> Scores:
    """Held-out accuracy in percent, at the checkpoints that `rule` picks."""
    methods: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in (outcome_of(record) for record in records if rule.reads(record.spec.draw)):
        methods[outcome.method.label].append(outcome)
    rows = [
        (label, cell.name, trial, accuracy, run)
        for label, own in methods.items()
        for cell in row_of(own, rule, own[0].domains)
        for (trial, accuracy), run in zip(cell.accuracies.items(), cell.runs, strict=True)
    ]
    scale = [f"{r.spec.dataset}, {r.spec.profile}, {rule.name}" for r in records[:1]]
    return Scores(pd.DataFrame(rows, columns=COLUMNS), "".join(scale))


def printed(paper: str, dataset: str, selection: str) -> Scores:
    """A paper's means as one trial. The domain "average" is the average that it prints."""
    rows = [
        (title, domain, 0, mean, paper)
        for algorithm, title in TITLES.items()
        for domain, (mean, _) in published_row(dataset, selection, algorithm, [paper])[1].items()
    ]
    return Scores(pd.DataFrame(rows, columns=COLUMNS))


def claim(
    source: str, text: str, ours: Effect, published: Effect | float = math.nan, needed: float = 0.0
) -> dict[str, object]:
    """A row of the claims table. `needed` is what the effect must be over."""
    theirs = published.mean if isinstance(published, Effect) else published
    measured = not ours.values.empty
    low, high = (bound if math.isfinite(bound) else math.nan for bound in ours.interval)
    return {
        "source": source,
        "claim": text,
        "published": theirs,
        "needed": needed,
        "ours": ours.mean,
        "low": low,
        "high": high,
        "n": len(ours.values),
        "rival": ours.rival * measured,
        "verdict": verdict(ours, needed, theirs),
        "scale": ours.scale * measured,
        "runs": " ".join(ours.runs) * measured,
    }


def tabulate(claims: Sequence[dict[str, object]], caption: str) -> Table:
    numbers = pd.DataFrame(claims)
    cells = pd.DataFrame(
        {
            "source": row.source,
            "published": _number(row.published),
            "ours": _number(row.ours) + f" over {row.rival}" * bool(row.rival),
            "interval": MISSING if row.n < 2 else f"{_number(row.low)} to {_number(row.high)}",
            "verdict": row.verdict,
            "scale": f"{row.scale}, {counted(row.n, 'trial')}" if row.n else MISSING,
        }
        for row in numbers.itertuples()
    )
    return Table(cells.set_axis(numbers["claim"]), numbers, caption)


def _number(value: float) -> str:
    return MISSING if math.isnan(value) else f"{value:+z.{2 if abs(value) < 1 else 1}f}"
