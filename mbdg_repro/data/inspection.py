"""What a dataset holds, and what is wrong with it."""

from collections import Counter
from typing import Any

import pandas as pd

from mbdg_repro.data.benchmark import Benchmark
from mbdg_repro.data.images import ImageBenchmark
from mbdg_repro.data.listing import tidy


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
    return {
        "name": data.name,
        "classes": list(data.classes),
        "domains": {
            domain: {name: counts[domain, name] for name in data.classes if counts[domain, name]}
            for domain in data.domains
        },
        "skipped": [{"path": path, "reason": reason} for path, reason in data.skipped.items()],
        "duplicates": duplicates,
    }


def describe(report: dict[str, Any]) -> str:
    """The report of `inspect`, for reading."""
    counts = pd.DataFrame(report["domains"], index=report["classes"]).fillna(0).astype(int)
    lines = [
        f"{report['name']}: {counts.to_numpy().sum():,} images",
        "",
        pd.concat([counts, counts.sum().to_frame("(all)").T]).to_string(),
        "",
        f"Unusable images: {len(report['skipped']):,}",
        *(f"  {file['path']}: {file['reason']}" for file in report["skipped"]),
        f"Identical images in different domains: {len(report['duplicates']):,}",
        *(f"  {' = '.join(paths)}" for paths in report["duplicates"]),
    ]
    return "\n".join(lines)
