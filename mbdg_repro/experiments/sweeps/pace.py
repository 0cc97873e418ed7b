"""How fast a device computes: as the user says, as we assume of a card, or as measured here."""

import os
import time
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F

from mbdg_repro.experiments.profiles import is_full_size
from mbdg_repro.experiments.runs.speed import has_bfloat16
from mbdg_repro.experiments.sweeps.counting import META, Work, work_of

TERA = 1e12
H100 = 80 * TERA
"""Assumed, and not measured: about 3,300 images a second in training ResNet-50."""
CALL = 10e-6
"""Seconds that a call to torch takes, besides its arithmetic."""
VALUE = 1.5e-9
"""Seconds that a processor spends on each value that it writes. A card's speed includes that."""
MEASURED_SECONDS = 0.3


@dataclass(frozen=True)
class Pace:
    speed: float
    """Operations in a second."""
    of_card: bool
    source: str
    bfloat16_gain: float = 1.0
    """How many times as fast a processor is in bfloat16. A card's `speed` already includes that."""

    def __str__(self) -> str:
        return f"{self.speed / TERA:.2g} TFLOP/s, {self.source}"

    def seconds(self, work: Work) -> float:
        """A card computes while the next calls are issued. A processor does both in turn."""
        computing = work.operations / self.speed
        calling = CALL * work.calls
        if self.of_card:
            return max(computing, calling)
        return computing + calling + VALUE * work.values


def pace_for(profile: str, device: torch.device, tflops: float | None = None) -> Pace:
    """Nobody trains at the papers' size on a processor, so that is planned for a card."""
    has_card = device.type != "cpu"
    if tflops is not None:
        return Pace(tflops * TERA, has_card or is_full_size(profile), "as given")
    if is_full_size(profile) and not has_card:
        return Pace(H100, True, "assumed for one H100")
    if has_card:
        in_bfloat16 = device.type == "cuda" and has_bfloat16(device)
        speed = _measured(device, torch.bfloat16 if in_bfloat16 else torch.float32)
        return Pace(speed, True, "measured on this card")
    speed = _measured(device, torch.float32)
    gain = _measured(device, torch.bfloat16) / speed if has_bfloat16(device) else 1.0
    return Pace(speed, False, "measured on one worker of this machine", gain)


@cache
def _measured(device: torch.device, dtype: torch.dtype) -> float:
    """The fastest of some passes through a typical layer, since other programs only slow it."""
    on_card = device.type == "cuda"
    maps = torch.ones(256 if on_card else 4, 64, 56, 56, dtype=dtype)
    filters = torch.ones(64, 64, 3, 3, dtype=dtype)
    work = work_of(lambda: _layer(maps.to(META), filters.to(META)))
    maps = maps.to(device, memory_format=torch.channels_last)
    filters = filters.to(device, memory_format=torch.channels_last)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if os.environ.get("OMP_NUM_THREADS") else 1)
    times: list[float] = []
    while len(times) < 3 or sum(times) < MEASURED_SECONDS:
        started = time.perf_counter()
        _layer(maps, filters)[0, 0, 0, 0].item()  # A card has only finished once it is read.
        times.append(time.perf_counter() - started)
    torch.set_num_threads(threads)
    return work.operations / min(times)


def _layer(maps: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    """A processor only convolves, since `VALUE` stands for the rest of its work.

    With more results, its time would also vary twofold with whether their memory is fresh.
    """
    maps = F.conv2d(maps, filters, padding=1)
    return maps if maps.is_cpu else F.group_norm(maps, 8).relu()
