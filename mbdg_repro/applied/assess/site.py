"""How a site's images differ from those that a run trained on. No label is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch import Tensor

from mbdg_repro.applied.images.image_statistics import MEASURES, Statistics, statistics_of
from mbdg_repro.experiments.datasets.images import ImageBenchmark
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.tables.tables import MISSING, Table, percent

WORDS = {
    "brightness": ("darker", "brighter"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "warmth": ("bluer", "redder"),
    "greenness": ("more purple", "greener"),
    "sharpness": ("less sharp", "sharper"),
    "size": ("smaller", "larger"),
}


@dataclass(frozen=True)
class Site:
    statistics: Statistics
    answers: Mapping[str, float]
    """The share of its images that get each answer."""
    training_statistics: Mapping[str, Statistics]
    """By domain. It is empty if the training images are unknown."""
    training_shares: Mapping[str, float]

    @property
    def differences(self) -> list[str]:
        """Where its middle image is beyond the middle half of every training domain's."""
        words = []
        for measure, (_, median, _) in self.statistics.items() if self.training_statistics else ():
            theirs = [statistics[measure] for statistics in self.training_statistics.values()]
            if median < min(low for low, _, _ in theirs):
                words.append(WORDS[measure][0])
            elif median > max(high for _, _, high in theirs):
                words.append(WORDS[measure][1])
        return words

    def __str__(self) -> str:
        if not self.training_statistics:
            return "The training images are unknown, so these cannot be compared with them."
        if not self.differences:
            return "These images are like the training images in colour, sharpness and size."
        *first, last = self.differences
        listed = f"{', '.join(first)} and {last}" if first else last
        return f"These images are {listed} than those of every training domain."

    def summary(self) -> dict[str, Any]:
        return {
            "differences": self.differences,
            "looks": _medians(self.statistics),
            "training_looks": {
                name: _medians(own) for name, own in self.training_statistics.items()
            },
            "answers": dict(self.answers),
            "training_shares": dict(self.training_shares),
        }

    def tables(self) -> list[Table]:
        medians = [
            _medians(statistics)
            for statistics in (self.statistics, *self.training_statistics.values())
        ]
        names = ["this site", *(f"trained on {name}" for name in self.training_statistics)]
        statistics = pd.DataFrame(medians, names)
        notes = [" ".join(f"{name.capitalize()} is {text}." for name, text in MEASURES.items())]
        rows = {"answers at this site": self.answers, "training images": self.training_shares}
        shares = pd.DataFrame({name: dict(row) for name, row in rows.items() if row}).T
        cells = shares.map(percent, na_action="ignore").fillna(MISSING)
        return [
            Table(
                statistics.map("{:z.1f}".format),
                statistics,
                "The middle image of each site.",
                notes,
            ),
            Table(cells, shares, "The share (%) of each class."),
        ]


def site_of(data: ImageBenchmark, answers: Tensor, classes: Sequence[str], run: Run | None) -> Site:
    statistics = statistics_of(data.some_files(data.domains[0], len(answers)), data.white)
    trained = None if run is None else checkpoints.load(run.training_folder().site_file)
    shares = _shares(answers.bincount(minlength=len(classes)), classes)
    if trained is None:
        return Site(statistics, shares, {}, {})
    return Site(statistics, shares, trained["looks"], _shares(trained["classes"], classes))


def _shares(counts: Tensor, classes: Sequence[str]) -> dict[str, float]:
    return dict(zip(classes, (counts.double() / counts.sum()).tolist(), strict=True))


def _medians(statistics: Statistics) -> dict[str, float]:
    return {measure: median for measure, (_, median, _) in statistics.items()}
