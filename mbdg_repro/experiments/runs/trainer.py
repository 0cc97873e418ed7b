"""Getting a finished run: reuse it, resume it, or train it along with the runs it needs."""

import gc
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mbdg_repro.core.augmentation import AUGMENTATIONS
from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.core.methods import Algorithm, Task
from mbdg_repro.core.methods.base import build_algorithm
from mbdg_repro.core.methods.munit import MUNIT
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations import Transformation
from mbdg_repro.core.transformations.function import ImageFunction, on_device
from mbdg_repro.experiments.backbones.by_name import (
    featurizer_for,
    load_pretrained,
)
from mbdg_repro.experiments.datasets import Benchmark, Domain, Sources
from mbdg_repro.experiments.datasets.catalog import opened
from mbdg_repro.experiments.datasets.images import ImageBenchmark
from mbdg_repro.experiments.devices import choose_device, require_a_gpu
from mbdg_repro.experiments.failures import explaining_interrupts, explaining_memory
from mbdg_repro.experiments.plugins import load_as_planned
from mbdg_repro.experiments.profiles import is_full_size
from mbdg_repro.experiments.runs.acceleration import after_failure
from mbdg_repro.experiments.runs.equivalent_runs import adopt_equivalent, equivalent_of
from mbdg_repro.experiments.runs.inputs import Inputs, inputs_of
from mbdg_repro.experiments.runs.loop import Callback, Loop, environment_of, replay
from mbdg_repro.experiments.runs.revisions import require_current
from mbdg_repro.experiments.runs.run import Run, shipping
from mbdg_repro.experiments.runs.saved_g import keep_a_copy
from mbdg_repro.experiments.runs.scoring import Scorer
from mbdg_repro.experiments.runs.transformations import checks_of, roles_of_g, transformation_of
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.progress import note_as_begun
from mbdg_repro.experiments.store.record import History, Record
from mbdg_repro.experiments.system import PathLike
from mbdg_repro.experiments.tables.warnings import warn_of

log = logging.getLogger(__name__)


def train(
    spec: RunSpec,
    data: Benchmark | PathLike,
    *,
    device: str = "auto",
    progress: bool = True,
    callback: Callback | None = None,
) -> Run:
    """Return the finished run of `spec`, training only what the store lacks.

    Args:
        spec: what `plan` returned.
        data: the benchmark that `spec` was planned on.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        progress: whether to show progress bars.
        callback: called with each logged step and a dictionary of what was measured there.
    """
    require_a_gpu_for([spec], device)
    run = Trainer(opened(data), choose_device(device), progress).train(spec, callback)
    warn_of([run.record])
    return run


@dataclass(frozen=True)
class Trainer:
    """Trains runs on `data`. `backbone` and `function` are the user's own, if a spec names them."""

    data: Benchmark
    device: torch.device
    progress: bool = False
    backbone: nn.Module | None = None
    function: ImageFunction | None = None

    def train(self, spec: RunSpec, callback: Callback | None = None) -> Run:
        data = self.data
        if (data.name, data.fingerprint) != (spec.dataset, spec.fingerprint):
            raise InputError(
                f"The run was planned on {spec.dataset} ({spec.fingerprint}), but was given "
                f"{data.name} ({data.fingerprint}). Plan it again on this data."
            )
        folder = RunFolder.of(spec.key)
        record = _finished(folder)
        if record is None:
            load_as_planned(spec)
            require_current(spec, data)
            record = adopt_equivalent(spec)
        if record is None:
            with explaining_memory(), explaining_interrupts():
                record = self._make(spec, folder, callback)
            self._free_the_gpu()  # Other processes may be waiting for its memory.
        else:
            replay(record, callback)
            self._mend(spec, record, folder)
        return Run(as_asked(record, spec, data), folder.path, self.backbone, self.function)

    def _mend(self, spec: RunSpec, record: Record, folder: RunFolder) -> None:
        """Rebuild what a finished run is opened with, if that is missing or damaged."""
        for role, run in spec.needs.items():
            if role in roles_of_g(spec).values() or not run.learns:
                self.train(run)
        with suppress(RunError, InputError):  # A store that is only read still serves.
            keep_a_copy(spec, folder)
            self._after_training(record, folder, afresh=False)

    def _after_training(self, record: Record, folder: RunFolder, afresh: bool) -> None:
        if record.evaluations and isinstance(self.data, ImageBenchmark):
            run = Run(record, folder.path, self.backbone)
            shipping().describe_training_images(run, self.data, str(self.device), afresh)

    def _make(self, spec: RunSpec, folder: RunFolder, callback: Callback | None) -> Record:
        if not spec.learns:
            with folder.locked():
                return _finished(folder) or self._keep_backbone(spec, folder)
        inputs = inputs_of(spec)
        inputs.open(self.train, self.device, self.progress)
        loop = self._ready(inputs)
        with folder.locked():
            while True:
                try:
                    return _finished(folder) or self._complete(loop, inputs, callback)
                except Exception as error:
                    how = after_failure(loop.acceleration, error, self.device)
                    if how is None:
                        raise
                # The step that failed may be half taken, so a new model resumes from a checkpoint.
                del loop
                self._free_the_gpu()
                loop = self._ready(inputs)
                loop.acceleration = how

    def _free_the_gpu(self) -> None:
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def _ready(self, inputs: Inputs) -> Loop:
        """The classifier comes first, so that missing weights show before a G is trained."""
        spec = inputs.spec
        algorithm = self.untrained(inputs)
        if spec.backbone_weights == "pretrained":
            with seeded(spec.trial, "pretrained weights"):
                load_pretrained(algorithm.classifier)
        return self.loop(inputs, algorithm, lambda run: self.train(run).model(str(self.device)))

    def untrained(self, inputs: Inputs) -> Algorithm:
        spec = inputs.spec
        task = Task(self.data.channels, self.data.classes, self.data.sources(spec.held_out))
        task = inputs.fill_in(task, self.backbone, inputs.architecture)
        return build_algorithm(spec.algorithm, spec, task).to(self.device)

    def loop(
        self, inputs: Inputs, algorithm: Algorithm, trained: Callable[[RunSpec], Algorithm]
    ) -> Loop:
        """`algorithm` with its G and its data. `trained` gives the networks of a run it needs."""
        spec = inputs.spec
        for role in algorithm.needs(spec):
            algorithm.use(role, trained(spec.needs[role]))
        G = transformation_of(
            spec,
            algorithm.task.sources,
            lambda run: trained(run).as_transformation(),
            self.function and on_device(self.function, self.device),
        )
        if not algorithm.classifies:
            return _loop(spec, algorithm, None, self.data.sources_for(spec))
        domains, of_inputs = inputs.domains(self.data, G and G.to(self.device))
        loop = _loop(spec, algorithm, of_inputs, domains)
        loop.g_of_images = G
        return loop

    def _complete(self, loop: Loop, inputs: Inputs, callback: Callback | None) -> Record:
        spec = loop.spec
        folder = loop.folder
        _say_if_damaged(folder)
        note_as_begun(folder, spec)
        keep_a_copy(spec, folder)
        history = loop.run(self.progress, callback)
        kept = loop.scorer.candidates if loop.scorer else {}
        for step, weights in kept.items():
            checkpoints.save(folder.kept_file(step), {"weights": weights})
        about: dict[str, Any] = {
            "title": loop.algorithm.title,
            "seen": {name: len(split) for name, split in loop.sources.splits.items()},
            "kept": {step: checkpoints.digest(weights) for step, weights in kept.items()},
        }
        algorithm = loop.algorithm
        G = algorithm.as_transformation() if isinstance(algorithm, MUNIT) else loop.g_of_images
        about["g_checks"] = checks_of(G, spec, self.data, self.device)
        if loop.scorer is not None:
            about["left_out"] = loop.scorer.left_out
            about["under_g"] = loop.scorer.training_images_under_g()
            about["cautions"] = self.data.cautions
        return self._write(inputs, history, algorithm, about)

    def _keep_backbone(self, spec: RunSpec, folder: RunFolder) -> Record:
        _say_if_damaged(folder)
        with seeded("pretrained weights"):
            network = featurizer_for(spec, self.data.channels, own=self.backbone)
            if spec.backbone_weights == "pretrained":
                load_pretrained(network)
        history = History(environments=[environment_of(self.device)])
        return self._write(inputs_of(spec), history, network, {"seen": {}})

    def _write(
        self, inputs: Inputs, history: History, networks: nn.Module, about: dict[str, Any]
    ) -> Record:
        spec = inputs.spec
        folder = RunFolder.of(spec.key)
        weights = {name: tensor.cpu() for name, tensor in networks.state_dict().items()}
        record = Record(
            **dict(history) | about | inputs.about(networks),
            spec=spec,
            architecture=inputs.architecture,
            channels=self.data.channels,
            classes=self.data.classes,
            domains=self.data.domains,
            weights_sha256=checkpoints.digest(weights),
            skipped=dict(self.data.skipped),
            identical=self.data.identical(spec.held_out) if history.evaluations else 0,
            white=self.data.white,
        )
        checkpoints.save(folder.weights_file, {"weights": weights})
        self._after_training(record, folder, afresh=True)
        folder.write_record(record)
        for checkpoint in folder.checkpoint_files():
            checkpoint.unlink()
        folder.progress_file.unlink(missing_ok=True)
        return record


def require_a_gpu_for(specs: Iterable[RunSpec], device: str) -> None:
    """Require a GPU if any of these runs has the papers' size and must be trained."""
    for spec in specs:
        if is_full_size(spec.profile) and not (
            RunFolder.of(spec.key).read_record() or equivalent_of(spec)
        ):
            return require_a_gpu(spec.profile, device)


def as_asked(record: Record, spec: RunSpec, data: Benchmark) -> Record:
    """The record with what its key leaves out, and what an earlier release did not count."""
    identical = data.identical(spec.held_out) if record.evaluations else 0
    return record.model_copy(update={"spec": spec, "identical": identical})


def _loop(
    spec: RunSpec, algorithm: Algorithm, G: Transformation | None, domains: Sequence[Domain]
) -> Loop:
    """Only the source domains' training splits reach the algorithm."""
    if G is not None and spec.transformation is not None:
        algorithm.transformation = G
    seen = [domain for domain in domains if domain.name in algorithm.task.sources]
    others = [domain for domain in domains if domain.name not in algorithm.task.sources]
    augment = AUGMENTATIONS[spec.augmentation]
    sources = Sources(seen, spec.trial, algorithm.needs_partners, augment, spec.balance_classes)
    scorer = Scorer(spec, algorithm, seen + others, G) if algorithm.classifies else None
    return Loop(spec, algorithm, sources, scorer)


def _say_if_damaged(folder: RunFolder) -> None:
    if folder.record_file.exists():
        log.warning("The files in %s are damaged. Training the run again.", folder.path)


def _finished(folder: RunFolder) -> Record | None:
    record = folder.read_record()
    return (
        None if record is None or checkpoints.verified_weights(folder, record) is None else record
    )
