"""A finished run, and its use: on image files, on a dataset, and outside this package."""

import copy
import io
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

from mbdg_repro.algorithms import ALGORITHMS, Algorithm, Task
from mbdg_repro.data import Benchmark
from mbdg_repro.data.catalog import INSTALLED
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.networks.adapter import Adapter
from mbdg_repro.networks.backbones import featurizer_for
from mbdg_repro.networks.classifiers import Featurizer
from mbdg_repro.runs import checkpoints
from mbdg_repro.runs.evaluate import balanced_accuracy, predicted_labels
from mbdg_repro.runs.predict import predict_files
from mbdg_repro.runs.record import FORMAT, Record
from mbdg_repro.runs.store import RunFolder, open_record
from mbdg_repro.runs.warnings import warnings_of
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import BACKBONE, FEATURES, OWN, RunSpec
from mbdg_repro.system import PathLike, write_atomically
from mbdg_repro.transformations import Transformation
from mbdg_repro.transformations.fixed import FIXED, ImageFunction, OwnTransformation
from mbdg_repro.transformations.known import KNOWN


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

    def model(self, device: str = "cpu") -> Algorithm:
        """The trained networks, frozen and in evaluation mode."""
        record, spec = self.record, self.record.spec
        if spec.algorithm in (BACKBONE, FEATURES):
            raise InputError(f"{spec.key} trained nothing. Open a run that was built on it.")
        frozen = self._beside(spec.needs[BACKBONE]).featurizer() if spec.stored_features else None
        given = (self.backbone, record.architecture, frozen.size if frozen else 0)
        algorithm = build(spec, Task(record.channels, record.classes, tuple(record.seen), *given))
        self._load_into(algorithm)
        for adapter in [module for module in algorithm.modules() if isinstance(module, Adapter)]:
            adapter.backbone = frozen
        return algorithm.to(choose_device(device)).eval().requires_grad_(False)

    def transformation(self, device: str = "cpu") -> Transformation:
        """The G that this run learned, was trained with, or else was validated under."""
        spec = self.record.spec
        if spec.name_of_g is None:
            return self.model(device).as_transformation()
        learned = self._beside(spec.run_of_g).transformation(device) if spec.run_of_g else None
        own = self.function and on_device(self.function, choose_device(device))
        return transformation_of(spec, tuple(self.record.seen), learned, own)

    def predict(
        self,
        images: PathLike | Iterable[PathLike],
        *,
        skip_unreadable: bool = False,
        device: str = "auto",
    ) -> pd.DataFrame:
        """The path, label and probability of each image in the given files and folders."""
        paths = [images] if isinstance(images, str | os.PathLike) else images
        return predict_files(self._classifier(device), paths, skip_unreadable)

    def evaluate(
        self, data: Benchmark, *, device: str = "auto", balanced: bool = False
    ) -> pd.DataFrame:
        """Accuracy in each domain. Of the run's own data, only images that it never trained on."""
        model = self._classifier(device)
        spec, known = model.spec, model.task.classes
        if unknown := [name for name in data.classes if name not in known]:
            raise InputError(
                f"{spec.key} knows the classes {', '.join(known)}, but the data also has "
                f"{', '.join(unknown)}. Rename them with class_map when you load it."
            )
        if data.channels != model.task.channels:
            raise InputError(
                f"{spec.key} reads {model.task.channels} channels, not {data.channels}."
            )
        data.prepare(spec.pixels)
        indices, rows = torch.tensor([known.index(name) for name in data.classes]), []
        own = data.fingerprint == spec.fingerprint
        for name in data.domains:
            domain = data.domain(name, spec.trial, spec.pixels)
            if not own:
                part, splits = "all", [domain.train, domain.validation]
            elif name in spec.held_out:
                part, splits = "held out", [domain.train]
            else:
                part, splits = "validation", [domain.validation]
            if hits := [predicted_labels(model, s) == indices[s.labels] for s in splits if len(s)]:
                joined = torch.cat(hits)
                recall = balanced_accuracy(joined, torch.cat([s.labels for s in splits]))
                rows.append((name, part, len(joined), joined.double().mean().item(), recall))
        columns = ["domain", "part", "images", "accuracy", "balanced_accuracy"]
        return pd.DataFrame(rows, columns=columns)[columns if balanced else columns[:-1]]

    def export(self, path: PathLike) -> None:
        """Write the classifier as a file that `torch.export.load` opens without this package."""
        model = self._classifier("cpu")
        example = torch.rand(2, model.task.channels, model.spec.pixels, model.spec.pixels)
        any_batch = {"images": {0: torch.export.Dim.DYNAMIC}}
        program = torch.export.export(model.deployed, (example,), dynamic_shapes=any_batch)
        # Stack traces would put this machine's paths in a file that is meant to be passed on.
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        about = {
            "format": FORMAT,
            "run": model.spec.key,
            "classes": model.task.classes,
            "channels": model.task.channels,
            "pixels": model.spec.pixels,
        }
        buffer = io.BytesIO()
        torch.export.save(program, buffer, extra_files={"about.json": json.dumps(about)})
        write_atomically(Path(path).expanduser(), buffer.getbuffer())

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

    def _load_into(self, network: nn.Module) -> None:
        try:
            network.load_state_dict(self.weights())
        except RuntimeError as error:
            raise InputError(f"The backbone does not fit the weights of {self}: {error}") from None

    def _beside(self, needed: RunSpec) -> "Run":
        """A run that this one builds on: next to its folder, or else in the store."""
        for folder in (RunFolder(self.path.parent / needed.key), RunFolder.of(needed.key)):
            if (record := folder.read_record()) is not None:
                return Run(record, folder.path, self.backbone)
        raise InputError(
            f"{self.record.spec.key} needs the run {needed.key}. Copy that folder next to its own, "
            "or train the run again to rebuild it."
        )

    def _classifier(self, device: str) -> Algorithm:
        model = self.model(device)
        if not model.classifies:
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
        G = learned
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
