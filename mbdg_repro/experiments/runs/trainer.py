"""Getting a finished run: reuse it, resume it, or train it along with the runs it needs."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mbdg_repro.applied.foundation.stem import Stem
from mbdg_repro.applied.shipping.remembering import remember_site
from mbdg_repro.core.augmentation import AUGMENTATIONS
from mbdg_repro.core.errors import InputError, RunError, explaining_interrupts, explaining_memory
from mbdg_repro.core.methods import Algorithm, Task
from mbdg_repro.core.methods.base import build_algorithm
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations import Transformation
from mbdg_repro.core.transformations.function import ImageFunction, on_device
from mbdg_repro.core.transformations.registry import roles_of_g, transformation_of
from mbdg_repro.experiments.backbones.by_name import (
    architecture_of,
    featurizer_for,
    load_pretrained,
    own_features,
    weights_revision,
)
from mbdg_repro.experiments.datasets import Benchmark, Domain, Sources, Split
from mbdg_repro.experiments.datasets.catalog import opened
from mbdg_repro.experiments.datasets.images import ImageBenchmark
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.plugins import load_as_planned
from mbdg_repro.experiments.runs.acceleration import as_shipped
from mbdg_repro.experiments.runs.loop import Callback, Loop, environment_of, replay
from mbdg_repro.experiments.runs.predictor import predictor_of
from mbdg_repro.experiments.runs.revisions import require_current
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.runs.scoring import Scorer
from mbdg_repro.experiments.spec import BACKBONE, RunSpec
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.access import PRIVATE, store_folder
from mbdg_repro.experiments.store.folder import RunFolder, open_record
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
            with explaining_memory(), explaining_interrupts():
                record = self._make(spec, folder, callback)
            if self.device.type == "cuda":  # Other processes may be waiting for the card's memory.
                gc.collect()
                torch.cuda.empty_cache()
        else:
            replay(record, callback)
            self._mend(spec, record, folder)
        return Run(as_asked(record, spec, data), folder.path, self.backbone, self.function)

    def _mend(self, spec: RunSpec, record: Record, folder: RunFolder) -> None:
        """Rebuild what a finished run is opened with, if that is missing or damaged."""
        data = self.data
        if record.evaluations and isinstance(data, ImageBenchmark):
            with suppress(RunError, InputError):  # A store that is only read still serves.
                store_folder(PRIVATE)
                if checkpoints.load(folder.images_file) is None:
                    self._list_training_images(spec, folder)
                if checkpoints.load(folder.site_file) is None:
                    run = Run(record, folder.path, self.backbone)
                    logits_of = partial(run.outputs, run.predictor(str(self.device)), data)
                    trained = {domain.name: domain.train for domain in self._sources(spec)}
                    remember_site(folder, data, trained, logits_of)
        for role in spec.needs.keys() & {BACKBONE, *roles_of_g(spec).values()}:
            self.train(spec.needs[role])

    def _make(self, spec: RunSpec, folder: RunFolder, callback: Callback | None) -> Record:
        if spec.algorithm == BACKBONE:
            with folder.locked():
                return _finished(folder) or self._keep_backbone(spec, folder)
        loop = self._ready(spec)
        with folder.locked():
            try:
                return _finished(folder) or self._complete(loop, folder, callback)
            except Exception as error:  # Compiling can fail in any pass, with any kind of error.
                if not loop.acceleration.compiled or isinstance(error, InputError | RunError):
                    raise
                log.warning("Training without torch.compile: %s", str(error).strip().split("\n")[0])
            # The step that failed may be half taken, so a new model resumes from the checkpoint.
            plain = loop.acceleration.model_copy(update={"compiled": False, "cuda_graphs": False})
            del loop
            loop = self._ready(spec)
            loop.acceleration = plain
            return self._complete(loop, folder, callback)

    def _ready(self, spec: RunSpec) -> Loop:
        """The classifier comes first, so that missing weights show before a G is trained."""
        stem = self._stem(spec) if BACKBONE in spec.needs else None
        algorithm = self.untrained(spec, stem)
        if spec.backbone_weights == "pretrained":
            with seeded(spec.trial, "pretrained weights"):
                load_pretrained(algorithm.classifier)
        return self.loop(algorithm, lambda other: self.train(other).model(str(self.device)), stem)

    def _stem(self, spec: RunSpec) -> Stem:
        roles = dict.fromkeys([BACKBONE, *spec.needs])
        runs = {role: self.train(spec.needs[role]) for role in roles}
        digests = {role: run.record.weights_sha256 for role, run in runs.items()}
        return Stem(spec, runs[BACKBONE].featurizer(), digests, self.device, self.progress)

    def untrained(self, spec: RunSpec, stem: Stem | None = None) -> Algorithm:
        task = Task(
            self.data.channels,
            self.data.classes,
            self.data.sources(spec.held_out),
            self.backbone,
            architecture_of(spec),
            0 if stem is None else stem.backbone.size,
        )
        return build_algorithm(spec, task).to(self.device)

    def loop(
        self,
        algorithm: Algorithm,
        trained: Callable[[RunSpec], Algorithm],
        stem: Stem | None = None,
    ) -> Loop:
        """`algorithm` with its G and its data. `trained` gives the networks of a run it needs."""
        spec = algorithm.spec
        for role in algorithm.needs(spec):
            algorithm.use(role, trained(spec.needs[role]))
        G = transformation_of(
            spec,
            algorithm.task.sources,
            lambda run: trained(run).as_transformation(),
            self.function and on_device(self.function, self.device),
        )
        if stem is not None:
            domains, G = stem.in_place_of(self.data, G)
        elif algorithm.classifies:
            domains = self.data.domains_for(spec)
        else:
            domains = self._sources(spec)
        return _loop(algorithm, G, domains)

    def _sources(self, spec: RunSpec) -> list[Domain]:
        split = (spec.trial, spec.pixels, spec.validation_share)
        return [self.data.domain(name, *split) for name in self.data.sources(spec.held_out)]

    def _complete(self, loop: Loop, folder: RunFolder, callback: Callback | None) -> Record:
        _say_if_damaged(folder)
        history = loop.run(self.progress, callback)
        algorithm = loop.algorithm
        kept = loop.scorer.candidates if loop.scorer else {}
        for step, weights in kept.items():
            checkpoints.save(folder.kept_file(step), {"weights": weights})
        if algorithm.classifies and isinstance(self.data, ImageBenchmark):
            self._list_training_images(loop.spec, folder)
            with as_shipped(algorithm):
                logits_of = predictor_of(algorithm.eval()).outputs
                remember_site(folder, self.data, loop.sources.splits, logits_of)
        seen = {name: len(split) for name, split in loop.sources.splits.items()}
        about: dict[str, Any] = {
            "title": algorithm.title,
            "seen": seen,
            "kept": {step: checkpoints.digest(weights) for step, weights in kept.items()},
            "architecture": algorithm.task.architecture,
            **self._about_the_backbone(loop.spec, algorithm),
        }
        if loop.scorer is not None:
            about["left_out"] = loop.scorer.left_out
            about["under_g"] = loop.scorer.training_images_under_g()
            about["cautions"] = self.data.cautions
        return self._write(loop.spec, history, algorithm.state_dict(), about)

    def _list_training_images(self, spec: RunSpec, folder: RunFolder) -> None:
        trained = Split.joined([domain.train for domain in self._sources(spec)])
        checkpoints.save(folder.images_file, self.data.traces(trained))

    def _about_the_backbone(self, spec: RunSpec, networks: nn.Module) -> dict[str, Any]:
        if BACKBONE not in spec.needs:
            features = own_features(spec, networks)
            return {"weights_revision": weights_revision(spec), "own_features": features}
        frozen = open_record(spec.needs[BACKBONE].key)
        return {"weights_revision": frozen.weights_revision, "built_on": frozen.weights_sha256}

    def _keep_backbone(self, spec: RunSpec, folder: RunFolder) -> Record:
        _say_if_damaged(folder)
        about: dict[str, Any] = {"seen": {}, "architecture": architecture_of(spec)}
        with seeded("pretrained weights"):
            network = featurizer_for(spec, self.data.channels, own=self.backbone)
            if spec.backbone_weights == "pretrained":
                load_pretrained(network)
        about |= self._about_the_backbone(spec, network)
        history = History(environments=[environment_of(self.device)])
        return self._write(spec, history, network.state_dict(), about)

    def _write(
        self, spec: RunSpec, history: History, state: Mapping[str, Tensor], about: dict[str, Any]
    ) -> Record:
        folder = RunFolder.of(spec.key)
        weights = {name: t.cpu() for name, t in state.items()}
        record = Record(
            **dict(history) | about,
            spec=spec,
            channels=self.data.channels,
            classes=self.data.classes,
            domains=self.data.domains,
            weights_sha256=checkpoints.digest(weights),
            skipped=dict(self.data.skipped),
            identical=self.data.identical(spec.held_out) if history.evaluations else 0,
            white=self.data.white,
        )
        checkpoints.save(folder.weights_file, {"weights": weights})
        folder.write_record(record)
        for checkpoint in folder.checkpoint_files():
            checkpoint.unlink()
        return record


def as_asked(record: Record, spec: RunSpec, data: Benchmark) -> Record:
    """With what its key leaves out, and what an earlier release did not count."""
    identical = data.identical(spec.held_out) if record.evaluations else 0
    return record.model_copy(update={"spec": spec, "identical": identical})


def _loop(algorithm: Algorithm, G: Transformation | None, domains: Sequence[Domain]) -> Loop:
    """Only the source domains' training splits reach the algorithm."""
    spec = algorithm.spec
    if G is not None and spec.transformation is not None:
        algorithm.transformation = G
    seen = [domain for domain in domains if domain.name in algorithm.task.sources]
    others = [domain for domain in domains if domain.name not in algorithm.task.sources]
    augment = AUGMENTATIONS[spec.augmentation]
    sources = Sources(seen, spec.trial, algorithm.needs_partners, augment, spec.balance_classes)
    scorer = Scorer(algorithm, seen + others, G) if algorithm.classifies else None
    return Loop(algorithm, sources, scorer)


def _say_if_damaged(folder: RunFolder) -> None:
    if folder.record_file.exists():
        log.warning("The files in %s are damaged. Training the run again.", folder.path)


def _finished(folder: RunFolder) -> Record | None:
    record = folder.read_record()
    return (
        None if record is None or checkpoints.verified_weights(folder, record) is None else record
    )
