"""The arithmetic in a run's step, and in scoring one image. No image is read."""

from dataclasses import dataclass, field

import torch

from mbdg_repro.applied.foundation.stem import StoredDraws
from mbdg_repro.core.methods import Algorithm, Task
from mbdg_repro.core.methods.base import build_algorithm
from mbdg_repro.core.networks.classifiers import Featurizer
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.registry import transformation_of
from mbdg_repro.experiments.backbones.by_name import architecture_of, featurizer_for
from mbdg_repro.experiments.datasets import Batch, Benchmark
from mbdg_repro.experiments.spec import BACKBONE, RunSpec
from mbdg_repro.experiments.sweeps.counting import META, Work, hollow, work_of

COUNTED_STEP = 2
"""The first steps also set things up."""
PER_DOMAIN = 16
"""A usual batch, since work on the weights is shared among its images."""


@dataclass(frozen=True)
class Counts:
    """Each is one image's share of a batch's work, with the calls of the whole batch."""

    step: Work = field(default_factory=Work)
    reading: Work = field(default_factory=Work)
    """To classify an image."""
    redrawing: Work = field(default_factory=Work)
    """To send one through G."""
    encoding: Work = field(default_factory=Work)
    """To send one through a frozen backbone."""
    weights_bytes: int = 0


def count(spec: RunSpec, data: Benchmark) -> Counts:
    """A plug-in's step may read its tensors' values, which these lack. It then counts as ERM's."""
    try:
        return _count(spec, data)
    except RuntimeError:
        if not spec.code:
            raise
    width = {"width": spec.hyperparameters.get("width", 64)}
    plain = {"algorithm": "erm", "hyperparameters": width, "transformation": None}
    backbone = {"backbone": "convnet"} if "backbone" in spec.code else {}
    return _count(spec.model_copy(update=plain | backbone | {"validate_under": None}), data)


def _count(spec: RunSpec, data: Benchmark) -> Counts:
    with seeded("counting"):
        if spec.algorithm == BACKBONE:
            return Counts(weights_bytes=_bytes_of(_frozen_backbone(spec, data)))
        if BACKBONE in spec.needs:
            return _on_features(spec, data)
        return _on_images(spec, data)


def _on_images(spec: RunSpec, data: Benchmark) -> Counts:
    algorithm = _hollow(spec, data)
    for role in algorithm.needs(spec):
        algorithm.use(role, _frozen(spec.needs[role], data))
    G = transformation_of(
        spec, algorithm.task.sources, lambda run: _frozen(run, data).as_transformation(), None
    )
    image = torch.empty(1, data.channels, spec.pixels, spec.pixels, device=META)
    redrawing = Work()
    if G is not None:
        algorithm.transformation = G
        redrawing = work_of(lambda: G.sample(image))
    step = _step_of(algorithm, image)
    return Counts(step, _reading(algorithm, image), redrawing, Work(), _bytes_of(algorithm))


def _on_features(spec: RunSpec, data: Benchmark) -> Counts:
    backbone = _frozen_backbone(spec.needs[BACKBONE], data)
    image = torch.empty(1, data.channels, spec.pixels, spec.pixels, device=META)
    encoding = work_of(lambda: backbone(image))
    algorithm = _hollow(spec, data, backbone.size)
    algorithm.transformation = StoredDraws(spec.stored_draws)
    features = torch.empty(1, 1 + spec.stored_draws, backbone.size, 1, device=META)
    step = _step_of(algorithm, features)
    return Counts(step, _reading(algorithm, features), Work(), encoding, _bytes_of(algorithm))


def _step_of(algorithm: Algorithm, example: torch.Tensor) -> Work:
    size = PER_DOMAIN * len(algorithm.task.sources)
    images = example.new_empty(size, *example.shape[1:])
    indices = torch.empty(size, dtype=torch.int64, device=META)
    batch = Batch(images, indices, indices, COUNTED_STEP, partners=images)
    for optimizer in algorithm.optimizers.values():
        optimizer.step = lambda: None  # type: ignore[assignment, method-assign, misc]
    work = work_of(lambda: algorithm.train().update(batch))
    return work.for_images(1 / size)


def _reading(algorithm: Algorithm, example: torch.Tensor) -> Work:
    if not algorithm.classifies:
        return Work()
    with torch.no_grad():
        return work_of(lambda: algorithm.eval().predict(example))


def _hollow(spec: RunSpec, data: Benchmark, feature_size: int = 0) -> Algorithm:
    sources = data.sources(spec.held_out)
    task = Task(data.channels, data.classes, sources, None, architecture_of(spec), feature_size)
    return hollow(lambda: build_algorithm(spec, task))


def _frozen(spec: RunSpec, data: Benchmark) -> Algorithm:
    return _hollow(spec, data).eval().requires_grad_(False)


def _frozen_backbone(spec: RunSpec, data: Benchmark) -> Featurizer:
    architecture = architecture_of(spec)
    return hollow(lambda: featurizer_for(spec, data.channels, architecture=architecture)).eval()


def _bytes_of(network: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in network.state_dict().values())
