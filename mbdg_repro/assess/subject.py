"""The classifier under audit: a run, an exported file, or any function from images to logits."""

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from mbdg_repro.data import Benchmark
from mbdg_repro.devices import CPU, choose_device, in_precision
from mbdg_repro.errors import InputError
from mbdg_repro.runs.export import open_exported
from mbdg_repro.runs.run import Run, classifier_of, open_run
from mbdg_repro.system import PathLike

Logits = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Subject:
    name: str
    function: Logits
    classes: tuple[str, ...]
    channels: int
    pixels: int | None
    device: torch.device = CPU
    run: Run | None = None

    def logits(self, images: Tensor) -> Tensor:
        try:
            with torch.no_grad(), in_precision("float32"):
                logits = torch.as_tensor(self.function(images.to(self.device, copy=True)))
        except Exception as error:  # The user's classifier may raise anything.
            shape = tuple(images.shape)
            raise InputError(f"{self.name} fails on images of shape {shape}: {error}") from error
        if logits.shape != (wanted := (len(images), len(self.classes))):
            raise InputError(
                f"{self.name} must give logits of shape {wanted}, not {tuple(logits.shape)}. If it "
                "knows other classes than the data has, list them in `classes`."
            )
        if not logits.isfinite().all():
            raise InputError(f"{self.name} gave logits that are not finite.")
        return logits.double().cpu()


def subject_of(
    model: Run | PathLike | Logits,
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
        network, spec = classifier_of(model, device, selection), model.record.spec
        known = (network.task.classes, network.task.channels, spec.pixels)
        return Subject(spec.key, network.predict, *known, network.device, model)
    if selection is not None:
        raise InputError("Only a run has checkpoints to select from. Leave out the selection.")
    if isinstance(model, str | os.PathLike):
        function, about = open_exported(file := Path(model).expanduser())
        known = (tuple(about["classes"]), about["channels"], about["pixels"])
        return Subject(file.name, function, *known)
    place = choose_device(device) if isinstance(model, nn.Module) else CPU
    own = copy.deepcopy(model).to(place).eval() if isinstance(model, nn.Module) else model
    name = getattr(model, "__name__", type(model).__name__)
    return Subject(name, own, tuple(classes or data.classes), data.channels, pixels, place)
