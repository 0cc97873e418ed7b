"""What `audit` found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from mbdg_repro.assess import pages
from mbdg_repro.data import Benchmark
from mbdg_repro.data.inspection import inspect
from mbdg_repro.inference.run import Run
from mbdg_repro.report.tables import Table, percent
from mbdg_repro.system import PathLike

MEANING = [
    "A transformation G redraws an image, and is meant to keep its class. A flip is an image whose "
    "predicted class changes under one draw of G. The distance is the KL divergence between the "
    "two predictions, in nats: MBDG's paper asks for a mean under 0.025.",
    "A flip is a fault only if G kept the class. Where colour is the class, a colour G flips.",
]


@dataclass(frozen=True)
class Example:
    images: Tensor
    """(2, C, H, W): before and after G."""
    answers: list[str]
    distance: float
    domain: str = ""


@dataclass(frozen=True, repr=False)
class Audit:
    """Its public parts are `numbers`, `summary` and `report`."""

    model: str
    data: Benchmark
    numbers: pd.DataFrame
    """transformation, domain, images, flip_rate, distance, and the accuracy before G."""
    worst: dict[str, list[Example]]
    scores: Callable[[], pd.DataFrame]
    run: Run | None
    warnings: list[str]

    def summary(self) -> dict[str, Any]:
        """For each G: its means over all the images, and those of each domain."""
        found = {}
        for name, rows in self.numbers.groupby("transformation", sort=False):
            by_domain = rows.drop(columns=["transformation", "accuracy"]).set_index("domain")
            means = np.average(
                by_domain[["flip_rate", "distance"]], axis=0, weights=by_domain["images"]
            )
            found[name] = dict(zip(("flip_rate", "distance"), means.tolist(), strict=True))
            found[name]["domains"] = by_domain.to_dict("index")
        return {
            "model": self.model,
            "dataset": self.data.name,
            "transformations": found,
            **self._accuracies(),
            "warnings": self.warnings,
        }

    def _accuracies(self) -> dict[str, Any]:
        rows = self.numbers.drop_duplicates("domain").dropna(subset="accuracy")
        together = (
            float(np.average(rows["accuracy"], weights=rows["images"])) if len(rows) else None
        )
        by_domain = dict(zip(rows["domain"], rows["accuracy"], strict=True))
        return {"accuracy": together, "accuracy_by_domain": by_domain}

    def table(self) -> Table:
        summary = self.summary()
        domains = self.numbers["domain"].unique()
        found = summary["transformations"]
        accuracies = [*map(summary["accuracy_by_domain"].get, domains), summary["accuracy"]]
        cells = [
            [
                f"{percent(c['flip_rate'])} ({c['distance']:.3f})"
                for c in (*g["domains"].values(), g)
            ]
            for g in found.values()
        ]
        caption = (
            "Predictions that each G flips (%), and in brackets their mean distance. "
            f"{self.model} on {self.data.name}, up to {self.numbers['images'].max()} images of "
            "each domain."
        )
        cells.append(list(map(percent, accuracies)))
        frame = pd.DataFrame(cells, [*found, "accuracy before G (%)"], [*domains, "together"])
        return Table(frame, self.numbers, caption, [f"Warning: {text}" for text in self.warnings])

    def report(self, path: PathLike) -> None:
        """Write one HTML file, which holds some of the data's images."""
        strips = [
            pages.Strip(
                f"{name}: the predictions that moved most",
                [
                    pages.Pictures(f"{e.domain}, distance {e.distance:.2g}", e.images, e.answers)
                    for e in examples
                ],
            )
            for name, examples in self.worst.items()
        ]
        about = (
            "Of images that the run did not train on."
            if self.run
            else "Of every image. If the classifier trained on some, these scores flatter it."
        )
        sections = [
            pages.Section("Sensitivity", MEANING, [self.table()]),
            pages.Section("What G does", ["Each image, and then its copy after G."], strips=strips),
            pages.of_data(inspect(self.data)),
            pages.of_scores(self.scores(), about),
            *([pages.of_curves(self.run.record)] if self.run else []),
        ]
        pages.write(path, f"What {self.model} is sensitive to", sections)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()
