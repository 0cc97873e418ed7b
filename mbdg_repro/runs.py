"""Getting a finished run: reuse it, resume it, or train it along with the generator it needs."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from mbdg_repro import checkpoints
from mbdg_repro.algorithms import ALGORITHMS, Algorithm, Learner, Task
from mbdg_repro.data import Benchmark, Sources
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.evaluation import evaluate
from mbdg_repro.record import Record
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import RunSpec
from mbdg_repro.store import RunFolder, open_record
from mbdg_repro.training import Loop
from mbdg_repro.transformations import Transformation
from mbdg_repro.transformations.known import KNOWN

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run: its record, and the folder with its weights."""

    record: Record
    path: Path

    def __repr__(self) -> str:
        return f"Run({self.record.spec.key})"

    def model(self, device: str = "cpu") -> Learner:
        """The trained networks, frozen and in evaluation mode."""
        record = self.record
        weights = _verified_weights(RunFolder(self.path), record)
        if weights is None:
            raise InputError(
                f"The weights in {self.path} are missing or damaged. "
                "Train the run again to rebuild them."
            )
        learner = _build(record.spec, Task(record.channels, record.classes, tuple(record.seen)))
        learner.load_state_dict(weights)
        return learner.to(choose_device(device)).eval().requires_grad_(False)

    def transformation(self, device: str = "cpu") -> Transformation:
        """The G that this run of "munit" learned."""
        return self.model(device).as_transformation()


def open_run(run: str | Path) -> Run:
    """A finished run, by its name in the store or the path of its folder."""
    return Run(open_record(run), RunFolder.find(run).path)


def train(spec: RunSpec, data: Benchmark, *, device: str = "auto", progress: bool = True) -> Run:
    """Return the finished run of `spec`, training only what the store lacks.

    Args:
        spec: what `plan` returned.
        data: the benchmark that `spec` was planned on.
        device: "auto", "cpu", "mps", "cuda" or "cuda:N".
        progress: whether to show progress bars.
    """
    device = str(choose_device(device))
    if (data.name, data.fingerprint) != (spec.dataset, spec.fingerprint):
        raise InputError(
            f"The run was planned on {spec.dataset} ({spec.fingerprint}), but was given "
            f"{data.name} ({data.fingerprint}). Plan it again on this data."
        )
    folder = RunFolder.of(spec.key)
    if (run := _finished(folder)) is not None:
        return run
    generator = None
    if spec.generator is not None:
        generator = train(spec.generator, data, device=device, progress=progress)
    with folder.locked():
        return _finished(folder) or _complete(spec, data, generator, folder, device, progress)


def _finished(folder: RunFolder) -> Run | None:
    record = folder.read_record()
    if record is None or _verified_weights(folder, record) is None:
        return None
    return Run(record, folder.path)


def _verified_weights(folder: RunFolder, record: Record) -> dict[str, Tensor] | None:
    content = checkpoints.load(folder.weights_file)
    if content is None or checkpoints.digest(content["weights"]) != record.weights_sha256:
        return None
    return content["weights"]


def _build(spec: RunSpec, task: Task) -> Learner:
    require_choice("algorithm", spec.algorithm, ALGORITHMS)
    with seeded(spec.trial, "initial weights"):
        return ALGORITHMS[spec.algorithm](spec, task)


def _complete(
    spec: RunSpec,
    data: Benchmark,
    generator: Run | None,
    folder: RunFolder,
    device: str,
    progress: bool,
) -> Run:
    if folder.record_file.exists():
        log.warning("The files in %s are damaged. Training the run again.", folder.path)
    names = tuple(name for name in data.domains if name not in spec.held_out)
    learner = _build(spec, Task(data.channels, data.classes, names)).to(torch.device(device))
    if spec.transformation == "known":
        learner.transformation = KNOWN[data.families[-1]](names)
    elif generator is not None:
        learner.use_generator(generator.model(device))

    domains = [data.domain(name, spec.trial, spec.pixels) for name in names]
    sources = Sources(domains, spec.trial, learner.needs_partners)
    scoring = None
    if isinstance(learner, Algorithm):
        targets = [data.domain(name, spec.trial, spec.pixels) for name in spec.held_out]
        scoring = partial(evaluate, learner, domains + targets)
    history = Loop(learner, sources, folder, scoring).run(progress)

    weights = {name: tensor.cpu() for name, tensor in learner.state_dict().items()}
    record = Record(
        **dict(history),
        spec=spec,
        channels=data.channels,
        classes=data.classes,
        seen={name: len(split) for name, split in sources.splits.items()},
        weights_sha256=checkpoints.digest(weights),
    )
    checkpoints.save(folder.weights_file, {"weights": weights})
    folder.write_record(record)
    for checkpoint in folder.checkpoint_files():
        checkpoint.unlink()
    return Run(record, folder.path)
