"""How long runs will take, from a few timed steps of each kind. Nothing is stored."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from mbdg_repro.algorithms import Algorithm
from mbdg_repro.data import Benchmark
from mbdg_repro.devices import choose_device
from mbdg_repro.inference.predictor import apply_to
from mbdg_repro.inference.stem import CHUNK, Piece, Stem, StoredDraws
from mbdg_repro.networks.backbones import featurizer_for
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import BACKBONE, RunSpec
from mbdg_repro.store.folder import RunFolder
from mbdg_repro.training.loop import Loop
from mbdg_repro.training.scoring import predicted_labels
from mbdg_repro.training.trainer import Trainer
from mbdg_repro.transformations.registry import transformation_of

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
    per_encoding: float = 0.0
    """Of one image in a frozen backbone."""


def estimate_seconds(specs: Sequence[RunSpec], data: Benchmark, device: str) -> list[float]:
    """For one worker on this machine. A step's time is taken to grow with its batch."""
    paces: dict[tuple[object, ...], Pace] = {}
    cached: dict[Path, set[int]] = defaultdict(set)
    place = choose_device(device)
    seconds = []
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if os.environ.get("OMP_NUM_THREADS") else 1)
    try:
        for spec in specs:
            if spec.algorithm == BACKBONE:
                seconds.append(0.0)
                continue
            network = (spec.backbone, spec.pixels, BACKBONE in spec.needs)
            kind = (spec.algorithm, spec.name_of_g, len(spec.held_out), network)
            if kind not in paces:
                with seeded("probe"):
                    paces[kind] = _probe(spec, data, place)
            seconds.append(_seconds_to_train(spec, data, paces[kind]))
            if BACKBONE in spec.needs:
                images = _images_to_encode(spec, data, place, cached)
                seconds[-1] += images * paces[kind].per_encoding
    finally:
        torch.set_num_threads(threads)
    return seconds


def _seconds_to_train(spec: RunSpec, data: Benchmark, pace: Pace) -> float:
    images = spec.steps * spec.batch_size * len(data.sources(spec.held_out))
    evaluations = math.ceil(spec.steps / (spec.evaluate_every or spec.steps))
    targets = evaluations if spec.score_target == "always" else min(evaluations, 2)
    scoring = evaluations * pace.per_evaluation + targets * pace.per_target + pace.once
    return images * pace.per_image + scoring


class NoiseStem(Stem):
    """Gives noise in place of features. It has no weights, and writes nothing."""

    def __init__(self, spec: RunSpec, data: Benchmark, device: torch.device) -> None:
        records = {role: RunFolder.of(run.key).read_record() for role, run in spec.needs.items()}
        digests = {role: run.key for role, run in spec.needs.items()}
        digests |= {role: record.weights_sha256 for role, record in records.items() if record}
        with seeded("probe"):
            backbone = featurizer_for(spec.needs[BACKBONE], data.channels)
        super().__init__(spec, backbone, digests, device)

    def compute(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            keys = piece.all_keys
            piece.cache.add(keys, torch.randn(len(keys), 1, self.backbone.size, 1))


def _images_to_encode(
    spec: RunSpec, data: Benchmark, device: torch.device, cached: dict[Path, set[int]]
) -> int:
    """Those that neither the cache has, nor an earlier run will add. G costs little beside them."""
    trainer = Trainer(data, device)
    G = transformation_of(spec, (), lambda run: trainer.untrained(run).as_transformation(), None)
    count = 0
    for pieces in NoiseStem(spec, data, device).pieces(data, G).values():
        for piece in pieces:
            piece.cache.read()
            missing = set(piece.all_keys).difference(piece.cache.rows, cached[piece.cache.folder])
            cached[piece.cache.folder] |= missing
            count += len(missing)
    return count


def untrained_loop(spec: RunSpec, data: Benchmark, device: torch.device) -> Loop:
    trainer = Trainer(data, device)
    stem = NoiseStem(spec, data, device) if BACKBONE in spec.needs else None

    def frozen(run: RunSpec) -> Algorithm:
        return trainer.untrained(run).eval().requires_grad_(False)

    return trainer.loop(trainer.untrained(spec, stem), frozen, stem)


def _seconds_to_encode(spec: RunSpec, data: Benchmark, device: torch.device) -> float:
    if BACKBONE not in spec.needs:
        return 0.0
    stem = NoiseStem(spec, data, device)
    images = data.domain(data.domains[0], 0, spec.pixels).whole[:CHUNK].images(device)
    return _seconds_of(lambda _: stem.encode(images)) / len(images)


def _probe(spec: RunSpec, data: Benchmark, device: torch.device) -> Pace:
    loop = untrained_loop(spec, data, device)
    algorithm = loop.algorithm
    sources = loop.sources
    scorer = loop.scorer
    pixels = sources.first[:1].images().shape[-1] ** 2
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
    sample = sources.first[:count]
    G = scorer.under
    G = None if isinstance(G, StoredDraws) else G  # Looking up a draw takes no time.
    plain = _seconds_of(lambda _: predicted_labels(algorithm.eval(), sample)) / len(sample)
    target = plain * sum(len(d.validation) + len(d.train) for d in scorer.held_out)
    total = plain * sum(len(d.validation) for d in scorer.seen)
    if G is None:
        return Pace(per_image, total, target, 0.0, _seconds_to_encode(spec, data, device))
    after = sum(len(d.validation) for d in scorer.seen if d.name in sources.splits)
    once = after * _seconds_of(lambda _: apply_to(G.sample, sample, device)) / len(sample)
    return Pace(per_image, total + after * plain, target, once)


def _seconds_of(action: Callable[[int], object]) -> float:
    """The mean after one call to warm up. DANN's two kinds of step need two calls or more."""
    action(0)
    started = time.perf_counter()
    calls = 0
    while calls < 2 or time.perf_counter() - started < PROBE_SECONDS:
        calls += 1
        action(calls)
    return (time.perf_counter() - started) / calls
