"""The arithmetic and the memory of a run's step, and how it must be split. No image is read."""

import copy
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mbdg_repro.core.batch import Batch
from mbdg_repro.core.methods import Algorithm, Task
from mbdg_repro.core.methods.base import build_algorithm
from mbdg_repro.core.networks.classifiers import Featurizer
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.base import Transformation
from mbdg_repro.experiments.backbones.by_name import architecture_of, featurizer_for
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.devices import Card
from mbdg_repro.experiments.runs.counting import META, Counting, Lowering, Work, hollow, work_of
from mbdg_repro.experiments.runs.inputs import Inputs, inputs_of
from mbdg_repro.experiments.runs.passes import (
    all_passes,
    frozen_generators,
    in_bfloat16,
    passes_of,
    splitting,
)
from mbdg_repro.experiments.runs.transformations import transformation_of
from mbdg_repro.experiments.spec import RunSpec

COUNTED_STEP = 2
"""The first steps also set things up."""
SPLITS = (32, 8, 2)
"""The numbers of images in a pass that are tried, where a whole step is too large."""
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
    peak_bytes: int = 0
    """On a card: the most that a step holds, with the weights and the optimizers' state."""
    split: int = 0
    """On a card: the most images in one pass, or 0 if the step is whole."""


def count(spec: RunSpec, data: Benchmark, card: Card | None = None) -> Counts:
    """A plug-in's step may read its tensors' values, which these lack. It then counts as ERM's."""
    try:
        return _count(spec, data, card)
    except RuntimeError:
        if not spec.code:
            raise
    width = {"width": spec.hyperparameters.get("width", 64)}
    plain = {"algorithm": "erm", "hyperparameters": width, "transformation": None}
    backbone = {"backbone": "convnet"} if "backbone" in spec.code else {}
    return _count(spec.model_copy(update=plain | backbone | {"validate_under": None}), data, card)


def _count(spec: RunSpec, data: Benchmark, card: Card | None) -> Counts:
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
        counts = Counts(
            Work(), _reading(algorithm, example), redrawing, encoding, _bytes_of(algorithm)
        )
        if card is None:
            step, _ = _step_of(algorithm, example, PER_DOMAIN)
            return replace(counts, step=step)
        return _on_a_card(counts, spec, algorithm, example, card)


def _on_a_card(
    counts: Counts, spec: RunSpec, algorithm: Algorithm, example: Tensor, card: Card
) -> Counts:
    """With the least splitting that fits, or else the most."""
    lowered = []
    if card.has_bfloat16 and spec.precision != "float32":
        lowered = frozen_generators(algorithm)
        lowered += passes_of(algorithm.classifier) if algorithm.classifies else []
    networks = {weight for network, _ in all_passes(algorithm) for weight in network.parameters()}
    weights = networks | set(algorithm.parameters())
    # A trained weight also has the gradient of the step before, and Adam's two moments.
    always = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in weights)
    for split in (0, *SPLITS):
        with in_bfloat16(lowered, Lowering), splitting(algorithm, split):
            step, peak = _step_of(algorithm, example, spec.batch_size)
        if always + peak <= card.room:
            break
    return replace(counts, step=step, peak_bytes=always + peak, split=split)


def _hollow_g(spec: RunSpec, data: Benchmark) -> Transformation | None:
    sources = data.sources(spec.held_out)
    G = transformation_of(spec, sources, lambda run: _frozen(run, data).as_transformation(), None)
    return G and copy.deepcopy(G).to(META)


def _step_of(algorithm: Algorithm, example: Tensor, per_domain: int) -> tuple[Work, int]:
    """One image's share of the work, and the most bytes that the step takes."""
    size = per_domain * len(algorithm.task.sources)
    indices = torch.empty(size, dtype=torch.int64, device=META)
    images = example.new_empty(size, *example.shape[1:])
    batch = Batch(images, indices, indices, COUNTED_STEP, partners=images)
    for optimizer in algorithm.optimizers.values():
        optimizer.step = lambda: None  # type: ignore[assignment, method-assign, misc]
    with Counting() as counting:
        algorithm.train().update(batch)
    return counting.work.for_images(1 / size), counting.peak + 2 * images.nbytes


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
