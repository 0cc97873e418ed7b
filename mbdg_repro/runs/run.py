"""A finished run, and its use: on image files, on a dataset, and outside this package."""

import io
import json
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

from mbdg_repro.algorithms import ALGORITHMS, Algorithm, Task
from mbdg_repro.data import Benchmark
from mbdg_repro.data.benchmark import from_rgb
from mbdg_repro.data.decoding import UnreadableImageError, read_image, to_square
from mbdg_repro.data.folders import image_files
from mbdg_repro.data.images import describe_files
from mbdg_repro.data.listing import tidy
from mbdg_repro.devices import choose_device, in_precision
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.runs import checkpoints
from mbdg_repro.runs.evaluate import predicted_labels
from mbdg_repro.runs.record import FORMAT, Record
from mbdg_repro.runs.store import RunFolder, open_record
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import RunSpec
from mbdg_repro.system import PathLike, write_atomically
from mbdg_repro.transformations import Transformation

log = logging.getLogger(__name__)

CHUNK = 32


@dataclass(frozen=True)
class Run:
    """A finished run: its record, and the folder with its weights."""

    record: Record
    path: Path
    backbone: nn.Module | None = field(default=None, compare=False)
    """The user's own module, if the run has one. Its code is not stored."""

    def __repr__(self) -> str:
        return f"Run({self.record.spec.key})"

    def model(self, device: str = "cpu") -> Algorithm:
        """The trained networks, frozen and in evaluation mode."""
        record = self.record
        weights = verified_weights(RunFolder(self.path), record)
        if weights is None:
            raise InputError(
                f"The weights in {self.path} are missing or damaged. "
                "Train the run again to rebuild them."
            )
        task = Task(record.channels, record.classes, tuple(record.seen), self.backbone)
        algorithm = build(record.spec, task)
        try:
            algorithm.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"The backbone does not fit the weights of {self}: {error}") from None
        return algorithm.to(choose_device(device)).eval().requires_grad_(False)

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
        return predict_files(self._classifier(device), paths, skip_unreadable)

    def evaluate(self, data: Benchmark, *, device: str = "auto") -> pd.DataFrame:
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
                rows.append((name, part, len(joined), joined.double().mean().item()))
        return pd.DataFrame(rows, columns=["domain", "part", "images", "accuracy"])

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
        return ALGORITHMS[spec.algorithm](spec, task)


def predict_files(
    model: Algorithm, paths: Iterable[PathLike], skip_unreadable: bool
) -> pd.DataFrame:
    files, unreadable = list(_files(paths)), {}
    rows: list[tuple[str, str, float]] = []
    for start in range(0, len(files), CHUNK):
        images = []
        for file in files[start : start + CHUNK]:
            try:
                images.append((tidy(str(file)), to_square(read_image(file), model.spec.pixels)))
            except UnreadableImageError as error:
                unreadable[tidy(str(file))] = str(error)
        if images and (skip_unreadable or not unreadable):
            batch = torch.stack([torch.tensor(image) for _, image in images]) / 255
            with in_precision(model.spec.precision):
                logits = model.predict(from_rgb(batch, model.task.channels).to(model.device))
            best, labels = (part.tolist() for part in logits.softmax(dim=1).max(dim=1))
            names = [model.task.classes[label] for label in labels]
            rows += zip([path for path, _ in images], names, best, strict=True)
    if unreadable and not skip_unreadable:
        raise InputError(
            f"Found {describe_files(unreadable)}\n"
            "Leave them out with --skip-unreadable (skip_unreadable=True in Python)."
        )
    if unreadable:
        log.warning("Left out %s", describe_files(unreadable))
    return pd.DataFrame(rows, columns=["path", "label", "probability"])


def _files(paths: Iterable[PathLike]) -> Iterator[Path]:
    for given in paths:
        if not isinstance(given, str | os.PathLike):
            raise InputError(
                f"predict takes paths, not a {type(given).__name__}. For a tensor of images, "
                "use run.model().predict."
            )
        path = Path(given).expanduser()
        if not path.exists():
            raise InputError(f"There is no image or folder {path}.")
        inside = list(image_files(path)) if path.is_dir() else [()]
        if not inside:
            raise InputError(f"{path} holds no images.")
        yield from (path.joinpath(*parts) for parts in inside)
