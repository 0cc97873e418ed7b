"""A step of each kind of run at the papers' size, on each path, beside the dry run's estimate.

    python benchmarks/card.py [KIND]... [--device D]

It needs no dataset: the digits are the installed ones, the images are noise, and the weights are
random. Every measurement has a process of its own. They all compile at once, and are then timed
one after another, so the whole takes about 16 cores and 60 GB of a card.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from threading import Barrier, Lock

import pandas as pd
import torch
from behaviour import dataset
from one_device import untrained_loop

import mbdg_repro
from mbdg_repro.core.batch import Batch
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.experiments.datasets.batches import feed
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.runs.loop import Loop, environment_of
from mbdg_repro.experiments.runs.rehearsal import count
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.sweeps.pace import Pace, pace_for
from mbdg_repro.notebook.grids import AS_PRINTED

PATHS = {
    "plain": [],
    "compiled": ["compiled"],
    "graphs": ["compiled", "cuda_graphs"],
    "replayed": ["replayed"],
    "both": ["compiled", "replayed"],
}
KINDS = {
    "ERM, digits": ("colored", "erm", ["plain", "compiled", "graphs"]),
    "MBDG, digits": ("colored", "mbdg", ["plain", "compiled"]),
    "MUNIT, digits": ("colored", "munit", list(PATHS)),
    "DDG as printed, digits": ("rotated", "ddg", ["plain"]),
    "DDG's first stage, digits": ("rotated", "ddg-first-stage", ["plain", "compiled"]),
    "DDG as released, digits": ("rotated", "ddg-released", ["plain", "compiled"]),
    "ERM, images": ("noise", "erm", ["plain", "compiled"]),
    "MBDG, images": ("noise", "mbdg", ["plain", "compiled"]),
    "MUNIT, images": ("noise", "munit", ["plain", "replayed"]),
    "DDG's first stage, images": ("noise", "ddg-first-stage", ["plain"]),
    "DDG as released, images": ("noise", "ddg-released", ["plain"]),
}
FIRST_STEPS = 5
STEPS = 10
REPEATS = 3


def spec_of(kind: str, profile: str) -> RunSpec:
    data, algorithm, _ = KINDS[kind]
    given = dataset(data)
    settings = dict(AS_PRINTED) if algorithm == "ddg" else {}
    if ALGORITHMS[algorithm].classifies or ALGORITHMS[algorithm].shares_the_featurizer:
        settings |= {"backbone_weights": "random"}
    if algorithm == "ddg-first-stage":
        return mbdg_repro.plan(
            given, "ddg-released", given.domains[-1], profile=profile, settings=settings
        ).needs["generator"]
    return mbdg_repro.plan(given, algorithm, given.domains[-1], profile=profile, settings=settings)


def seconds(loop: Loop, batches: Iterator[Batch], steps: int) -> float:
    started = time.perf_counter()
    terms = [loop._step(batch) for batch in islice(batches, steps)]
    next(iter(terms[-1].values())).item()  # Only now has the card finished.
    return time.perf_counter() - started


def measure(
    kind: str, path: str, profile: str, device: torch.device, ready: Barrier, turn: Lock
) -> dict[str, object]:
    with ExitStack() as stack:
        try:
            spec = spec_of(kind, profile)
            data = dataset(KINDS[kind][0])
            loop = untrained_loop(spec, data, device)
            taken = {name: name in PATHS[path] for names in PATHS.values() for name in names}
            loop.acceleration = loop.acceleration.model_copy(update=taken)
            loop.prepare()
            loop.algorithm.train()
            steps = range(10**6)
            batches = feed(loop.sources, steps, spec.batch_size, device, loop.acceleration.prefetch)
            stack.enter_context(closing(batches))
            stack.enter_context(loop.on_its_paths())
            first = seconds(loop, batches, FIRST_STEPS)
            torch.cuda.empty_cache()
            counts = count(spec, data, pace_for("paper", torch.device("cpu")).card)
        finally:
            print(f"Waiting for its turn: {kind}, {path}", flush=True)
            ready.wait()
        with turn:
            step = statistics.median(seconds(loop, batches, STEPS) for _ in range(REPEATS)) / STEPS
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.empty_cache()
    work = counts.step.for_images(spec.batch_size * len(loop.sources.splits))
    return {
        "kind": kind,
        "path": path,
        "first steps (s)": first,
        "step (ms)": 1e3 * step,
        "peak (GB)": peak / 1e9,
        "counted (GB)": counts.peak_bytes / 1e9,
        "work": work,
    }


def table(rows: list[dict[str, object]], pace: Pace) -> str:
    frame = pd.DataFrame(rows)
    work = frame.pop("work")
    frame["estimate (ms)"] = [1e3 * pace.seconds(each) for each in work]
    frame["GFLOP"] = [each.operations / 1e9 for each in work]
    frame["bf16"] = [each.in_bfloat16 / 1e9 for each in work]
    frame["calls"] = [each.calls for each in work]
    frame["Mvalues"] = [each.values / 1e6 for each in work]
    return frame.round(1).to_string(index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"some of: {'; '.join(KINDS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--profile", default="paper")
    given = parser.parse_args()
    device = choose_device(given.device)
    cases = [(kind, path) for kind in given.kinds or KINDS for path in KINDS[kind][2]]
    dataset("noise").prepare(224)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = (given.profile, device, manager.Barrier(len(cases)), manager.Lock())
        futures = [pool.submit(measure, *case, *shared) for case in cases]
    rows = []
    for case, future in zip(cases, futures, strict=True):
        if future.exception() is None:
            rows.append(future.result())
        else:
            print(case, "failed:", future.exception().__cause__)
    about = environment_of(device)
    pace = pace_for("paper", device)
    print(f"{about.device}, beside {about.processor}, torch {torch.__version__}: {pace}")
    print(table(rows, pace))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"MBDG_HOME": home, "OMP_NUM_THREADS": "1"}
        main()
