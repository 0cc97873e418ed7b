"""The arithmetic in a run's step, and in scoring one image. No image is read."""

import copy
from dataclasses import dataclass, field

import torch

from mbdg_repro.core.batch import Batch
from mbdg_repro.core.methods import Algorithm, Task
from mbdg_repro.core.methods.base import build_algorithm
from mbdg_repro.core.networks.classifiers import Featurizer
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.base import Transformation
from mbdg_repro.experiments.backbones.by_name import architecture_of, featurizer_for
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.inputs import Inputs, inputs_of
from mbdg_repro.experiments.runs.transformations import transformation_of
from mbdg_repro.experiments.spec import RunSpec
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
        if not spec.learns:
            return Counts(weights_bytes=_bytes_of(hollow_featurizer(spec, data.channels)))
        inputs = inputs_of(spec)
        image = torch.empty(1, data.channels, spec.pixels, spec.pixels, device=META)
        example, G, encoder = inputs.rehearse(image, _hollow_g(spec, data))
        algorithm = _hollow(inputs, data)
        for role in algorithm.needs(spec):
            algorithm.use(role, _frozen(spec.needs[role], data))
        redrawing = Work()
        if G is not None:
            algorithm.transformation = G
            redrawing = work_of(lambda: G.sample(example))
        encoding = Work() if encoder is None else work_of(lambda: encoder(image))
        step = _step_of(algorithm, example)
        return Counts(step, _reading(algorithm, example), redrawing, encoding, _bytes_of(algorithm))


def _hollow_g(spec: RunSpec, data: Benchmark) -> Transformation | None:
    sources = data.sources(spec.held_out)
    G = transformation_of(spec, sources, lambda run: _frozen(run, data).as_transformation(), None)
    return G and copy.deepcopy(G).to(META)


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


def _hollow(inputs: Inputs, data: Benchmark) -> Algorithm:
    spec = inputs.spec
    task = Task(data.channels, data.classes, data.sources(spec.held_out))
    task = inputs.fill_in(task, None, inputs.architecture)
    return hollow(lambda: build_algorithm(spec.algorithm, spec, task))


def _frozen(spec: RunSpec, data: Benchmark) -> Algorithm:
    return _hollow(inputs_of(spec), data).eval().requires_grad_(False)


def hollow_featurizer(spec: RunSpec, channels: int) -> Featurizer:
    architecture = architecture_of(spec)
    return hollow(lambda: featurizer_for(spec, channels, architecture=architecture)).eval()


def _bytes_of(network: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in network.state_dict().values())
