"""The child processes of speed.py. Each prints its measurements as a line of JSON.

`machine DEVICE` times a matrix product. `train …` is `mbdg-repro train`, with its loop timed.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from torch.utils.flop_counter import FlopCounterMode

from mbdg_repro import cli
from mbdg_repro.core.batch import Batch
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.runs.loop import Loop, environment_of


def machine(name: str) -> dict[str, object]:
    device = choose_device(name)
    side, times = 2048 if device.type == "cpu" else 8192, []
    matrix = torch.randn(side, side, device=device)
    for _ in range(12):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    about = environment_of(device)
    title = f"{about.processor}, {about.threads} threads, {about.device}, torch {torch.__version__}"
    return {"name": title, "flops": 2 * side**3 / min(times), "is_cpu": device.type == "cpu"}


def train() -> dict[str, float]:
    """A stretch ends by reading its terms, so its time is true on a GPU too."""
    train_stretch, run = Loop._train_stretch, Loop.run
    stretches: list[tuple[float, float]] = []
    result = {"counting": 0.0}

    def timed_stretch(loop: Loop, batches: Iterator[Batch], advance: Callable[[], object]) -> None:
        waits = []

        def watched() -> Iterator[Batch]:
            while True:
                asked = time.perf_counter()
                batch = next(batches)
                waits.append(time.perf_counter() - asked)
                yield batch

        started = time.perf_counter()
        train_stretch(loop, watched(), advance)
        stretches.append(((time.perf_counter() - started) / len(waits), statistics.fmean(waits)))

    def run_and_count(loop: Loop, progress: bool) -> object:
        """The last run of the process is the one that was asked for. One more step is counted."""
        stretches.clear()
        history, started = run(loop, progress), time.perf_counter()
        batch = loop.sources.batch(1, loop.spec.batch_size).to(loop.algorithm.device)
        with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
            loop.algorithm.train().update(batch)
        result["flop"] = counter.get_total_flops()
        result["counting"] += time.perf_counter() - started
        return history

    Loop._train_stretch, Loop.run = timed_stretch, run_and_count
    cli.app(standalone_mode=False)
    step, wait = map(statistics.median, zip(*stretches[2:], strict=True))
    gpu_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return result | {"step": step, "data": wait / step, "gpu_bytes": gpu_bytes}


if __name__ == "__main__":
    print(json.dumps(machine(sys.argv[2]) if sys.argv[1] == "machine" else train()))
