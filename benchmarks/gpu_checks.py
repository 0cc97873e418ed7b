"""The checks of `make gpu-check`. Each takes a device, and returns a note or raises.

With the CPU as the device they still have something to compare: the CPU takes a GPU's faster
paths, the meta device looks for tensors in the wrong place, and first_losses.json has the losses
to expect.
"""

import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from behaviour import RECORDED, RUNS, SMALL, TIMM, Curves, curves_of, dataset, fit, recorded
from one_device import rehearse, untrained_loop

import mbdg_repro
from mbdg_repro.core.batch import Batch
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.datasets.batches import feed
from mbdg_repro.experiments.devices import in_precision
from mbdg_repro.experiments.runs import loop
from mbdg_repro.experiments.runs.acceleration import Acceleration, choose_acceleration
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.system import home_folder
from mbdg_repro.notebook.example import example_folder

FIRST_STEP, LATER_STEPS, BFLOAT16 = 0.002, 0.03, 0.05
"""The differences allowed, as a share of 0.1 + a term's size. Adam magnifies rounding."""


class Skipped(Exception):
    pass


@contextmanager
def like_a_gpu(device: torch.device) -> Iterator[None]:
    """On the CPU: take a GPU's paths, and trace for torch.compile without generating code."""
    paths = dict.fromkeys(["channels_last", "fused", "joint_passes", "resident"], True)
    pretence = patch.multiple(
        loop,
        choose_acceleration=lambda *given: choose_acceleration(*given).model_copy(update=paths),
        room_for_images=lambda _: 2**30,
    )
    tracing = patch.object(torch, "compile", partial(torch.compile, backend="aot_eager"))
    with pretence if device == CPU else nullcontext(), tracing if device == CPU else nullcontext():
        yield


def compare(found: Curves, expected: Curves, source: str, first: float = FIRST_STEP) -> str:
    assert found.keys() == expected.keys(), f"The terms are {list(found)}, not {list(expected)}."
    worst = 0.0
    for term in found:
        for step, (ours, theirs) in enumerate(zip(found[term], expected[term], strict=True)):
            gap = abs(ours - theirs) / (0.1 + abs(theirs))
            allowed = max(first, LATER_STEPS) if step else first
            assert gap <= allowed, f"{term} at step {step + 1} is {ours}, but {theirs} {source}."
            worst = max(worst, gap)
    return f"within {worst:.0e} of the terms {source}"


def first_losses(name: str, device: torch.device) -> str:
    data, algorithm, settings = RUNS[name]
    plain = fit(CPU, data, algorithm, **settings)
    shutil.rmtree(plain.path)
    # A user's own G has its values checked, and the meta device has none.
    if device == CPU and "own" not in name:
        rehearse(plain.record.spec, dataset(data))
    with like_a_gpu(device):
        found = curves_of(device, data, algorithm, **settings)
    compare(plain.record.curves, recorded()[name]["curves"], f"in {RECORDED.name}")
    return compare(found, plain.record.curves, "on the CPU")


def faster_path(path: str, name: str, changed: dict[str, Any], device: torch.device) -> str:
    if path == "cuda_graphs" and device.type != "cuda":
        raise Skipped("It needs CUDA.")
    data, algorithm, settings = RUNS[name]
    settings = settings | {"steps": 5}  # A graph is warmed up, recorded, and only then replayed.
    with like_a_gpu(device):
        plain = curves_of(device, data, algorithm, **settings)
        fast = fit(device, data, algorithm, **settings | changed).record
    assert path in fast.environments[-1].acceleration, f"The run went on without {path}."
    return compare(fast.curves, plain, "without it", BFLOAT16 if path == "bfloat16" else FIRST_STEP)


def split_step(name: str, device: torch.device) -> str:
    """As on a GPU that is too small for the whole step."""
    data, algorithm, settings = RUNS[name]
    with like_a_gpu(device):
        whole = curves_of(device, data, algorithm, **settings)
        chosen = loop.choose_acceleration

        def in_threes(*given: Any) -> Acceleration:
            return chosen(*given).model_copy(update={"split": 3, "resident": False})

        with patch.object(loop, "choose_acceleration", in_threes):
            split = fit(device, data, algorithm, **settings)
    shutil.rmtree(split.path)
    assert "split" in split.record.environments[-1].acceleration, "The run was not split."
    return compare(split.record.curves, whole, "of whole steps")


def die_at_step_four(device: torch.device) -> None:
    take_step = loop.Loop._step

    def step(self: loop.Loop, batch: Batch) -> object:
        if batch.step == 4:
            self.saver.wait()
            os._exit(9)  # No handler runs, as after a kill.
        return take_step(self, batch)

    with patch.object(checkpoints, "CHECKPOINT_SECONDS", 0), patch.object(loop.Loop, "_step", step):
        fit(device, "colored", "mbdg", steps=6)


def kill_and_resume(device: torch.device) -> str:
    """From a checkpoint of the device: on the device, and on the CPU."""
    unbroken = fit(device, "colored", "mbdg", steps=6)
    shutil.rmtree(unbroken.path)
    victim = multiprocessing.get_context("spawn").Process(target=die_at_step_four, args=[device])
    victim.start()
    victim.join()
    assert victim.exitcode == 9, f"The run to kill ended with code {victim.exitcode}."
    with tempfile.TemporaryDirectory() as kept:
        shutil.copytree(unbroken.path, kept, dirs_exist_ok=True)
        for place in (CPU, device):
            shutil.rmtree(unbroken.path)
            shutil.copytree(kept, unbroken.path)
            resumed = fit(place, "colored", "mbdg", steps=6).record
            starts = [environment.first_step for environment in resumed.environments]
            assert starts == [0, 4], f"On {place} it started at steps {starts}."
            note = compare(resumed.curves, unbroken.record.curves, "of an unbroken run")
    return note


def some_images() -> torch.Tensor:
    return dataset("images").domain("neon", 0, 24).validation.images()


def other_device(device: torch.device) -> str:
    """Trained on either device, a run gives the same logits on both."""
    for steps, place in {4: device, 5: CPU}.items():
        run = fit(place, "images", "erm", steps=steps, **TIMM)
        with in_precision("float32"):
            logits = run.model(str(device)).predict(some_images().to(device)).cpu()
        torch.testing.assert_close(logits, run.model().predict(some_images()), atol=1e-3, rtol=1e-3)
    return ""


def predict(device: torch.device) -> str:
    """Files get the probabilities that their pixels do, and evaluating agrees with the record."""
    run, data = fit(device, "images", "erm", steps=30), dataset("images")
    there, here = (run.predict(example_folder() / "neon", device=str(d)) for d in (device, CPU))
    np.testing.assert_allclose(there["probability"], here["probability"], atol=1e-3)
    labels = [Path(path).parent.name for path in there["path"]]
    held_out = data.domain("neon", 0, 24)
    hits = 0
    for split in (held_out.train, held_out.validation):
        hits += int((run.model().predict(split.images()).argmax(dim=1) == split.labels).sum())
    assert abs((there["label"] == labels).sum() - hits) <= 2, "Files and tensors disagree."
    accuracy = run.evaluate(data, device=str(device))["accuracy"].iloc[-1]
    assert abs(accuracy - run.record.target_accuracy) < 0.02, "evaluate and the record disagree."
    return ""


def export(device: torch.device) -> str:
    with like_a_gpu(device):
        run = fit(device, "images", "erm", steps=2, **TIMM)
    run.export(file := home_folder() / "exported.pt2")
    logits = torch.export.load(file).module()(some_images())
    torch.testing.assert_close(logits, run.model().predict(some_images()), atol=1e-4, rtol=1e-4)
    return ""


def two_workers(device: torch.device) -> str:
    options = {"hold_out": "-90%", "profile": "smoke", "draws": 1, "trials": 2, "workers": 2}
    options |= {"settings": SMALL | {"steps": 7}, "device": str(device), "progress": False}
    result = mbdg_repro.sweep(dataset("colored"), ["erm", "mbdg"], "oracle", **options)
    assert not result.failures, result.failures[0].cause
    used = [record.environments[-1].device for record in result.records]
    assert used == 4 * [loop.environment_of(device).device], f"The runs were on {used}."
    return ""


def memory_returns(device: torch.device) -> str:
    if device.type != "cuda":
        raise Skipped("It needs CUDA.")
    held = []
    for steps in (8, 9, 10):  # The first run leaves CUDA's own workspaces behind.
        fit(device, "images", "mbdg", steps=steps, **TIMM)
        held.append(torch.cuda.memory_allocated(device))
    assert held[2] <= held[1], f"A finished run keeps {held[2] - held[1]:,} bytes of the GPU."
    return ""


def timing(data: str, algorithm: str, device: torch.device) -> str:
    """Uncompiled, with random weights. Waiting is what reusing one batch would save."""
    profile, count = ("smoke", 3) if device == CPU else ("paper", 20)
    given, settings = dataset(data), {"compile": False}
    if ALGORITHMS[algorithm].classifies:
        settings |= {"backbone_weights": "random"}
    spec = mbdg_repro.plan(given, algorithm, given.domains[-1], profile=profile, settings=settings)
    steps = untrained_loop(spec, given, device)
    steps.prepare()
    steps.algorithm.train()

    def seconds(batches: Iterator[Batch], count: int) -> float:
        started = time.perf_counter()
        terms = [steps._step(batch) for batch in islice(batches, count)]
        next(iter(terms[-1].values())).item()  # Only now has the GPU finished.
        return (time.perf_counter() - started) / count

    prefetch = steps.acceleration.prefetch
    batches = feed(steps.sources, range(spec.steps), spec.batch_size, device, prefetch)
    with closing(batches) as fed, steps.on_its_paths():
        seconds(fed, 3)
        step, held = seconds(fed, count), seconds(repeat(next(fed)), count)
    images = spec.batch_size * len(steps.sources.splits)
    passes = f", {steps.acceleration.split} a pass" if steps.acceleration.split else ""
    return (
        f"{1e3 * step:.1f} ms a step, {max(0, 1 - held / step):.0%} of it waiting for data "
        f"({profile} profile, {images} images of {spec.pixels} pixels{passes})"
    )


Check = Callable[[torch.device], str]
SLOW: dict[str, Check] = {
    "compiled mbdg": partial(faster_path, "compiled", "mbdg", {"compile": True}),
    "compiled ddg": partial(faster_path, "compiled", "ddg", {"compile": True}),
    "cuda_graphs munit": partial(
        faster_path, "cuda_graphs", "munit", {"compile": True, "cuda_graphs": True}
    ),
}
ALONE: dict[str, Check] = {
    **{f"time {a}, digits": partial(timing, "colored", a) for a in ("erm", "mbdg", "munit")},
    "time ddg, digits": partial(timing, "rotated", "ddg"),
    **{f"time {a}, images": partial(timing, "noise", a) for a in ("erm", "mbdg", "ddg", "augmix")},
}
CHECKS: dict[str, Check] = {
    **{name: partial(first_losses, name) for name in RUNS},
    "bfloat16 mbdg": partial(faster_path, "bfloat16", "mbdg", {"precision": "bfloat16"}),
    "bfloat16 timm": partial(faster_path, "bfloat16", "timm backbone", {"precision": "bfloat16"}),
    **{f"split {name}": partial(split_step, name) for name in ("ddg, AdaIN", "timm backbone")},
    **SLOW,
    "kill and resume": kill_and_resume,
    "the other device": other_device,
    "predict": predict,
    "export": export,
    "two workers": two_workers,
    "memory returns": memory_returns,
    **ALONE,
}
