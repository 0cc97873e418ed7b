"""What `audit` found."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from mbdg_repro.applied.assess import pages
from mbdg_repro.applied.assess.pages import PROGRAM, on_data, on_run
from mbdg_repro.applied.assess.site import Site
from mbdg_repro.applied.images.inspection import inspect
from mbdg_repro.applied.shipping.combined import can_join
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.system import PathLike
from mbdg_repro.experiments.tables.tables import Table, percent

NO_ACCURACY = (
    "Without labels, nothing here measures the accuracy. A class that gets far more answers than "
    "you would expect at this site is a sign of trouble."
)
SHOWN = "The images whose predictions moved most, each before and after G."
MEANING = [
    "A transformation G restyles an image, and is meant to keep its class. A flip is an image "
    "whose predicted class changes under G. The distance is the KL divergence between the "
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
    """The result of `audit`. Its public parts are `numbers`, `summary` and `report`."""

    model: str
    data: Benchmark
    numbers: pd.DataFrame
    """transformation, domain, images, flip_rate, distance, and the accuracy before G."""
    worst: dict[str, list[Example]]
    scores: Callable[[], pd.DataFrame]
    run: Run | None
    warnings: list[str]
    words: dict[str, str]
    """For each G: a sentence on what it does."""
    site: Site | None
    """Of a folder without labels."""
    beats_chance: bool | None
    """By its balanced accuracy. None if nothing was scored."""
    only_answer: str | None
    """The class that it gives every image, if it never gives another."""

    def finding(self) -> list[str]:
        """What the model does with these images, and the G that moves its answers most."""
        flips = self._flip_rates()
        most = max(flips, key=lambda name: flips[name])
        accuracy = self._accuracies()["accuracy"]
        if self.only_answer is not None:
            first = (
                f"The model gives one answer, {self.only_answer}, to every image. Unless they are "
                "all of that class, it is of no use here, however seldom it flips. "
                f"{self.site or ''}"
            ).strip()
        elif self.site is not None:
            first = str(self.site)
        elif accuracy is None:
            first = "The model may know all of these images, so its accuracy is not measured."
        else:
            doubt = "" if self.beats_chance else ", which does not show that it beats guessing"
            first = f"The model classifies {accuracy:.0%} of these images correctly{doubt}."
        does = self.words[most].removeprefix(f"The G called {most} ")
        second = f"The model's answers change most, for {flips[most]:.0%} of the images, under"
        return [first, f"{second} the G called {most}, which {does}"]

    def next_command(self, with_paths: bool = True) -> str:
        run = self.run
        if run is None and self.site is None and len(self.data.domains) > 1:
            return on_data("compare", self.data, with_paths)
        if run and self.site is not None and _gains_from_centring(run):
            return on_run("adapt", run, self.data.origin.data if with_paths else "DATA", with_paths)
        if run is None or self.only_answer is not None or self.beats_chance is False:
            return f"{PROGRAM} compare TRAINING_IMAGES"
        if self.beats_chance is None:
            return on_run("evaluate", run, "NEW_LABELLED_IMAGES", with_paths)
        return on_run("export", run, "classifier.pt2", with_paths)

    def _flip_rates(self) -> dict[str, float]:
        return {name: found["flip_rate"] for name, found in self._by_transformation().items()}

    def _by_transformation(self) -> dict[Any, Any]:
        """For each G: its means over all the images, and those of each domain."""
        found = {}
        for name, rows in self.numbers.groupby("transformation", sort=False):
            by_domain = rows.drop(columns=["transformation", "accuracy"]).set_index("domain")
            means = np.average(
                by_domain[["flip_rate", "distance"]], axis=0, weights=by_domain["images"]
            )
            found[name] = dict(zip(("flip_rate", "distance"), means.tolist(), strict=True))
            found[name]["domains"] = by_domain.to_dict("index")
        return found

    def summary(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "dataset": self.data.name,
            "verdict": " ".join(self.finding()),
            "transformations": self._by_transformation(),
            "site": self.site and self.site.summary(),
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
        frame = pd.DataFrame(cells, list(found), [*domains, "together"])
        if summary["accuracy"] is not None:
            frame.loc["accuracy before G (%)"] = list(map(percent, accuracies))
        notes = [*self.words.values(), *(f"Warning: {text}" for text in self.warnings)]
        return Table(
            frame.iloc[:, :1] if len(domains) == 1 else frame, self.numbers, caption, notes
        )

    def report(self, path: PathLike) -> None:
        """Write one HTML file. It holds some of the data's images, and names no file or path."""
        strips = [
            pages.Strip(
                self.words[name],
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
            pages.Section("Finding", self.finding(), command=self.next_command(with_paths=False))
        ]
        if self.site is not None:
            sections.append(pages.Section("This site", [NO_ACCURACY], self.site.tables()))
        sections.append(pages.Section("Sensitivity", MEANING, [self.table()]))
        sections.append(pages.Section("What G does", [SHOWN], strips=strips))
        if self.site is None:
            sections += [pages.of_data(inspect(self.data)), pages.of_scores(self.scores(), about)]
        if self.run is not None and self.run.record.curves:
            sections.append(pages.of_curves(self.run.record))
        pages.write(path, f"What {self.model} is sensitive to", sections)

    def _tables(self) -> list[Table]:
        table = self.table()
        notes = [*table.notes, *self.finding(), f"Next: {self.next_command()}"]
        return [*(self.site.tables() if self.site else []), replace(table, notes=notes)]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self._tables()))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self._tables())


def _gains_from_centring(run: Run) -> bool:
    """`adapt` needs a linear head. It starts again from the original, so it would undo a refit."""
    spec = run.record.spec
    return not spec.hyperparameters.get("labelled") if spec.members else can_join(run.model())
