"""Accuracies from the papers and from DomainBed, for the columns that stand beside ours."""

from pathlib import Path

import pandas as pd

from mbdg_repro.report.tables import estimate

DATASETS = {
    "colored-mnist": "ColoredMNIST",
    "rotated-mnist": "RotatedMNIST",
    "pacs": "PACS",
    "vlcs": "VLCS",
}


def published(paper: str, dataset: str, selection: str, domain: str) -> dict[str, str]:
    """Each algorithm's "mean ± stderr" in percent, under the name that the paper gives it."""
    rows = pd.read_csv(Path(__file__).with_suffix(".csv"), dtype={"domain": str})
    wanted = {
        "paper": paper,
        "dataset": DATASETS.get(dataset.removesuffix("-5k"), dataset),
        "selection": selection.replace("-", "_"),
        "domain": domain[0].upper() if dataset in ("pacs", "vlcs") else domain,
    }
    rows = rows[(rows[list(wanted)] == pd.Series(wanted)).all(axis=1)]
    return {row.algorithm: estimate(row.mean, row.stderr) for row in rows.itertuples()}
