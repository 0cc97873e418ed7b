"""Getting a finished run: reuse it, resume it, or train it along with the generator it needs."""

import logging

import torch
from torch import nn

from mbdg_repro import checkpoints
from mbdg_repro.algorithms import Algorithm, Learner
from mbdg_repro.assembly import connect, domains_of, task_of
from mbdg_repro.data import Benchmark
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import InputError
from mbdg_repro.loop import Loop
from mbdg_repro.record import Record
from mbdg_repro.runs import Run, build, verified_weights
from mbdg_repro.scoring import Scorer
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import RunSpec
from mbdg_repro.store import RunFolder
from mbdg_repro.transformations import Transformation
from mbdg_repro.transformations.own import ImageFunction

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
    if (record := _finished(folder)) is None:

        def trained(generator: RunSpec) -> Learner:
            return train_with(generator, data, device, progress, backbone, None).model(device)

        # The classifier comes first, so that missing weights show before a generator is trained.
        learner = build(spec, task_of(spec, data, backbone))
        with seeded(spec.trial, "pretrained weights"):
            learner.load_pretrained()
        learner.to(torch.device(device))
        scored_under = connect(learner, data, trained, function)
        with folder.locked():
            record = _finished(folder) or _complete(learner, data, scored_under, folder, progress)
    return Run(record.model_copy(update={"spec": spec}), folder.path, backbone)


def _finished(folder: RunFolder) -> Record | None:
    record = folder.read_record()
    return None if record is None or verified_weights(folder, record) is None else record


def _complete(
    learner: Learner,
    data: Benchmark,
    scored_under: Transformation | None,
    folder: RunFolder,
    progress: bool,
) -> Record:
    if folder.record_file.exists():
        log.warning("The files in %s are damaged. Training the run again.", folder.path)
    sources, scored = domains_of(learner, data)
    scorer = Scorer(learner, scored, scored_under) if isinstance(learner, Algorithm) else None
    history = Loop(learner, sources, folder, scorer).run(progress)

    weights = {name: tensor.cpu() for name, tensor in learner.state_dict().items()}
    record = Record(
        **dict(history),
        spec=learner.spec,
        channels=data.channels,
        classes=data.classes,
        domains=data.domains,
        seen={name: len(split) for name, split in sources.splits.items()},
        weights_sha256=checkpoints.digest(weights),
        skipped=dict(data.skipped),
    )
    checkpoints.save(folder.weights_file, {"weights": weights})
    folder.write_record(record)
    for checkpoint in folder.checkpoint_files():
        checkpoint.unlink()
    return record
