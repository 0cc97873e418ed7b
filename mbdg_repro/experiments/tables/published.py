"""Accuracies from the papers and from DomainBed, for the columns that stand beside ours."""

from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

import pandas as pd

from mbdg_repro.experiments.tables.domainbed import DATASETS

NAMES = {"camelyon17": "Camelyon17"} | {
    ours: theirs for theirs, (ours, _) in DATASETS.items() if ours != "camelyon17"
}
DOMAINS = {ours: domains.split() for ours, domains in DATASETS.values()}
DDG_BASELINES = ("erm", "irm", "groupdro", "mixup", "mldg", "coral", "mmd", "dann", "cdann")
"""The baselines of the DDG paper's Table 1."""
BASELINES = (*DDG_BASELINES, "mtl", "sagnet", "arm", "vrex", "rsc")
"""DomainBed's, which the MBDG paper compares with."""
ROWS = (
    *BASELINES,
    *("augmix", "mbdg", "mbda", "mbdg-da", "mbdg-reg"),
    *("ddg", "ddg-aug", "ddg-released", "ddg-aug-released", "erm-paired"),
)
PRINTED_AS = {"ddg-aug": "ddg w/ aug", "ddg-released": "ddg", "ddg-aug-released": "ddg w/ aug"}
"""Where a paper has another name for one of our algorithms."""
KEYS = ["algorithm", "label", "domain"]
COLUMNS = ["published", "published_stderr", "published_in"]
PAPERS = ("DomainBed", "MBDG", "DDG")
"""Where several print a number, the first is taken: the papers copy DomainBed's baselines."""


def row_number(algorithm: str) -> int:
    """An algorithm's place in the papers' tables. Any other algorithm comes last."""
    return [*ROWS, algorithm].index(algorithm)


def published_row(
    dataset: str, selection: str, algorithm: str, papers: Sequence[str] = PAPERS
) -> tuple[str, dict[str, tuple[float, float]]]:
    """The source, and its mean and standard error for each domain and for "average"."""
    rows = _rows(dataset, selection)
    rows = rows[rows["algorithm"].str.lower() == PRINTED_AS.get(algorithm, algorithm)]
    for paper in papers:
        printed = rows[rows["paper"] == paper]
        if len(printed):
            return paper, {row.domain: (row.mean, row.stderr) for row in printed.itertuples()}
    return "", {}


@cache
def _rows(dataset: str, selection: str) -> pd.DataFrame:
    """The published rows, with our names for domains. DDG does not name its hospitals d1 to d5."""
    rows = pd.read_csv(Path(__file__).with_suffix(".csv"), dtype={"domain": str})
    dataset = dataset.removesuffix("-5k")
    rows = rows[rows["dataset"] == NAMES.get(dataset)]
    rows = rows[rows["selection"] == selection.replace("-", "_")]
    initials = {name[0].upper(): name for name in DOMAINS.get(dataset, []) if name[0].isalpha()}
    return rows.assign(domain=rows["domain"].replace(initials | {"Avg": "average"}))


def with_published(
    numbers: pd.DataFrame,
    selection: str,
    labels: Collection[str],
    papers: Sequence[str] = PAPERS,
    with_other_domains: bool = False,
) -> pd.DataFrame:
    """`numbers` with the published value of each cell of `labels`.

    Args:
        with_other_domains: add rows of the kind "published" for columns that we lack, such as d1.
    """
    dataset = numbers["dataset"].iloc[0]
    printed = []
    for algorithm, label in numbers[KEYS[:2]].drop_duplicates().itertuples(index=False):
        source, cells = published_row(
            dataset, selection, algorithm, papers if label in labels else ()
        )
        printed += [(algorithm, label, domain, *cell, source) for domain, cell in cells.items()]
    theirs = pd.DataFrame(printed, columns=[*KEYS, *COLUMNS]).reset_index(names="their_place")
    ours = numbers.drop(columns=COLUMNS, errors="ignore").reset_index(names="place")
    merged = ours.merge(theirs, how="outer" if with_other_domains else "left", on=KEYS)
    merged = merged.fillna({"dataset": dataset, "kind": "published", "n": 0, "published_in": ""})
    merged = merged.astype({"n": int, "published": float, "published_stderr": float})
    return merged.sort_values(["place", "their_place"], ignore_index=True).drop(
        columns=["place", "their_place"]
    )
