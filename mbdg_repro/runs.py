"""A finished run, and what can be done with it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from torch import Tensor, nn

from mbdg_repro import checkpoints, prediction
from mbdg_repro.algorithms import ALGORITHMS, Algorithm, Learner, Task
from mbdg_repro.data import Benchmark
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.files import PathLike
from mbdg_repro.record import Record
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import RunSpec
from mbdg_repro.store import RunFolder, open_record
from mbdg_repro.transformations import Transformation


@dataclass(frozen=True)
class Run:
    """A finished run: its record, and the folder with its weights."""

    record: Record
    path: Path
    backbone: nn.Module | None = field(default=None, compare=False)
    """The user's own module, if the run has one. Its code is not stored."""

    def __repr__(self) -> str:
        return f"Run({self.record.spec.key})"

    def model(self, device: str = "cpu") -> Learner:
        """The trained networks, frozen and in evaluation mode."""
        record = self.record
        weights = verified_weights(RunFolder(self.path), record)
        if weights is None:
            raise InputError(
                f"The weights in {self.path} are missing or damaged. "
                "Train the run again to rebuild them."
            )
        task = Task(record.channels, record.classes, tuple(record.seen), self.backbone)
        learner = build(record.spec, task)
        try:
            learner.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"The backbone does not fit the weights of {self}: {error}") from None
        return learner.to(choose_device(device)).eval().requires_grad_(False)

    def transformation(self, device: str = "cpu") -> Transformation:
        """The G that this run of "munit" learned."""
        return self.model(device).as_transformation()

    def predict(
        self,
        images: PathLike | Iterable[PathLike],
        *,
        skip_unreadable: bool = False,
        device: str = "auto",
    ) -> pd.DataFrame:
        """The path, label and probability of each image in the given files and folders."""
        paths = [images] if isinstance(images, str | os.PathLike) else images
        return prediction.predict(self._classifier(device), paths, skip_unreadable)

    def evaluate(self, data: Benchmark, *, device: str = "auto") -> pd.DataFrame:
        """Accuracy in each domain. Of the run's own data, only images that it never trained on."""
        return prediction.evaluate_on(self._classifier(device), data)

    def export(self, path: PathLike) -> None:
        """Write the classifier as a file that `torch.export.load` opens without this package."""
        prediction.export(self._classifier("cpu"), Path(path).expanduser())

    def _classifier(self, device: str) -> Algorithm:
        model = self.model(device)
        if not isinstance(model, Algorithm):
            raise InputError(f"{self.record.spec.key} trained no classifier.")
        return model


def open_run(run: str | Path, *, backbone: nn.Module | None = None) -> Run:
    """A finished run, by its name in the store or the path of its folder.

    A run with your own backbone needs a module of the same architecture. Its weights are ignored.
    """
    return Run(open_record(run), RunFolder.find(run).path, backbone)


def verified_weights(folder: RunFolder, record: Record) -> dict[str, Tensor] | None:
    content = checkpoints.load(folder.weights_file)
    if content is None or checkpoints.digest(content["weights"]) != record.weights_sha256:
        return None
    return content["weights"]


def build(spec: RunSpec, task: Task) -> Learner:
    require_choice("algorithm", spec.algorithm, ALGORITHMS)
    with seeded(spec.trial, "initial weights"):
        return ALGORITHMS[spec.algorithm](spec, task)
