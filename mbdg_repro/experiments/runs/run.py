"""A finished run, and its use: on image files, on a dataset, and outside this package."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType

import pandas as pd
from torch import Tensor, nn

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.methods import Algorithm, Task
from mbdg_repro.core.methods.base import build_algorithm
from mbdg_repro.core.networks.classifiers import Featurizer
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.settings import validate
from mbdg_repro.core.transformations import Transformation
from mbdg_repro.core.transformations.function import ImageFunction, on_device
from mbdg_repro.core.transformations.saving import SUFFIX
from mbdg_repro.experiments.backbones.by_name import featurizer_for, own_features
from mbdg_repro.experiments.datasets import Benchmark, Split
from mbdg_repro.experiments.datasets.catalog import opened
from mbdg_repro.experiments.datasets.decoding import Scale, White
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.plugins import require_loaded
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.runs.predictor import Predictor, predictor_of
from mbdg_repro.experiments.runs.saved_g import origin_of
from mbdg_repro.experiments.runs.scoring import kept_weights, step_by
from mbdg_repro.experiments.runs.transformations import transformation_of
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder, open_record
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.system import PathLike
from mbdg_repro.experiments.tables.warnings import warnings_of


@dataclass(frozen=True)
class Run:
    """A finished run: its record, and the folder with its weights."""

    record: Record
    path: Path
    backbone: nn.Module | None = field(default=None, compare=False)
    """The user's own module, if the run has one. Its code is not stored."""
    function: ImageFunction | None = field(default=None, compare=False)
    """Likewise the user's own G."""

    def __repr__(self) -> str:
        return f"Run({self.record.spec.key})"

    @property
    def warnings(self) -> list[str]:
        """Whether the margin was left unmet or G seems to destroy the class, and what to try."""
        return warnings_of(self.record)

    @property
    def members(self) -> list["Run"]:
        """The trained runs behind its answers. An ensemble has several."""
        return [self]

    def step(self, selection: str | None = None) -> int:
        """The step that a selection rule picks from this run. By default, the last."""
        return self.record.step if selection is None else step_by(selection, self.record, self.path)

    def model(self, device: str = "cpu", *, selection: str | None = None) -> Algorithm:
        """The trained networks, frozen and in evaluation mode.

        With `selection`, the classifier is that of the rule's step, and any others the last's.
        """
        record = self.record
        spec = record.spec
        if not (record.curves or record.title):
            raise InputError(f"{spec.key} trained nothing. Open a run that was built on it.")
        require_loaded(spec)
        inputs = inputs_of(spec)
        inputs.reopen(record, self._beside)
        task = Task(record.channels, record.classes, tuple(record.seen))
        task = inputs.fill_in(task, self.backbone, record.architecture)
        algorithm = build_algorithm(spec.algorithm, spec, task)
        self._load_into(algorithm)
        step = self.step(selection)
        if step != record.step:
            algorithm.deployed.load_state_dict(kept_weights(record, self.path, step))
        inputs.attach(algorithm)
        return algorithm.to(choose_device(device)).eval().requires_grad_(False)

    def transformation(self, device: str = "cpu") -> Transformation:
        """The G that this run learned, was trained with, or else was validated under."""
        spec = self.record.spec
        place = choose_device(device)
        require_loaded(spec)
        G = transformation_of(
            spec,
            tuple(self.record.seen),
            lambda needed: self._beside(needed).transformation(device),
            self.function and on_device(self.function, place),
            RunFolder(self.path),
        )
        if G is None:
            G = self.model(device).as_transformation()
            G.origin = origin_of(spec)
        return G.to(place)

    def predict(
        self,
        images: PathLike | Iterable[PathLike],
        *,
        skip_unreadable: bool = False,
        device: str = "auto",
        selection: str | None = None,
        probabilities: bool = False,
        white: White = None,
    ) -> pd.DataFrame:
        """The path, label and probability of each image in the given files and folders.

        `probabilities` adds a column for each class. `white` is as in `load`, and by default the
        run's own.
        """

        paths = [images] if isinstance(images, str | os.PathLike) else images
        predictor = self._reading(white).predictor(device, selection)
        rows = shipping().predict_files(predictor, paths, skip_unreadable)
        return rows if probabilities else rows[["path", "label", "probability"]]

    def evaluate(
        self,
        data: Benchmark | PathLike,
        *,
        device: str = "auto",
        selection: str | None = None,
        positive: str | None = None,
    ) -> pd.DataFrame:
        """The run's scores in each domain, on images that it never trained on.

        Of two classes, `positive` is the one whose recall is called the sensitivity.

        A row has `domain`, `part`, `images`, `accuracy`, `balanced_accuracy` and `auroc`, and with
        a positive class `sensitivity` and `specificity`. The ends of their 95% intervals are in
        columns such as `accuracy_low`, `balanced_high` and `auroc_low`. `recall` and `confusion`
        are by class. `left_out` counts the images that the run knows.
        """
        return shipping().evaluate(self, self.predictor(device, selection), opened(data), positive)

    def adapt(
        self,
        folder: PathLike,
        labelled: Benchmark | PathLike | None = None,
        *,
        skip_unreadable: bool = False,
        device: str = "auto",
        white: White = None,
    ) -> "Run":
        """A new run for the site of the images in `folder`. This one stays as it is."""
        return shipping().adapt_run(self._reading(white), folder, labelled, skip_unreadable, device)

    def _reading(self, white: White) -> "Run":
        """This run, for images whose white is another than its training images'."""
        checked = validate(Scale, {"white": white}).white or self.record.white
        return replace(self, record=self.record.model_copy(update={"white": checked}))

    def outputs(self, predictor: Predictor, data: Benchmark, images: Split) -> Tensor:
        """The outputs of `predictor`, whose network is this run's."""
        return inputs_of(self.record.spec).outputs(predictor, data, images, self._beside)

    def export(self, path: PathLike, *, selection: str | None = None) -> None:
        """Write the classifier as .onnx, or under another name for PyTorch. .safetensors is G."""
        file = Path(path).expanduser()
        if file.suffix.lower() == SUFFIX:
            return self.transformation().save(file)

        shipping().export_run(self, selection, file)

    def predictor(self, device: str = "cpu", selection: str | None = None) -> Predictor:
        model = self.model(device, selection=selection)
        if not model.classifies:
            raise InputError(f"{self.record.spec.key} trained no classifier.")
        return predictor_of(model, self.record.spec.key, self.record.white)

    def training_folder(self) -> RunFolder:
        """Where the facts about its training images are."""
        return RunFolder(self.path)

    def weights(self) -> dict[str, Tensor]:
        weights = checkpoints.verified_weights(RunFolder(self.path), self.record)
        if weights is None:
            raise InputError(
                f"The weights in {self.path} are missing or damaged. "
                "Train the run again to rebuild them."
            )
        return weights

    def featurizer(self) -> Featurizer:
        """The network of a run that only keeps a backbone's weights."""
        record = self.record
        with seeded("initial weights"):
            network = featurizer_for(
                record.spec, record.channels, 0, self.backbone, record.architecture
            )
        self._load_into(network)
        return network

    def _load_into(self, network: nn.Module) -> None:
        try:
            network.load_state_dict(self.weights())
        except RuntimeError as error:
            raise InputError(f"The backbone does not fit the weights of {self}: {error}") from None
        expected = self.record.own_features
        found = expected and own_features(self.record.spec, network)
        if expected and found and not _nearly_equal(found, expected):
            raise InputError(
                f"With the weights of {self}, this backbone gives other features than it did in "
                "training. Give a module with the code that the run was trained with."
            )

    def _beside(self, needed: RunSpec) -> "Run":
        """A run that this one builds on: next to its folder, or else in the store."""
        for folder in (RunFolder(self.path.parent / needed.key), RunFolder.of(needed.key)):
            record = folder.read_record()
            if record is not None:
                return Run(record, folder.path, self.backbone)
        raise InputError(
            f"{self.record.spec.key} needs the run {needed.key}. Copy that folder next to its own, "
            "or train the run again to rebuild it."
        )


def shipping() -> ModuleType:
    """What uses a finished run is in neither paper, and is imported when it is first called."""
    from mbdg_repro.applied import shipping

    return shipping


def _nearly_equal(found: list[float], expected: list[float]) -> bool:
    """Other hardware rounds differently."""
    return math.dist(found, expected) <= 0.01 * math.hypot(*expected) + 1e-6


def run_at(record: Record, path: Path, backbone: nn.Module | None = None) -> Run:
    if not record.spec.members:
        return Run(record, path, backbone)
    return shipping().CombinedRun(record, path, backbone)


def open_run(run: str | Path, *, backbone: nn.Module | None = None) -> Run:
    """A finished run, by its name in the store or the path of its folder.

    A run with your own backbone needs a module of the same architecture. Its weights are ignored.
    """
    return run_at(open_record(run), RunFolder.find(run).path, backbone)
