"""What runs will cost: their counted operations at a stated pace, and their room on the disk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.acceleration import choose_acceleration
from mbdg_repro.experiments.runs.counting import Work
from mbdg_repro.experiments.runs.equivalent_runs import twin_of
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.runs.rehearsal import Counts, count
from mbdg_repro.experiments.runs.scoring import BYTES_KEPT
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.sweeps.pace import Pace

SELECTED = 2
"""The usual number of checkpoints that are scored on the target or kept: the best and the last."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    bytes: int
    """On the disk."""
    peak_bytes: int = 0
    """On a card."""


class Estimator:
    """Runs whose steps have the same shapes are counted once."""

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self._counts: dict[object, Counts] = {}
        self._sizes: dict[object, dict[str, tuple[int, int]]] = {}

    def costs(self, specs: Sequence[RunSpec], data: Benchmark) -> dict[str, Cost]:
        """By name, for one worker. `specs` are all that must be made, with the runs they need."""
        costs = {}
        encoded: set[object] = set()
        for spec in specs:
            counts = self._counts_of(spec, data)
            kept = SELECTED if spec.evaluate_every and spec.validation_share else 1
            if twin_of(spec) is not None:
                costs[spec.key] = Cost(0.0, kept * counts.weights_bytes)
                continue
            encoding = counts.encoding.for_images(self._images_to_encode(spec, data, encoded))
            seconds = self._training(spec, data, counts)
            seconds += self.pace.seconds(self._scoring(spec, data, counts) + encoding)
            costs[spec.key] = Cost(seconds, kept * counts.weights_bytes, counts.peak_bytes)
        return costs

    def _counts_of(self, spec: RunSpec, data: Benchmark) -> Counts:
        card = self.pace.card
        # Each size of batch takes a count of its own, so similar runs are counted as the largest.
        size = 1 << (spec.batch_size - 1).bit_length() if spec.draw else spec.batch_size
        spec = spec.model_copy(update={"batch_size": size, "held_out": spec.held_out[:1]})
        batch = card and (spec.batch_size, len(data.sources(spec.held_out)))
        kind = (data.channels, batch, _kind_of(spec))
        if kind not in self._counts:
            self._counts[kind] = count(spec, data, card)
        return self._counts[kind]

    def _sizes_of(self, spec: RunSpec, data: Benchmark) -> dict[str, tuple[int, int]]:
        """Each domain's numbers of training and of validation images."""
        key = (data.name, data.fingerprint, spec.validation_share)
        if key not in self._sizes:
            split = (spec.pixels, spec.validation_share)
            self._sizes[key] = {name: data.sizes(name, *split) for name in data.domains}
        return self._sizes[key]

    def _training(self, spec: RunSpec, data: Benchmark, counts: Counts) -> float:
        if not spec.learns:
            return 0
        images = spec.batch_size * len(data.sources(spec.held_out))
        # A processor's count knows no precision, so its whole step gains.
        is_faster = self.pace.card is None and choose_acceleration(spec, CPU).bfloat16
        gain = self.pace.bfloat16_gain if is_faster else 1
        return spec.steps * self.pace.seconds(counts.step.for_images(images / gain))

    def _scoring(self, spec: RunSpec, data: Benchmark, counts: Counts) -> Work:
        if not (spec.learns and ALGORITHMS[spec.algorithm].classifies):
            return Work()
        sizes = self._sizes_of(spec, data)
        validated = sum(sizes[name][1] for name in sizes if name not in spec.held_out)
        held_out = sum(sum(sizes[name]) for name in spec.held_out)
        evaluations = math.ceil(spec.steps / (spec.evaluate_every or spec.steps))
        targets = evaluations if spec.score_target == "always" else min(evaluations, SELECTED)
        work = counts.reading.for_images(evaluations * validated + targets * held_out)
        if spec.name_of_g is None:
            return work
        redrawn = sum(sizes[name][1] for name in data.sources(spec.held_out))
        are_kept = 4 * redrawn * data.channels * spec.pixels**2 <= BYTES_KEPT
        work += counts.reading.for_images(redrawn * evaluations)
        return work + counts.redrawing.for_images(redrawn * (1 if are_kept else evaluations))

    def _images_to_encode(self, spec: RunSpec, data: Benchmark, encoded: set[object]) -> int:
        sizes = {name: sum(parts) for name, parts in self._sizes_of(spec, data).items()}
        parts = inputs_of(spec).to_compute(sizes, data.sources(spec.held_out))
        new = sum(images for part, images in parts.items() if part not in encoded)
        encoded.update(parts)
        return new


def _kind_of(spec: RunSpec) -> tuple[object, ...]:
    """A random search draws numbers that hardly change a step's arithmetic."""
    network = (spec.backbone, spec.pixels, spec.crop, spec.frozen_stages, spec.dropped_stages)
    given = [(name, value) for name, value in spec.changed.items() if not isinstance(value, float)]
    needs = [_kind_of(run) for run in spec.needs.values()]
    return (spec.algorithm, spec.profile, spec.name_of_g, *network, *given, *needs)
