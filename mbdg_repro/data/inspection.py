"""What a dataset holds, and what about it could mislead a classifier or its scores."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd
from scipy.stats.contingency import association, chi2_contingency

from mbdg_repro.data.benchmark import Benchmark
from mbdg_repro.data.images import ImageBenchmark
from mbdg_repro.data.listing import tidy

IMBALANCED = 3
"""The largest class of a domain over its smallest."""
ASSOCIATED, BY_CHANCE = 0.2, 0.01
"""Cramér's V between domain and class, and the p-value of the χ² test."""


def inspect(data: Benchmark) -> dict[str, Any]:
    """Counts by domain and class, unusable images, and identical images in different domains."""
    duplicates: list[list[str]] = []
    if isinstance(data, ImageBenchmark):
        rows = data.readable
        counts = Counter(zip(rows["domain"], rows["label"], strict=True))
        shared = rows[rows.groupby("digest")["domain"].transform("nunique") > 1]
        duplicates = sorted(
            sorted(map(tidy, paths)) for _, paths in shared.groupby("digest")["path"]
        )
    else:
        domains = [data.domain(name, trial=0, pixels=7) for name in data.domains]
        counts = Counter(
            (domain.name, data.classes[label])
            for domain in domains
            for split in (domain.train, domain.validation)
            for label in split.labels.tolist()
        )
    report: dict[str, Any] = {
        "name": data.name,
        "layout": data.listing.reading if isinstance(data, ImageBenchmark) else "",
        "classes": list(data.classes),
        "domains": {
            domain: {name: counts[domain, name] for name in data.classes if counts[domain, name]}
            for domain in data.domains
        },
        "skipped": [{"path": path, "reason": reason} for path, reason in data.skipped.items()],
        "duplicates": duplicates,
    }
    table = class_counts(report)
    texts = (getattr(data, "too_dark", None), _imbalance(table), _link(table))
    return report | {"warnings": [text for text in texts if text]}


def class_counts(report: Mapping[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(report["domains"], index=report["classes"]).fillna(0).astype(int)


def _imbalance(counts: pd.DataFrame) -> str | None:
    present = counts.where(counts > 0).dropna(axis=1, how="all")
    ratios = present.max() / present.min()
    if not (ratios >= IMBALANCED).any():
        return None
    own = present[domain := ratios.idxmax()]
    return (
        f"The classes are imbalanced: {domain} has {own.max():,.0f} images of {own.idxmax()} and "
        f"{own.min():,.0f} of {own.idxmin()}. Accuracy can then hide a missed class. Read the "
        "balanced accuracy, and try --set balance_classes=true."
    )


def _link(counts: pd.DataFrame) -> str | None:
    counts = counts.loc[counts.any(axis=1), counts.any()]
    if min(counts.shape) < 2 or association(counts.to_numpy()) < ASSOCIATED:
        return None
    if (test := chi2_contingency(counts, correction=False)).pvalue > BY_CHANCE:
        return None
    name, domain = ((counts - test.expected_freq) / test.expected_freq**0.5).stack().idxmax()
    others = counts.drop(columns=domain).sum(axis=1)
    here, elsewhere = (own[name] / own.sum() for own in (counts[domain], others))
    return (
        f"Classes go with domains: {name} is {here:.0%} of {domain}, and {elsewhere:.0%} of the "
        "others. A classifier can take a domain's look for the class. --set balance_classes=true "
        "evens out the classes that a domain has."
    )


def describe(report: dict[str, Any]) -> str:
    """The report of `inspect`, for reading."""
    counts = class_counts(report)
    lines = [
        f"{report['name']}: {counts.to_numpy().sum():,} images",
        *([f"Read as: {report['layout']}"] if report["layout"] else []),
        "",
        pd.concat([counts, counts.sum().to_frame("(all)").T]).to_string(),
        "",
        f"Unusable images: {len(report['skipped']):,}",
        *(f"  {file['path']}: {file['reason']}" for file in report["skipped"]),
        f"Identical images in different domains: {len(report['duplicates']):,}",
        *(f"  {' = '.join(paths)}" for paths in report["duplicates"]),
        *(f"Warning: {text}" for text in report["warnings"]),
    ]
    return "\n".join(lines)
