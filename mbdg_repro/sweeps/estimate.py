"""How long runs will take, from a few timed steps of each kind. Nothing is stored."""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from mbdg_repro.data import Benchmark
from mbdg_repro.devices import choose_device
from mbdg_repro.inference.predictor import apply_to
from mbdg_repro.networks.backbones import featurizer_for
from mbdg_repro.runs.evaluate import predicted_labels
from mbdg_repro.runs.features import CHUNK, Encoder, featurized, in_order
from mbdg_repro.runs.loop import Loop
from mbdg_repro.runs.train import Trainer
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import BACKBONE, FEATURES, RunSpec

PROBE_SECONDS = 0.3
PROBE_IMAGES = 64
PROBE_PIXELS = 2**15
"""Of a timed step on a CPU, where a whole batch of large images would take minutes."""


@dataclass(frozen=True)
class Pace:
    per_image: float
    """Seconds of a training step, for each of its images."""
    per_evaluation: float
    per_target: float = 0.0
    once: float = 0.0
    """Sending the validation images through G."""


def estimate_seconds(specs: Sequence[RunSpec], data: Benchmark, device: str) -> list[float]:
    """For one worker on this machine. A step's time is taken to grow with its batch."""
    paces: dict[tuple[object, ...], Pace] = {}
    seconds, threads = [], torch.get_num_threads()
    torch.set_num_threads(threads if os.environ.get("OMP_NUM_THREADS") else 1)
    try:
        for spec in specs:
            if spec.algorithm in (BACKBONE, FEATURES):
                seconds.append(_seconds_to_store(spec, data, choose_device(device), paces))
                continue
            network = (spec.backbone, spec.pixels, spec.stored_features)
            if (kind := (spec.algorithm, spec.name_of_g, len(spec.held_out), network)) not in paces:
                with seeded("probe"):
                    paces[kind] = _probe(spec, data, choose_device(device))
            images = spec.steps * spec.batch_size * len(data.sources(spec.held_out))
            evaluations = math.ceil(spec.steps / (spec.evaluate_every or spec.steps))
            pace = paces[kind]
            targets = evaluations if spec.score_target == "always" else min(evaluations, 2)
            scoring = evaluations * pace.per_evaluation + targets * pace.per_target + pace.once
            seconds.append(images * pace.per_image + scoring)
    finally:
        torch.set_num_threads(threads)
    return seconds


def _seconds_to_store(
    spec: RunSpec, data: Benchmark, device: torch.device, paces: dict[tuple[object, ...], Pace]
) -> float:
    """The backbone's passes, beside which G's cost little."""
    if spec.algorithm == BACKBONE:
        return 0.0
    splits = in_order(data, str(spec.hyperparameters["domain"]), spec.pixels)
    if (kind := (spec.needs[BACKBONE].key,)) not in paces:
        with seeded("probe"):
            backbone = featurizer_for(spec.needs[BACKBONE], data.channels)
        encoder, sample = Encoder(spec, backbone, None, device), splits[0][:CHUNK]
        paces[kind] = Pace(_seconds_of(lambda _: encoder.encode(sample, 0)) / len(sample), 0.0)
    return paces[kind].per_image * sum(map(len, splits))


def untrained_loop(spec: RunSpec, data: Benchmark, device: torch.device) -> Loop:
    trainer = Trainer(data, device)
    if not spec.stored_features:
        return trainer.loop(
            trainer.untrained(spec), lambda run: trainer.untrained(run).eval().requires_grad_(False)
        )
    size = featurizer_for(spec.needs[BACKBONE], data.channels).size

    def noise(run: RunSpec) -> torch.Tensor:
        splits = in_order(data, str(run.hyperparameters["domain"]), run.pixels)
        return torch.randn(sum(map(len, splits)), 1, size, 1)

    return trainer.loop_on_features(spec, featurized(data, spec, noise))


def _probe(spec: RunSpec, data: Benchmark, device: torch.device) -> Pace:
    loop = untrained_loop(spec, data, device)
    algorithm, sources, scorer = loop.algorithm, loop.sources, loop.scorer
    pixels = 1 if spec.stored_features else spec.pixels**2
    loop.prepare()

    size = spec.batch_size
    if device.type == "cpu":
        size = min(size, max(2, PROBE_PIXELS // (pixels * len(sources.splits))))

    def step(number: int) -> None:
        terms = algorithm.update(sources.batch(number, size, device))
        next(iter(terms.values())).item()  # A GPU has only finished once it is asked for a number.

    algorithm.train()
    per_image = _seconds_of(step) / (size * len(sources.splits))
    if scorer is None:
        return Pace(per_image, 0.0)

    count = min(PROBE_IMAGES, max(4, PROBE_PIXELS // pixels))
    sample, G = sources.first[:count], scorer.under
    G = None if spec.stored_features else G  # Looking up a draw takes no time.
    plain = _seconds_of(lambda _: predicted_labels(algorithm.eval(), sample)) / len(sample)
    target = plain * sum(len(d.validation) + len(d.train) for d in scorer.held_out)
    total = plain * sum(len(d.validation) for d in scorer.seen)
    if G is None:
        return Pace(per_image, total, target)
    after = sum(len(d.validation) for d in scorer.seen if d.name in sources.splits)
    once = after * _seconds_of(lambda _: apply_to(G.sample, sample, device)) / len(sample)
    return Pace(per_image, total + after * plain, target, once)


def _seconds_of(action: Callable[[int], object]) -> float:
    """The mean after one call to warm up. DANN's two kinds of step need two calls or more."""
    action(0)
    started, calls = time.perf_counter(), 0
    while calls < 2 or time.perf_counter() - started < PROBE_SECONDS:
        calls += 1
        action(calls)
    return (time.perf_counter() - started) / calls
