"""Getting a finished run: reuse it, resume it, or train it along with the generator it needs."""

import logging
from functools import partial

import torch
from torch import nn

from mbdg_repro import checkpoints
from mbdg_repro.algorithms import Algorithm, Learner, Task
from mbdg_repro.data import Benchmark, Sources
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import InputError
from mbdg_repro.evaluation import evaluate
from mbdg_repro.loop import Loop
from mbdg_repro.record import Record
from mbdg_repro.runs import Run, build, verified_weights
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import RunSpec
from mbdg_repro.store import RunFolder
from mbdg_repro.transformations import Transformation
from mbdg_repro.transformations.fixed import FIXED
from mbdg_repro.transformations.known import KNOWN
from mbdg_repro.transformations.own import ImageFunction, OwnTransformation

log = logging.getLogger(__name__)


def train(spec: RunSpec, data: Benchmark, *, device: str = "auto", progress: bool = True) -> Run:
    """Return the finished run of `spec`, training only what the store lacks.

    Args:
        spec: what `plan` returned.
        data: the benchmark that `spec` was planned on.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        progress: whether to show progress bars.
    """
    return train_with(spec, data, device, progress, backbone=None, function=None)


def train_with(
    spec: RunSpec,
    data: Benchmark,
    device: str,
    progress: bool,
    backbone: nn.Module | None,
    function: ImageFunction | None,
) -> Run:
    """`train`, given the user's own backbone and G that `spec` names."""
    device = str(choose_device(device))
    if (data.name, data.fingerprint) != (spec.dataset, spec.fingerprint):
        raise InputError(
            f"The run was planned on {spec.dataset} ({spec.fingerprint}), but was given "
            f"{data.name} ({data.fingerprint}). Plan it again on this data."
        )
    folder = RunFolder.of(spec.key)
    if (record := _finished(folder)) is not None:
        return Run(record, folder.path, backbone)

    # The classifier comes first, so that missing weights show before a generator is trained.
    learner = build(spec, Task(data.channels, data.classes, data.sources(spec.held_out), backbone))
    with seeded(spec.trial, "pretrained weights"):
        learner.load_pretrained()
    learner.to(torch.device(device))
    if spec.generator is not None:
        generator = train_with(spec.generator, data, device, progress, backbone, None)
        learner.use_generator(generator.model(device))
    elif spec.transformation is not None:
        learner.transformation = _given_transformation(learner, data, function)
    with folder.locked():
        record = _finished(folder) or _complete(learner, data, folder, progress)
    return Run(record, folder.path, backbone)


def _given_transformation(
    learner: Learner, data: Benchmark, function: ImageFunction | None
) -> Transformation:
    name = str(learner.spec.transformation)
    if name == "known":
        return KNOWN[data.families[-1]](learner.task.sources)
    if name in FIXED:
        return FIXED[name]
    if function is None:
        raise InputError(f"G is your own ({name}). Hand the function to fit(..., transformation=).")
    return OwnTransformation(function)


def _finished(folder: RunFolder) -> Record | None:
    record = folder.read_record()
    return None if record is None or verified_weights(folder, record) is None else record


def _complete(learner: Learner, data: Benchmark, folder: RunFolder, progress: bool) -> Record:
    if folder.record_file.exists():
        log.warning("The files in %s are damaged. Training the run again.", folder.path)
    spec, names = learner.spec, learner.task.sources
    domains = [data.domain(name, spec.trial, spec.pixels) for name in names]
    sources = Sources(domains, spec.trial, learner.needs_partners, spec.augmentation != "none")
    scoring = None
    if isinstance(learner, Algorithm):
        others = [data.domain(n, spec.trial, spec.pixels) for n in data.domains if n not in names]
        scoring = partial(evaluate, learner, domains + others)
    history = Loop(learner, sources, folder, scoring).run(progress)

    weights = {name: tensor.cpu() for name, tensor in learner.state_dict().items()}
    record = Record(
        **dict(history),
        spec=spec,
        channels=data.channels,
        classes=data.classes,
        seen={name: len(split) for name, split in sources.splits.items()},
        weights_sha256=checkpoints.digest(weights),
        skipped=dict(data.skipped),
    )
    checkpoints.save(folder.weights_file, {"weights": weights})
    folder.write_record(record)
    for checkpoint in folder.checkpoint_files():
        checkpoint.unlink()
    return record
