"""Records as tidy data frames: their scores and curves, and summaries over trials."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.tables import constraint_activity
from mbdg_repro.experiments.tables.labels import label, row_for
from mbdg_repro.experiments.tables.tables import (
    MISSING,
    Table,
    earlier_code,
    estimate,
    standard_error,
    trials_among,
)
from mbdg_repro.experiments.tables.warnings import at_the_end

COLUMNS_OF_A_CELL = ["algorithm", "label", "domain"]
HOW_IT_IS_JUDGED = (
    "A constraint binds at a step if its multiplier is over 0 and it is at or over its margin. Its "
    "share of the gradient is the norm of its term's gradient, over the sum of that and the "
    f"risk's. It is active if it bound at {constraint_activity.LEAST_BINDING:.0%} of the steps or "
    f"more, and gave {constraint_activity.LEAST_GRADIENT:.0%} of the gradient or more. Where that "
    "share was not measured, binding is enough for MBDG, and is not for DDG."
)
OF_THE_PRINTED_FORM = (
    "DDG as printed holds the distance's excess over the margin to the margin, so it binds from "
    "about twice the margin. Where a run recorded only that excess, ≤ marks the most that its "
    "distance can have been."
)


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
    """Each row's lead within a trial and over all domains, from `scores` of one step a run.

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


def gains_by_domain(numbers: pd.DataFrame, over: str = "ERM") -> pd.DataFrame:
    """Each row's lead in each domain, within a trial, from `scores` of one step a run."""
    baseline = numbers.loc[numbers["label"] == over, ["domain", "trial", "accuracy"]]
    others = numbers[numbers["label"] != over]
    paired = others.merge(baseline, on=["domain", "trial"], suffixes=("", " of the baseline"))
    paired["gain"] = paired["accuracy"] - paired["accuracy of the baseline"]
    return summarise(paired, COLUMNS_OF_A_CELL, "gain")


def last_steps(records: Sequence[Record], whose: str) -> Table:
    """Each row's held-out accuracy and training loss at the end, as means over its trials."""
    shown = defaults(records) or records
    runs = pd.DataFrame(
        {
            "label": row_for(record.spec, record.title).label,
            "held out": ", ".join(record.spec.held_out),
            "data": f"{record.spec.dataset}, {record.spec.profile} profile",
            "steps": record.spec.steps,
            "accuracy": record.target_accuracy,
            "loss": _training_loss(record),
        }
        for record in shown
    )
    runs = runs.astype({"accuracy": float, "loss": float})
    numbers = runs.groupby(["label", "held out", "data", "steps"], sort=False).mean().reset_index()
    cells = numbers.set_index("label")
    cells["accuracy"] = [estimate(100 * accuracy, np.nan) for accuracy in cells["accuracy"]]
    cells["loss"] = cells["loss"].map("{:.4g}".format, na_action="ignore")
    caption = (
        f"{whose}. Held-out accuracy (%) and training loss at the last step. A classifier's loss "
        "is its cross-entropy, without any penalty."
    )
    return Table(cells, numbers, caption)


def _training_loss(record: Record) -> float | None:
    term = "risk" if "risk" in record.curves else "loss"
    return at_the_end(record, term) if term in record.curves else None


def endings(records: Sequence[Record]) -> pd.DataFrame:
    """A row for each run that has a multiplier: its last scores, and where its constraint stood."""
    constrained = [
        record for record in defaults(records) if constraint_activity.is_constrained(record)
    ]
    frame = scores(constrained).query("last").drop(columns=["step", "last"]).reset_index(drop=True)
    for setting in ("margin", "dual_step"):
        frame[setting] = [record.spec.hyperparameters[setting] for record in constrained]
    frame["distance"] = list(map(_distance, constrained))
    frame["is_a_bound"] = [_is_printed(record) and not record.probes for record in constrained]
    frame["multiplier"] = [at_the_end(record, "multiplier") for record in constrained]
    frame["binding_share"] = list(map(constraint_activity.binding_share, constrained))
    frame["gradient_share"] = list(map(constraint_activity.gradient_share, constrained))
    frame["acted"] = list(map(constraint_activity.acted, constrained))
    return frame


def constraint_table(records: Sequence[Record]) -> Table:
    """Whether each constraint was met, at what price, and whether it changed the training."""
    numbers = endings(records)
    groups = numbers.groupby("label", sort=False)
    cells = groups[["margin", "distance", "multiplier"]].mean().map("{:.3g}".format)
    cells["distance"] = groups["is_a_bound"].any().map({True: "≤ ", False: ""}) + cells["distance"]
    cells["steps that bind"] = groups["binding_share"].mean().map("{:.0%}".format)
    shares = groups["gradient_share"].mean()
    cells["share of the gradient"] = shares.map("{:.1%}".format).where(shares.notna(), MISSING)
    cells["active in"] = groups["acted"].agg(lambda runs: f"{runs.sum()} of {len(runs)}")
    constrained = [record for record in records if record.spec.key in set(numbers["run"])]
    caption = (
        "Means over runs. The distance and the multiplier are those at the end of training. "
        f"{describe(constrained)}."
    )
    notes = [HOW_IT_IS_JUDGED, *([OF_THE_PRINTED_FORM] if any(map(_is_printed, records)) else [])]
    return Table(cells, numbers, caption, notes)


def _is_printed(record: Record) -> bool:
    return record.spec.hyperparameters.get("reading") == "printed"


def _distance(record: Record) -> float:
    """For every form of DDG, the mean error of a pixel."""
    if not _is_printed(record):
        return at_the_end(record, "distance")
    if record.probes:
        return record.probes[-1]["error"]
    return at_the_end(record, "distance") + float(record.spec.hyperparameters["margin"] or 0)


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
    for record, spec in zip(records, specs, strict=True):
        row = (spec.algorithm, label(spec, record.title), *sorted(spec.changed.items()))
        cells[spec.held_out, *row].add(spec.trial)
    trials = trials_among(map(len, cells.values()))
    mark = earlier_code(record.superseded for record in records)
    return f"{kinds[0][0]}, {kinds[0][1]} profile, {trials}{mark}"


def describe_rows(frame: pd.DataFrame) -> str:
    """`describe`, for a frame whose rows have a dataset, a profile and a trial."""
    datasets = " and ".join(frame["dataset"].unique())
    *first, last = frame["profile"].unique()
    profiles = f"{', '.join(first)} and {last} profiles" if first else f"{last} profile"
    cells = frame.groupby([name for name in ("dataset", "label", "domain") if name in frame])
    return f"{datasets}, {profiles}, {trials_among(cells['trial'].nunique())}"


def spread(summary: pd.DataFrame, rows: str, columns: str, digits: int = 1) -> pd.DataFrame:
    """A summary as text cells, "mean ± stderr", in order of first appearance."""
    text = [
        estimate(*pair, digits) for pair in zip(summary["mean"], summary["stderr"], strict=True)
    ]
    if "missing" in summary:
        text = [
            cell + "*" * bool(lacks)
            for cell, lacks in zip(text, summary["missing"].fillna(""), strict=True)
        ]
    wide = summary.assign(text=text).pivot(index=rows, columns=columns, values="text")
    return wide.reindex(index=summary[rows].unique(), columns=summary[columns].unique())
