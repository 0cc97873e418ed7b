"""A step of MUNIT at its size for digits, beside the MBDG authors' trainer, on a CPU.

    python benchmarks/munit.py path/to/a/checkout/of/arobey1/mbdg

Run it on an idle machine. The two take turns, so that both meet the same disturbances.
"""

import importlib
import statistics
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path

import torch
import yaml

import mbdg_repro
from mbdg_repro.core.batch import Batch
from mbdg_repro.core.loop import take_step
from mbdg_repro.core.methods.base import Task, build_algorithm
from mbdg_repro.core.tensors import CPU, to_rgb
from mbdg_repro.experiments.runs.acceleration import accelerate, choose_acceleration

TURNS = 4
STEPS_A_TURN = 6
Step = Callable[[], object]


def our_step(image: torch.Tensor) -> Step:
    spec = mbdg_repro.plan("colored-mnist-5k", "munit", profile="paper")
    munit = build_algorithm("munit", spec, Task(2, (), ()))
    accelerate(munit, choose_acceleration(spec, CPU))
    batch = Batch(image, torch.zeros(1), torch.zeros(1))
    return lambda: take_step(munit, batch)


def their_step(image: torch.Tensor, checkout: Path) -> Step:
    folder = checkout / "domainbed/munit"
    sys.path.insert(0, str(folder))
    sys.modules["torchfile"] = types.ModuleType("torchfile")  # Only their VGG loss needs it.
    torch.Tensor.cuda = lambda tensor: tensor  # Their code sends everything to a GPU.
    settings = yaml.safe_load((folder / "core/tiny_munit.yaml").read_text(encoding="utf-8"))
    trainer = importlib.import_module("core.trainer").MUNIT_Trainer(settings)
    padded = to_rgb(image)

    def step() -> None:
        trainer.dis_update(padded, padded, settings)
        trainer.gen_update(padded, padded, settings)

    return step


def seconds_of(step: Step) -> float:
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def main(checkout: Path) -> None:
    image = torch.rand(1, 2, 32, 32)
    steps = [their_step(image, checkout), our_step(image)]
    print("| Threads | The authors' step (ms) | Ours (ms) | Times as fast |")
    print("| --- | --- | --- | --- |")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        times: list[list[float]] = [[], []]
        for _ in range(TURNS):
            for step, own in zip(steps, times, strict=True):
                step()
                own += [seconds_of(step) for _ in range(STEPS_A_TURN)]
        theirs, ours = map(statistics.median, times)
        print(f"| {threads} | {1000 * theirs:.0f} | {1000 * ours:.0f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
