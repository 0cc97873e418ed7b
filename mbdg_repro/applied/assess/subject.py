"""The classifier under audit: a run, an exported file, or any function from images to logits."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import Field
from torch import Tensor, nn

from mbdg_repro.applied.shipping.export import open_exported
from mbdg_repro.core.errors import InputError
from mbdg_repro.core.settings import LIMITS, Settings, validate
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.runs.predictor import OfImages, Predictor, Preprocessing
from mbdg_repro.experiments.runs.run import Run, open_run, run_at
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.system import PathLike


class Size(Settings):
    pixels: int = Field(gt=0, le=LIMITS["pixels"])


@dataclass(frozen=True)
class Subject:
    predictor: Predictor
    run: Run | None = None
    """Which knows its training images. An exported file has one if the store still does."""
    is_exported: bool = False


def subject_of(
    model: Run | PathLike | OfImages,
    data: Benchmark,
    pixels: int | None,
    classes: Sequence[str] | None,
    selection: str | None,
    device: str,
) -> Subject:
    if not (callable(model) or isinstance(model, Run | str | os.PathLike)):
        raise InputError(f"audit takes a run, a file or a classifier, not {type(model).__name__}.")
    if not callable(model) and (pixels or classes):
        raise InputError("A run or an exported file knows its pixels and classes. Leave them out.")
    if isinstance(model, str | os.PathLike) and not Path(model).expanduser().is_file():
        model = open_run(os.fspath(model))
    if isinstance(model, Run):
        return Subject(model.predictor(device, selection), model)
    if selection is not None:
        raise InputError("Only a run has checkpoints to select from. Leave out the selection.")
    if isinstance(model, str | os.PathLike):
        predictor, key = open_exported(Path(model).expanduser())
        folder = RunFolder.of(Path(key).name)
        record = folder.read_record()
        run = None if record is None else run_at(record, folder.path)
        return Subject(predictor, run, is_exported=True)
    if pixels is None:
        raise InputError("Say what size of image your classifier reads, with pixels=.")
    if not (classes or data.is_labelled):
        raise InputError("These images have no labels. List your classifier's outputs in classes=.")
    how = Preprocessing(validate(Size, {"pixels": pixels}).pixels, data.channels)
    return Subject(_own_predictor(model, tuple(classes or data.classes), how, device))


def _own_predictor(
    model: OfImages, classes: tuple[str, ...], how: Preprocessing, device: str
) -> Predictor:
    name = getattr(model, "__name__", type(model).__name__)
    place = CPU
    if isinstance(model, nn.Module):
        place = choose_device(device)
        model = copy.deepcopy(model).to(place).eval()

    def checked(images: Tensor) -> Tensor:
        try:
            logits = torch.as_tensor(model(images.clone()))
        except Exception as error:  # The user's classifier may raise anything.
            shape = tuple(images.shape)
            raise InputError(f"{name} fails on images of shape {shape}: {error}") from error
        wanted = (len(images), len(classes))
        if logits.shape != wanted:
            raise InputError(
                f"{name} must give logits of shape {wanted}, not {tuple(logits.shape)}. If it "
                "knows other classes than the data has, list them in `classes`."
            )
        if not logits.isfinite().all():
            raise InputError(f"{name} gave logits that are not finite.")
        return logits

    return Predictor(name, checked, classes, how, place)
