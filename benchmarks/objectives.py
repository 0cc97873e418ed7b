"""A step of MBDGObjective beside the same equations by hand, and the cost of every G, on a CPU.

    python benchmarks/objectives.py

Run it on an idle machine. Rivals take turns, so that both meet the same disturbances.
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet18

import mbdg_repro
from mbdg_repro.core.transformations.colour import ColourShift
from mbdg_repro.core.transformations.known import Rotation
from mbdg_repro.core.transformations.registry import fixed_transformations

Step = Callable[[], object]
SIZES = [(64, 32), (8, 224)]
"""The number of images and their side."""


def milliseconds(steps: list[Step], turns: int) -> list[float]:
    """Each one's median, after a first turn that is not counted."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(turns + 1):
        for step, own in zip(steps, times, strict=True):
            started = time.perf_counter()
            step()
            own.append(1000 * (time.perf_counter() - started))
    return [statistics.median(own[1:]) for own in times]


def both_steps(model: nn.Module, count: int, side: int) -> list[Step]:
    images = torch.rand(count, 3, side, side)
    labels = torch.arange(count) % 10
    G = mbdg_repro.load_transformation("hue")
    objective = mbdg_repro.MBDGObjective(copy.deepcopy(model), G)
    of_objective = torch.optim.Adam(objective.parameters())
    of_model = torch.optim.Adam(model.parameters())
    multiplier = torch.ones(())

    def by_hand() -> None:
        of_model.zero_grad()
        log_p = model(images).log_softmax(dim=1)
        log_q = model(G.sample(images)).log_softmax(dim=1)
        distance = (log_p.exp() * (log_p - log_q)).sum(dim=1).mean()
        (F.nll_loss(log_p, labels) + multiplier * (distance - 0.025)).backward()
        of_model.step()
        multiplier.add_(0.05 * (distance.detach() - 0.025)).clamp_(min=0)

    def by_objective() -> None:
        of_objective.zero_grad()
        objective(images, labels).backward()
        of_objective.step()
        objective.step()

    return [by_hand, by_objective]


def time_the_objective() -> None:
    layers = [nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()]
    small = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 64, 10))
    print("| Network | By hand (ms) | `MBDGObjective` (ms) | Ratio |\n| --- | --- | --- | --- |")
    for name, steps, turns in [
        ("Two convolutions, 64 images of 32 pixels", both_steps(small, 64, 32), 200),
        ("ResNet-18, 8 images of 64 pixels", both_steps(resnet18(num_classes=10), 8, 64), 12),
    ]:
        by_hand, ours = milliseconds(steps, turns)
        print(f"| {name} | {by_hand:.1f} | {ours:.1f} | {ours / by_hand:.3f} |")


def time_every_g() -> None:
    noise = [torch.rand(16, 3, 16, 16)]
    everything = fixed_transformations() | {
        "colour": ColourShift(torch.zeros(6), torch.ones(6), ()),
        "known, for rotation": Rotation(),
        "learned, by default": mbdg_repro.learn_transformation(noise, 1, progress=False),
    }
    titles = [f"{count} images of {side} pixels (ms)" for count, side in SIZES]
    print(f"\n| G | {' | '.join(titles)} |\n| --- | --- | --- |")
    batches = [torch.rand(count, 3, side, side) for count, side in SIZES]
    for name, G in everything.items():
        times = milliseconds([partial(G.sample, images) for images in batches], 12)
        print(f"| {name} | {times[0]:.1f} | {times[1]:.1f} |")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    time_the_objective()
    time_every_g()
