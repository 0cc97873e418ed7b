"""What a dataset holds, and what about it could mislead a classifier or its scores."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd
from scipy.stats.contingency import association, chi2_contingency

from mbdg_repro.applied.images.own_images import OwnImages
from mbdg_repro.experiments.datasets.benchmark import Benchmark
from mbdg_repro.experiments.datasets.decoding import NOTES
from mbdg_repro.experiments.datasets.images import ImageBenchmark
from mbdg_repro.experiments.datasets.table import as_rows, tidy

IMBALANCED = 3
"""The largest class of a domain over its smallest."""
ASSOCIATED, BY_CHANCE = 0.2, 0.01
"""Cramér's V between domain and class, and the p-value of the χ² test."""


def inspect(data: Benchmark) -> dict[str, Any]:
    """Counts by domain, class and split, unusable images, groups, copies and warnings."""
    rows = data.readable if isinstance(data, ImageBenchmark) else _rows_of_digits(data)
    counts = Counter(zip(rows["domain"], rows["label"], strict=True))
    report: dict[str, Any] = {
        "name": data.name,
        "layout": data.table.reading if isinstance(data, ImageBenchmark) else "",
        "classes": list(data.classes),
        "domains": {
            domain: {name: counts[domain, name] for name in data.classes if counts[domain, name]}
            for domain in data.domains
        },
        "splits": dict(Counter(filter(None, rows["split"]))),
        "groups": rows["group"][rows["group"] != ""].nunique(),
        "groups_from": None,
        "skipped": [{"path": path, "reason": reason} for path, reason in data.skipped.items()],
        "noted": data.noted if isinstance(data, ImageBenchmark) else {},
        "copies": [],
        "duplicates": [],
        "contradictions": [],
    }
    if isinstance(data, OwnImages):
        report["groups_from"] = data.table.groups_from
        report["copies"] = data.sets_of_copies()
        report["duplicates"] = data.sets_of_copies("domain")
        report["contradictions"] = data.sets_of_copies("label")
    elif isinstance(data, ImageBenchmark):
        shared = rows[rows.groupby("digest")["domain"].transform("nunique") > 1]
        sets = (sorted(map(tidy, paths)) for _, paths in shared.groupby("digest")["path"])
        report["duplicates"] = sorted(sets)
    table = class_counts(report)
    texts = [getattr(data, "too_dark", None), *data.cautions, _one_class(data)]
    texts += [_copies(data, report), _shared_groups(data), _imbalance(table), _link(table)]
    return report | {"warnings": [text for text in texts if text]}


def _rows_of_digits(data: Benchmark) -> pd.DataFrame:
    return as_rows(
        ("", data.classes[label], name, "", "")
        for name in data.domains
        for label in data.domain(name, trial=0, pixels=7).whole.labels.tolist()
    )


def _one_class(data: Benchmark) -> str | None:
    if len(data.classes) > 1:
        return None
    return f"It has only the class {data.classes[0]!r}, so it can be scored, and not trained on."


def _copies(data: Benchmark, report: Mapping[str, Any]) -> str | None:
    if not isinstance(data, OwnImages) or not report["copies"]:
        return None
    return (
        f"Pictures that are there more than once, as identical or near copies: "
        f"{len(report['copies']):,}, of which {len(report['duplicates']):,} in several domains. "
        "So that they flatter no score, a copy of a training image is never scored."
    )


def _shared_groups(data: Benchmark) -> str | None:
    if not isinstance(data, OwnImages):
        return None
    across = {column: data.groups_across(column) for column in ("domain", "split")}
    found = [f"{count:,} in several {column}s" for column, count in across.items() if count]
    if not found:
        return None
    return (
        f"Some groups are on two sides: {' and '.join(found)}. A group that a run trains on is "
        "left out of its scores. If each domain numbers its groups anew, give --groups-by-domain."
    )


def class_counts(report: Mapping[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(report["domains"], index=report["classes"]).fillna(0).astype(int)


def _imbalance(counts: pd.DataFrame) -> str | None:
    present = counts.where(counts > 0).dropna(axis=1, how="all")
    ratios = present.max() / present.min()
    if not (ratios >= IMBALANCED).any():
        return None
    domain = ratios.idxmax()
    sizes = present[domain]
    return (
        f"The classes are imbalanced: {domain} has {sizes.max():,.0f} images of {sizes.idxmax()} "
        f"and {sizes.min():,.0f} of {sizes.idxmin()}. Accuracy can then hide a missed class. Read "
        "the balanced accuracy, and try --set balance_classes=true."
    )


def _link(counts: pd.DataFrame) -> str | None:
    counts = counts.loc[counts.any(axis=1), counts.any()]
    if min(counts.shape) < 2 or association(counts.to_numpy()) < ASSOCIATED:
        return None
    test = chi2_contingency(counts, correction=False)
    if test.pvalue > BY_CHANCE:
        return None
    name, domain = ((counts - test.expected_freq) / test.expected_freq**0.5).stack().idxmax()
    others = counts.drop(columns=domain).sum(axis=1)
    here, elsewhere = (sizes[name] / sizes.sum() for sizes in (counts[domain], others))
    return (
        f"Classes go with domains: {name} is {here:.0%} of {domain}, and {elsewhere:.0%} of the "
        "others. A classifier can take a domain's look for the class. --set balance_classes=true "
        "evens out the classes that a domain has."
    )


def describe(report: dict[str, Any]) -> str:
    """The report of `inspect`, for reading."""
    counts = class_counts(report)
    lines = [f"{report['name']}: {counts.to_numpy().sum():,} images"]
    if report["layout"]:
        lines.append(f"Read as: {report['layout']}")
    if report["splits"]:
        sizes = ", ".join(f"{name} {count:,}" for name, count in sorted(report["splits"].items()))
        lines.append(f"Its own split is kept: {sizes}.")
    if report["groups_from"]:
        source = report["groups_from"]
        lines.append(f"Groups, which stay on one side: {report['groups']:,}, from {source}.")
    lines += ["", pd.concat([counts, counts.sum().to_frame("(all)").T]).to_string(), ""]
    lines.append(f"Unusable images: {len(report['skipped']):,}")
    lines += [f"  {file['path']}: {file['reason']}" for file in report["skipped"]]
    for note, paths in report["noted"].items():
        lines.append(f"{NOTES[note][0]}: {len(paths):,}")
        lines += [f"  {path}" for path in paths]
    within = sorted({*map(tuple, report["copies"])} - {*map(tuple, report["duplicates"])})
    listed = {
        "Identical images or near copies in different domains": report["duplicates"],
        "Identical images or near copies within a domain": within,
        "Copies with different labels": report["contradictions"],
    }
    for title, sets in listed.items():
        lines.append(f"{title}: {len(sets):,}")
        lines += [f"  {' = '.join(paths)}" for paths in sets]
    return "\n".join([*lines, *(f"Warning: {text}" for text in report["warnings"])])
