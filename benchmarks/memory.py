"""The most memory that each kind of run of a profile takes on a card, counted on the meta device.

    python benchmarks/memory.py --memory 12

The split is chosen as training chooses it. The peak is then counted again at a step that also
measures the constraint's share of the gradient, which keeps more. No card is needed.
"""

import argparse
import os
import tempfile
from unittest.mock import patch

import pandas as pd

from mbdg_repro.core.methods import Algorithm
from mbdg_repro.experiments.devices import Card
from mbdg_repro.experiments.runs import rehearsal
from mbdg_repro.experiments.tables.labels import label
from mbdg_repro.notebook.parameters import declared_parameters, find_notebooks
from mbdg_repro.notebook.planning import requests_of


def kinds_of_run(profile: str) -> dict:
    kinds = {}
    for notebook in find_notebooks([]):
        if "dry_run" not in declared_parameters(notebook):
            continue
        for request in requests_of(notebook, {"profile": profile}):
            for spec in (run for each in request.specs for run in (each, *each.prerequisites)):
                images = spec.batch_size * len(request.data.sources(spec.held_out))
                kind = (label(spec), spec.backbone, spec.pixels, images)
                kinds.setdefault(kind, (spec, request.data))
    return kinds


def measure(spec, data, card: Card) -> dict:
    counts = rehearsal.count(spec, data, card)
    with (
        patch.object(Algorithm, "probed", {}),
        patch.object(rehearsal, "SPLITS", (counts.split,)),
    ):
        probed = rehearsal.count(spec, data, Card(0, card.has_bfloat16))
    operations = counts.step.operations
    return {
        "GB": probed.peak_bytes / 1e9,
        "images a pass": counts.split,
        "float32 share": 1 - counts.step.in_bfloat16 / operations if operations else 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=float, default=12, help="of the card, in GB")
    parser.add_argument("--profile", default="gpu")
    given = parser.parse_args()
    rows = {}
    for kind, (spec, data) in kinds_of_run(given.profile).items():
        rows[kind] = {
            (precision, name): value
            for precision in ("bfloat16", "float32")
            for name, value in measure(
                spec, data, Card(1e9 * given.memory, precision == "bfloat16")
            ).items()
        }
    table = pd.DataFrame(rows).T.drop(columns=("float32", "float32 share"))
    table.index.names = ["method", "backbone", "pixels", "images"]
    print(table.sort_values(("float32", "GB")).round(2).to_string())
    print(f"The largest peak is {table.xs('GB', axis=1, level=1).max(axis=None):.1f} GB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["MBDG_HOME"] = home
        main()
