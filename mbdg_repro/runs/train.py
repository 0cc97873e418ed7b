"""Getting a finished run: reuse it, resume it, or train it along with the runs it needs."""

import copy
import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import nn

from mbdg_repro.algorithms import ALGORITHMS, Algorithm, Task
from mbdg_repro.data import Benchmark, Sources
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import InputError, RunError
from mbdg_repro.networks.backbones import TimmNetwork
from mbdg_repro.runs import checkpoints
from mbdg_repro.runs.evaluate import Scorer
from mbdg_repro.runs.loop import Loop
from mbdg_repro.runs.record import Record
from mbdg_repro.runs.run import Run, build, verified_weights
from mbdg_repro.runs.store import RunFolder
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import RunSpec
from mbdg_repro.transformations import Transformation
from mbdg_repro.transformations.fixed import FIXED, ImageFunction, OwnTransformation
from mbdg_repro.transformations.known import KNOWN

log = logging.getLogger(__name__)


def train(spec: RunSpec, data: Benchmark, *, device: str = "auto", progress: bool = True) -> Run:
    """Return the finished run of `spec`, training only what the store lacks.

    Args:
        spec: what `plan` returned.
        data: the benchmark that `spec` was planned on.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        progress: whether to show progress bars.
    """
    return Trainer(data, choose_device(device), progress).train(spec)


@dataclass(frozen=True)
class Trainer:
    """Trains runs on `data`. `backbone` and `function` are the user's own, if a spec names them."""

    data: Benchmark
    device: torch.device
    progress: bool = False
    backbone: nn.Module | None = None
    function: ImageFunction | None = None

    def train(self, spec: RunSpec) -> Run:
        data, folder = self.data, RunFolder.of(spec.key)
        if (data.name, data.fingerprint) != (spec.dataset, spec.fingerprint):
            raise InputError(
                f"The run was planned on {spec.dataset} ({spec.fingerprint}), but was given "
                f"{data.name} ({data.fingerprint}). Plan it again on this data."
            )
        if (record := _finished(folder)) is None:
            record = self._make(spec, folder)
            if self.device.type == "cuda":  # Other processes may be waiting for the card's memory.
                gc.collect()
                torch.cuda.empty_cache()
        return Run(record.model_copy(update={"spec": spec}), folder.path, self.backbone)

    def _make(self, spec: RunSpec, folder: RunFolder) -> Record:
        loop = self._ready(spec)
        with folder.locked():
            try:
                return _finished(folder) or self._complete(loop, folder)
            except Exception as error:  # Compiling can fail in any pass, with any kind of error.
                if not loop.acceleration.compiled or isinstance(error, InputError | RunError):
                    raise
                log.warning("Training without torch.compile: %s", str(error).strip().split("\n")[0])
            # The step that failed may be half taken, so a new model resumes from the checkpoint.
            plain = loop.acceleration.model_copy(update={"compiled": False, "cuda_graphs": False})
            del loop
            loop = self._ready(spec)
            loop.acceleration = plain
            return self._complete(loop, folder)

    def _ready(self, spec: RunSpec) -> Loop:
        """The classifier comes first, so that missing weights show before a G is trained."""
        algorithm = self.untrained(spec)
        if spec.backbone_weights == "pretrained":
            (network,) = (m for m in algorithm.classifier.modules() if type(m) is TimmNetwork)
            with seeded(spec.trial, "pretrained weights"):
                network.load_pretrained()
        return self.loop(algorithm, lambda other: self.train(other).model(str(self.device)))

    def untrained(self, spec: RunSpec) -> Algorithm:
        if spec.plugin and spec.algorithm not in ALGORITHMS:
            import_module(spec.plugin)
        sources = self.data.sources(spec.held_out)
        task = Task(self.data.channels, self.data.classes, sources, self.backbone)
        return build(spec, task).to(self.device)

    def loop(self, algorithm: Algorithm, trained: Callable[[RunSpec], Algorithm]) -> Loop:
        """`algorithm` with its G and its data. `trained` gives the networks of a run it needs."""
        spec, data, names = algorithm.spec, self.data, algorithm.task.sources
        for role, other in {**spec.needs, "generator": spec.generator}.items():
            if other is not None:
                algorithm.use(role, trained(other))
        if spec.transformation is not None:
            if spec.generator is None:
                algorithm.transformation = self._named(spec.transformation, names)
            under: Transformation | None = algorithm.transformation
        elif spec.validation_generator is not None:
            under = trained(spec.validation_generator).as_transformation()
        else:
            under = self._named(spec.validate_under, names) if spec.validate_under else None

        own = [data.domain(name, spec.trial, spec.pixels) for name in names]
        sources = Sources(own, spec.trial, algorithm.needs_partners, spec.augmentation != "none")
        if not algorithm.classifies:
            return Loop(algorithm, sources, None)
        others = [data.domain(n, spec.trial, spec.pixels) for n in data.domains if n not in names]
        return Loop(algorithm, sources, Scorer(algorithm, own + others, under))

    def _named(self, name: str, sources: Sequence[str]) -> Transformation:
        if name == "known":
            return KNOWN[self.data.families[-1]](sources)
        if name in FIXED:
            return FIXED[name]
        if self.function is None:
            raise InputError(f"G is your own ({name}). Hand it to fit(..., transformation=).")
        return OwnTransformation(on_device(self.function, self.device))

    def _complete(self, loop: Loop, folder: RunFolder) -> Record:
        if folder.record_file.exists():
            log.warning("The files in %s are damaged. Training the run again.", folder.path)
        history = loop.run(self.progress)
        weights = {name: tensor.cpu() for name, tensor in loop.algorithm.state_dict().items()}
        record = Record(
            **dict(history),
            spec=loop.spec,
            title=loop.algorithm.title,
            channels=self.data.channels,
            classes=self.data.classes,
            domains=self.data.domains,
            seen={name: len(split) for name, split in loop.sources.splits.items()},
            weights_sha256=checkpoints.digest(weights),
            skipped=dict(self.data.skipped),
        )
        checkpoints.save(folder.weights_file, {"weights": weights})
        folder.write_record(record)
        for checkpoint in folder.checkpoint_files():
            checkpoint.unlink()
        return record


def on_device(function: ImageFunction, device: torch.device) -> ImageFunction:
    """A module is copied, so that the user's own stays where it is."""
    return copy.deepcopy(function).to(device) if isinstance(function, nn.Module) else function


def _finished(folder: RunFolder) -> Record | None:
    record = folder.read_record()
    return None if record is None or verified_weights(folder, record) is None else record
