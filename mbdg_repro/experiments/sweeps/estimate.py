"""The rough cost of runs, for a dry run: a step's operations as torch counts them, at one speed.

Everything is counted on the meta device, whose tensors have shapes and no values.
"""

import copy
import math
import timeit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from mbdg_repro.core.batch import Batch
from mbdg_repro.core.methods.base import ALGORITHMS, Algorithm, Task, build_algorithm
from mbdg_repro.core.networks.classifiers import ConvNet, Featurizer
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.backbones.by_name import architecture_of, featurizer_for
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.profiles import is_full_size
from mbdg_repro.experiments.runs.equivalent_runs import equivalent_of
from mbdg_repro.experiments.runs.transformations import transformation_of
from mbdg_repro.experiments.spec import RunSpec

META = torch.device("meta")
TERA = 1e12
H100 = 80 * TERA
"""Operations in a second. This is assumed, and not measured."""
PER_DOMAIN = 2
"""The images of each domain in the step that is counted."""


@dataclass(frozen=True)
class Count:
    """The work on one image."""

    operations: float = 0
    saved_bytes: float = 0
    """The size of the float32 tensors that are kept for the backward pass."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    disk_bytes: int
    memory_bytes: float
    """The weights, Adam's state and a whole step's tensors, in float32."""


class Estimator:
    """Prices runs at the given speed in TFLOP/s, or else at the device's or an H100's."""

    def __init__(self, profile: str, device: torch.device, tflops: float | None = None) -> None:
        if tflops is not None:
            self.speed, source = tflops * TERA, "as given"
        elif is_full_size(profile) and device == CPU:
            self.speed, source = H100, "assumed for one H100"
        else:
            self.speed, source = _measured_speed(device), "measured here"
        self.pace = f"{self.speed / TERA:.2g} TFLOP/s, {source}"
        self._featurizers: dict[object, tuple[Count, int, int]] = {}
        self._steps: dict[object, tuple[Count, int]] = {}
        self._sizes: dict[object, int] = {}

    def cost(self, spec: RunSpec, data: Benchmark) -> Cost:
        """The cost of training and scoring one run, without the runs that it needs."""
        forward, _, featurizer_bytes = self._featurizer(spec, data)
        images = self._images_in(data, spec.pixels)
        if not spec.learns:  # A frozen backbone reads each image once.
            return Cost(images * forward.operations / self.speed, featurizer_bytes, 0)
        step, weights = (Count(), 0) if spec.stored_features else self._step(spec, data)
        batch = spec.batch_size * len(data.sources(spec.held_out))
        operations = spec.steps * batch * step.operations
        if spec.stored_features:  # The trials share these draws of G.
            operations += images * spec.stored_draws * forward.operations * (spec.trial == 0)
        elif ALGORITHMS[spec.algorithm].classifies:
            weights += featurizer_bytes
            evaluations = math.ceil(spec.steps / (spec.evaluate_every or spec.steps))
            targets = evaluations if spec.score_target == "always" else 1
            shares = evaluations * spec.validation_share + targets / len(data.domains)
            operations += shares * images * forward.operations
        seconds = 0 if equivalent_of(spec) else operations / self.speed
        copies = 2 if spec.evaluate_every else 1  # The last weights, and those that a rule picks.
        return Cost(seconds, copies * weights, 4 * weights + batch * step.saved_bytes)

    def _images_in(self, data: Benchmark, pixels: int) -> int:
        if data.name not in self._sizes:
            domains = (data.domain(name, 0, pixels) for name in data.domains)
            self._sizes[data.name] = sum(len(domain.whole) for domain in domains)
        return self._sizes[data.name]

    def _featurizer(self, spec: RunSpec, data: Benchmark) -> tuple[Count, int, int]:
        """A forward pass, the number of features, and the bytes of the weights."""
        stages = (spec.frozen_stages, spec.dropped_stages)
        width = max(int(spec.hyperparameters.get("width") or 0) // 8 * 8, 8)  # For GroupNorm.
        kind = (spec.backbone, spec.cropped_pixels, stages, width, data.channels)
        if kind not in self._featurizers:
            sized = spec.model_copy(update={"hyperparameters": {"width": width}})
            architecture = architecture_of(spec)
            with META, seeded("estimate"):
                network = featurizer_for(sized, data.channels, architecture=architecture)
            images = torch.empty(2, data.channels, spec.pixels, spec.pixels, device=META)
            forward = _count(lambda: network.train()(images), len(images))
            self._featurizers[kind] = forward, network.size, _bytes_of(network)
        return self._featurizers[kind]

    def _step(self, spec: RunSpec, data: Benchmark) -> tuple[Count, int]:
        """A training step, and the bytes of the weights outside the featurizer."""
        forward, features, _ = self._featurizer(spec, data)
        sizes = {
            name: value for name, value in spec.changed.items() if not isinstance(value, float)
        }
        kind = (spec.algorithm, spec.profile, spec.name_of_g, spec.pixels, forward, str(sizes))
        if kind not in self._steps:
            self._steps[kind] = Count(3 * forward.operations, forward.saved_bytes), 0
            # A plug-in's step may read values, which these tensors lack. It then counts as ERM's.
            with suppress(Exception), seeded("estimate"):
                self._steps[kind] = _count_step(spec, data, forward, features)
        return self._steps[kind]


class StandIn(Featurizer):
    """Takes a featurizer's place and notes its passes, so that each network is counted once."""

    def __init__(self, size: int, passes: list[tuple[int, bool]]) -> None:
        super().__init__()
        self.size = size
        self.weight = nn.Parameter(torch.empty(size))
        self.passes = passes

    def features(self, images: Tensor) -> Tensor:
        features = images.flatten(1)[:, :1] * self.weight
        self.passes.append((len(images), features.requires_grad))
        return features


def _count_step(spec: RunSpec, data: Benchmark, forward: Count, features: int) -> tuple[Count, int]:
    passes: list[tuple[int, bool]] = []
    sources = data.sources(spec.held_out)
    task = Task(data.channels, data.classes, sources, lambda *_: StandIn(features, passes))

    def built(run: RunSpec) -> Algorithm:
        with META:
            return build_algorithm(run.algorithm, run, task)

    algorithm = built(spec)
    if spec.transformation:
        G = transformation_of(spec, sources, lambda run: built(run).as_transformation(), None)
        algorithm.transformation = copy.deepcopy(G).to(META)  # type: ignore[union-attr]
    count = PER_DOMAIN * len(sources)
    images = torch.empty(count, data.channels, spec.pixels, spec.pixels, device=META)
    labels = torch.empty(count, dtype=torch.int64, device=META)
    for optimizer in algorithm.optimizers.values():
        optimizer.step = lambda: None  # type: ignore[assignment, method-assign, misc]
    rest = _count(lambda: algorithm.update(Batch(images, labels, labels, 1, images)), count)
    trained = sum(size for size, has_gradient in passes if has_gradient) / count
    # A backward pass costs two forward passes.
    operations = (sum(size for size, _ in passes) / count + 2 * trained) * forward.operations
    saved_bytes = rest.saved_bytes + trained * forward.saved_bytes
    return Count(rest.operations + operations, saved_bytes), _bytes_of(algorithm)


def _count(action: Callable[[], object], images: int) -> Count:
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_leaf else saved.setdefault(id(tensor), tensor)

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with FlopCounterMode(display=False) as counter, hooks:
        action()
    saved_bytes = sum(tensor.nbytes for tensor in saved.values())
    return Count(counter.get_total_flops() / images, saved_bytes / images)


def _bytes_of(network: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in network.state_dict().values())


@cache
def _measured_speed(device: torch.device) -> float:
    """Operations in a second, in a training step of a small network. The fastest of five counts."""
    width, count = (16, 64) if device == CPU else (128, 512)
    with seeded("estimate"):
        network = ConvNet(3, width).to(device)
    images = torch.ones(count, 3, 28, 28, device=device)

    def step() -> float:
        loss = network(images).sum()
        loss.backward()
        return loss.item()  # A GPU has only finished once its result is read.

    return _count(step, 1).operations / min(timeit.repeat(step, number=1, repeat=5))
