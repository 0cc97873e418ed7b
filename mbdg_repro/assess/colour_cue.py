"""Whether colour is part of the class, as it is for forest and river. A G must then leave it be."""

from collections.abc import Sequence

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mbdg_repro.data import Benchmark, Split
from mbdg_repro.devices import CPU
from mbdg_repro.inference.predictor import apply_to
from mbdg_repro.training.scoring import balanced_accuracy
from mbdg_repro.transformations.colour import colour_statistics

PIXELS = 16
MOST_IMAGES = 2000
TELLING = 0.2
"""Of the way from guessing to a perfect score."""


class ColourCue:
    """The balanced accuracy of colour alone, on domains that were left out of fitting it."""

    def __init__(self, data: Benchmark, folds: Sequence[Sequence[str]], trial: int) -> None:
        splits = {
            name: data.domain(name, trial, PIXELS, 0).train for fold in folds for name in fold
        }
        splits = {name: _spread(split) for name, split in splits.items()}
        colours = {name: apply_to(colour_statistics, split, CPU) for name, split in splits.items()}
        scores = []
        chances = []
        for fold in folds:
            others = [name for name in splits if name not in fold]
            labels = torch.cat([splits[name].labels for name in others])
            if len(labels.unique()) < 2:
                continue
            model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
            model.fit(torch.cat([colours[name] for name in others]), labels)
            for name in fold:
                truth = splits[name].labels
                answers = torch.from_numpy(model.predict(colours[name]))
                scores.append(balanced_accuracy(answers == truth, truth))
                chances.append(1 / len(truth.unique()))
        self.score = sum(scores) / max(1, len(scores))
        self.chance = sum(chances) / max(1, len(chances))

    @property
    def tells_the_class(self) -> bool:
        return self.score - self.chance > TELLING * (1 - self.chance)

    def __str__(self) -> str:
        found = (
            f"An image's overall colour alone scores {self.score:.0%} on a domain that it was not "
            f"fitted on, where guessing gives {self.chance:.0%}."
        )
        if self.tells_the_class:
            return f"{found} So colour is part of the class, and a G that changes it does harm."
        return f"{found} So colour says little about the class, and a G may change it."


def _spread(split: Split) -> Split:
    return split[:: 1 + len(split) // MOST_IMAGES]
