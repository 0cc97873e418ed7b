"""A finished run, and its use: on image files, on a dataset, and outside this package."""

import copy
import logging
import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

from mbdg_repro.algorithms import ALGORITHMS, Algorithm, Task
from mbdg_repro.data import Benchmark
from mbdg_repro.data.catalog import INSTALLED, opened
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.inference.export import export
from mbdg_repro.inference.files import predict_files
from mbdg_repro.inference.predictor import Predictor
from mbdg_repro.inference.scores import (
    Part,
    describe_left_out,
    own_parts,
    score_parts,
    unseen_parts,
)
from mbdg_repro.networks.adapter import Adapter
from mbdg_repro.networks.backbones import featurizer_for, own_features
from mbdg_repro.networks.classifiers import Featurizer
from mbdg_repro.plugins import require_loaded
from mbdg_repro.runs import checkpoints
from mbdg_repro.runs.chosen import kept_weights, step_by
from mbdg_repro.runs.evaluate import predictor_of
from mbdg_repro.runs.features import featurized
from mbdg_repro.runs.record import Record
from mbdg_repro.runs.store import RunFolder, open_record
from mbdg_repro.runs.warnings import warnings_of
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import BACKBONE, FEATURES, OWN, RunSpec
from mbdg_repro.system import PathLike
from mbdg_repro.transformations import Transformation
from mbdg_repro.transformations.colour import as_named
from mbdg_repro.transformations.fixed import FIXED, ImageFunction, OwnTransformation
from mbdg_repro.transformations.known import KNOWN

log = logging.getLogger(__name__)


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

    def step(self, selection: str | None = None) -> int:
        """The step that a selection rule picks from this run. By default, the last."""
        return self.record.step if selection is None else step_by(selection, self.record, self.path)

    def model(self, device: str = "cpu", *, selection: str | None = None) -> Algorithm:
        """The trained networks, frozen and in evaluation mode.

        With `selection`, the classifier is that of the rule's step, and any others the last's.
        """
        record, spec = self.record, self.record.spec
        if spec.algorithm in (BACKBONE, FEATURES):
            raise InputError(f"{spec.key} trained nothing. Open a run that was built on it.")
        require_loaded(spec)
        frozen = self._frozen_backbone() if spec.stored_features else None
        given = (self.backbone, record.architecture, frozen.size if frozen else 0)
        algorithm = build(spec, Task(record.channels, record.classes, tuple(record.seen), *given))
        self._load_into(algorithm)
        if (step := self.step(selection)) != record.step:
            algorithm.deployed.load_state_dict(kept_weights(record, self.path, step))
        _attach(frozen, algorithm)
        return algorithm.to(choose_device(device)).eval().requires_grad_(False)

    def transformation(self, device: str = "cpu") -> Transformation:
        """The G that this run learned, was trained with, or else was validated under."""
        spec = self.record.spec
        if spec.name_of_g is None:
            return self.model(device).as_transformation()
        require_loaded(spec)
        learned = self._beside(spec.run_of_g).transformation(device) if spec.run_of_g else None
        own = self.function and on_device(self.function, choose_device(device))
        return transformation_of(spec, tuple(self.record.seen), learned, own)

    def predict(
        self,
        images: PathLike | Iterable[PathLike],
        *,
        skip_unreadable: bool = False,
        device: str = "auto",
        selection: str | None = None,
        probabilities: bool = False,
    ) -> pd.DataFrame:
        """The path, label and probability of each image in the given files and folders.

        `probabilities` adds a column for each class.
        """
        paths = [images] if isinstance(images, str | os.PathLike) else images
        rows = predict_files(self.predictor(device, selection), paths, skip_unreadable)
        return rows if probabilities else rows[["path", "label", "probability"]]

    def evaluate(
        self, data: Benchmark | PathLike, *, device: str = "auto", selection: str | None = None
    ) -> pd.DataFrame:
        """Accuracies, recalls and confusions in each domain, of images that it never trained on."""
        spec, predictor = self.record.spec, self.predictor(device, selection)
        data = predictor.preprocessing.applied_to(opened(data))
        predictor.class_positions(data)
        parts = self.unseen_parts(data)
        for text in describe_left_out(parts):
            log.warning("%s", text)
        if spec.stored_features and data.fingerprint == spec.fingerprint:
            with suppress(InputError):  # Without those runs, the backbone reads the images again.
                parts = own_parts(featurized(data, spec, self._features), spec.held_out)
                assert isinstance(predictor.network, nn.Module)
                _attach(None, predictor.network)
        return score_parts(predictor, parts, data)

    def export(self, path: PathLike, *, selection: str | None = None) -> None:
        """Write the classifier for ONNX Runtime if `path` ends in .onnx, and else for PyTorch."""
        export(self.predictor("cpu", selection), self.step(selection), Path(path).expanduser())

    def predictor(self, device: str = "cpu", selection: str | None = None) -> Predictor:
        model = self.model(device, selection=selection)
        if not model.classifies:
            raise InputError(f"{self.record.spec.key} trained no classifier.")
        return predictor_of(model, self.record.white)

    def unseen_parts(self, data: Benchmark) -> list[Part]:
        """Of the run's own data, or of any other. There, its training images are known by sight."""
        spec = self.record.spec
        if data.fingerprint == spec.fingerprint:
            return own_parts(data.domains_for(spec), spec.held_out)
        traces = checkpoints.load(RunFolder(self.path).images_file)
        if traces is None and data.families[0] == "images":
            log.warning(
                "%s has no list of its training images, so any that this data holds are scored "
                "too. Training it again on its own data writes that list, and takes no step.",
                spec.key,
            )
        return unseen_parts(data, spec.pixels, traces)

    def weights(self) -> dict[str, Tensor]:
        if (weights := verified_weights(RunFolder(self.path), self.record)) is None:
            raise InputError(
                f"The weights in {self.path} are missing or damaged. "
                "Train the run again to rebuild them."
            )
        return weights

    def featurizer(self) -> Featurizer:
        """Of a run that holds a backbone for stored features."""
        record = self.record
        with seeded("initial weights"):
            network = featurizer_for(
                record.spec, record.channels, 0, self.backbone, record.architecture
            )
        self._load_into(network)
        return network

    def _frozen_backbone(self) -> Featurizer:
        frozen = self._beside(self.record.spec.needs[BACKBONE])
        if self.record.built_on not in (None, frozen.record.weights_sha256):
            raise InputError(
                f"{self} was trained on other weights than {frozen} holds now. Remove both and "
                "their features with `mbdg-repro runs remove`, and train it again."
            )
        return frozen.featurizer()

    def _features(self, needed: RunSpec) -> Tensor:
        return self._beside(needed).weights()[FEATURES]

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
            if (record := folder.read_record()) is not None:
                return Run(record, folder.path, self.backbone)
        raise InputError(
            f"{self.record.spec.key} needs the run {needed.key}. Copy that folder next to its own, "
            "or train the run again to rebuild it."
        )


def _nearly_equal(found: list[float], expected: list[float]) -> bool:
    """Other hardware rounds differently."""
    return math.dist(found, expected) <= 0.01 * math.hypot(*expected) + 1e-6


def _attach(backbone: Featurizer | None, networks: nn.Module) -> None:
    """With a backbone in front, an adapter reads images. Without one, it reads stored features."""
    for adapter in [module for module in networks.modules() if isinstance(module, Adapter)]:
        adapter.backbone = backbone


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


def build(spec: RunSpec, task: Task) -> Algorithm:
    require_choice("algorithm", spec.algorithm, ALGORITHMS)
    with seeded(spec.trial, "initial weights"):
        algorithm = ALGORITHMS[spec.algorithm](spec, task)
    if spec.weight_averaging:
        algorithm.start_average()
    return algorithm


def transformation_of(
    spec: RunSpec,
    sources: Sequence[str],
    learned: Transformation | None = None,
    function: ImageFunction | None = None,
) -> Transformation:
    """The G that `spec` names, at its strength. The caller brings a learned or own one."""
    name = str(spec.name_of_g)
    if learned is not None:
        G = as_named(name, learned)
    elif name == "known":
        G = KNOWN[spec.dataset.removesuffix(INSTALLED)](sources)
    elif not name.startswith(OWN):
        require_choice("transformation", name, FIXED)
        G = FIXED[name]
    elif function is not None:
        G = OwnTransformation(function)
    else:
        raise InputError(
            f"G is your own ({name}), and its code is not stored. Hand it to "
            "fit(..., transformation=)."
        )
    return G if spec.strength == 1 else G.at_strength(spec.strength)


def on_device(function: ImageFunction, device: torch.device) -> ImageFunction:
    """A module is copied, so that the user's own stays where it is."""
    return copy.deepcopy(function).to(device) if isinstance(function, nn.Module) else function
