"""Records as tidy data frames: their scores and curves, and summaries over trials."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from mbdg_repro.errors import InputError
from mbdg_repro.report.labels import label
from mbdg_repro.report.tables import Table, counted, earlier_code, estimate, standard_error
from mbdg_repro.report.warnings import at_the_end
from mbdg_repro.store.record import Record

COLUMNS_OF_A_CELL = ["algorithm", "label", "domain"]
AUGMENTED = ("mbdg-da", "ddg-aug")
"""Their cross-entropy also covers generated images, so it cannot be compared with ERM's."""
LEAST_EFFECT = 0.01
"""Of ERM's training loss. A method whose own stays nearer than this has trained as ERM does."""
SURE_EFFECT = 0.06
"""Rounding alone has moved ERM's curve nearly this far: docs/provenance.md has the runs."""


def scores(records: Sequence[Record]) -> pd.DataFrame:
    """One row for each run, evaluation and held-out domain. Accuracies are in percent."""
    return pd.DataFrame(
        identity
        | {
            "domain": domain,
            "step": evaluation.step,
            "last": evaluation.step == record.step,
            "accuracy": 100 * accuracy,
            "validation": 100 * _mean_over(record.seen, evaluation.validation),
        }
        for record, identity in zip(records, map(_identity, records), strict=True)
        for evaluation in record.evaluations
        for domain, accuracy in evaluation.target.items()
    )


def _mean_over(domains: Iterable[str], accuracy: Mapping[str, float]) -> float:
    scored = [accuracy[name] for name in domains if name in accuracy]
    return float(np.mean(scored)) if scored else np.nan


def curves(records: Sequence[Record]) -> pd.DataFrame:
    """One row for each run and logged step, with a column for each term."""
    frames = [pd.DataFrame(record.curves).assign(**_identity(record)) for record in records]
    return pd.concat(frames, ignore_index=True)


def _identity(record: Record) -> dict[str, object]:
    spec = record.spec
    return {
        "run": spec.key,
        "dataset": spec.dataset,
        "profile": spec.profile,
        "algorithm": spec.algorithm,
        "label": label(spec, record.title),
        "trial": spec.trial,
    }


def defaults(records: Sequence[Record]) -> list[Record]:
    """The runs with the default settings that hold out one domain."""
    return [r for r in records if r.spec.draw == 0 and len(r.spec.held_out) == 1]


def unlabelled(records: Sequence[Record]) -> list[Record]:
    """Copies whose rows do not list their settings, for a caption that names them once."""
    specs = [record.spec.model_copy(update={"changed": {}}) for record in records]
    pairs = zip(records, specs, strict=True)
    return [record.model_copy(update={"spec": spec}) for record, spec in pairs]


def balanced(records: Sequence[Record]) -> list[Record]:
    """Copies with balanced accuracy in the place of accuracy, for any table or rule to read."""
    return [
        record.model_copy(
            update={
                "evaluations": [e.model_copy(update=dict(e.balanced)) for e in record.evaluations]
            }
        )
        for record in records
    ]


def gains(numbers: pd.DataFrame, over: str = "ERM") -> pd.DataFrame:
    """From `scores` of one step a run: each row's lead, within a trial and over all domains.

    The "domain" of a gain names its trials. Only gains of the same trials can be compared, so a
    row has one for each set of trials that any row has, if it has those too.
    """
    whole = numbers.groupby(["label", "trial"])["domain"].transform("nunique")
    trials = numbers[whole == whole.max()].groupby(["algorithm", "label", "trial"], sort=False)
    means = trials.agg(accuracy=("accuracy", "mean"), run=("run", " ".join)).reset_index()
    baseline = means[means["label"] == over].set_index("trial")["accuracy"]
    means["gain"] = means["accuracy"] - means["trial"].map(baseline)
    means = means[means["label"] != over].dropna(subset="gain")
    of_rows = means.groupby("label")["trial"].agg(frozenset)
    parts = []
    for wanted in sorted(set(of_rows), key=len, reverse=True):
        has_them = means["label"].map(of_rows).map(wanted.issubset)
        title = f"trial{'s' * (len(wanted) > 1)} {', '.join(map(str, sorted(wanted)))}"
        parts.append(means[has_them & means["trial"].isin(wanted)].assign(domain=title))
    return summarise(pd.concat(parts or [means.assign(domain="")]), COLUMNS_OF_A_CELL, "gain")


def endings(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each run that has a multiplier: its last scores, and where its constraint stood."""
    constrained = [record for record in defaults(records) if "multiplier" in record.curves]
    frame = scores(constrained).query("last").drop(columns=["step", "last"]).reset_index(drop=True)
    for setting in ("margin", "dual_step"):
        frame[setting] = [record.spec.hyperparameters[setting] for record in constrained]
    for term in ("distance", "multiplier"):
        frame[term] = [at_the_end(record, term) for record in constrained]
    return frame


def constraint_table(records: Sequence[Record]) -> Table:
    """Whether each constraint was met, and at what price. A multiplier of 0 changes nothing."""
    numbers = endings(records)
    groups = numbers.groupby("label", sort=False)
    cells = groups[["margin", "distance", "multiplier"]].mean().map("{:.3g}".format)
    cells["largest multiplier"] = groups["multiplier"].max().map("{:.3g}".format)
    cells["runs"] = groups.size()
    caption = f"Means over the last tenth of training, and over runs. {describe(records)}."
    numbers["effect"] = numbers["run"].map(_effects(records))
    if numbers["effect"].isna().all():
        return Table(cells, numbers, caption)
    effects = numbers.groupby("label")["effect"].mean().dropna()
    cells["moved from ERM by"] = effects.map("{:.1%}".format)
    cells["acted to the end"] = effects.combine(groups["multiplier"].mean()[effects.index], acted)
    note = (
        "The last two columns compare the curve of training cross-entropy with that of ERM in the "
        f"same trial. A constraint did not act if that moved by under {LEAST_EFFECT:.0%}, or its "
        f"multiplier ended at 0. Up to {SURE_EFFECT:.0%}, rounding alone could have moved it."
    )
    return Table(cells, numbers, caption, [note])


def acted(effect: float, multiplier: float) -> str:
    if effect <= LEAST_EFFECT or multiplier == 0:
        return "no"
    return "yes" if effect > SURE_EFFECT else "unclear"


def _effects(records: Sequence[Record]) -> dict[str, float]:
    """By run: the mean gap between its cross-entropy and ERM's, as a share of ERM's."""
    erm = {
        (record.spec.held_out, record.spec.trial, record.step): np.array(record.curves["risk"])
        for record in defaults(records)
        if record.spec.algorithm == "erm"
    }
    effects = {}
    for record in defaults(records):
        theirs = erm.get((record.spec.held_out, record.spec.trial, record.step))
        has_the_same_risk = record.spec.algorithm not in AUGMENTED
        if theirs is not None and has_the_same_risk and "multiplier" in record.curves:
            effects[record.spec.key] = np.abs(record.curves["risk"] - theirs).sum() / theirs.sum()
    return effects


def steadiness(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each run, from its curve of held-out accuracy in percent.

    "mean" is the curve's average, which is high if the run learns early. "fall" is its largest
    drop below its best so far.
    """
    curves = scores(records)
    by_run = curves.groupby("run", sort=False)["accuracy"]
    measures = by_run.agg(mean="mean", fall=lambda a: (np.maximum.accumulate(a) - a).max())
    return curves.query("last").drop(columns=["step", "last"]).join(measures, on="run")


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


def describe(records: Sequence[Record]) -> str:
    """The data, profile and trials behind a table or figure. A mix of these is refused."""
    specs = [record.spec for record in records]
    kinds = sorted({(spec.dataset, spec.profile, spec.fingerprint) for spec in specs})
    if len(kinds) != 1:
        raise InputError(f"Runs of different data or profiles are never pooled. Got: {kinds}.")
    cells: dict[tuple[object, ...], set[int]] = defaultdict(set)
    for spec in specs:
        cells[spec.algorithm, spec.held_out, *sorted(spec.changed.items())].add(spec.trial)
    fewest = min(map(len, cells.values()))
    most = max(map(len, cells.values()))
    trials = (f"{fewest} to " if fewest < most else "") + counted(most, "trial")
    mark = earlier_code(record.superseded for record in records)
    return f"{kinds[0][0]}, {kinds[0][1]} profile, {trials}{mark}"


def describe_rows(frame: pd.DataFrame) -> str:
    """`describe`, for a frame whose rows have a dataset, a profile and a trial."""
    datasets = " and ".join(frame["dataset"].unique())
    *first, last = frame["profile"].unique()
    profiles = f"{', '.join(first)} and {last} profiles" if first else f"{last} profile"
    return f"{datasets}, {profiles}, {counted(frame['trial'].nunique(), 'trial')}"


def spread(summary: pd.DataFrame, rows: str, columns: str, digits: int = 1) -> pd.DataFrame:
    """A summary as text cells, "mean ± stderr", in order of first appearance."""
    text = [
        estimate(*pair, digits) for pair in zip(summary["mean"], summary["stderr"], strict=True)
    ]
    wide = summary.assign(text=text).pivot(index=rows, columns=columns, values="text")
    return wide.reindex(index=summary[rows].unique(), columns=summary[columns].unique())
