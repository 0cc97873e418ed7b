"""How fast a device computes: as the user says, as we assume of a card, or as measured here."""

import os
import time
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F

from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.devices import Card, has_bfloat16
from mbdg_repro.experiments.profiles import is_full_size
from mbdg_repro.experiments.runs.counting import META, Work, work_of

TERA = 1e12
H100 = 80 * TERA
"""In bfloat16. Assumed, and not measured: about 3,300 images a second in training ResNet-50."""
H100_BYTES = 80e9
BFLOAT16_GAIN = 2.0
"""Assumed of a card that is not measured. Its float32 convolutions use TF32."""
CALL = 10e-6
"""Seconds that a call to torch takes, besides its arithmetic."""
VALUE = 1.5e-9
"""Seconds that a processor spends on each value that it writes. A card's speed includes that."""
MEASURED_SECONDS = 0.3


@dataclass(frozen=True)
class Pace:
    speed: float
    """Operations of float32 in a second."""
    source: str
    bfloat16_gain: float = 1.0
    """How many times as fast it is in bfloat16."""
    card: Card | None = None

    def __str__(self) -> str:
        speeds = f"{self.speed / TERA:.2g} TFLOP/s"
        if self.card and self.card.has_bfloat16:
            speeds += f" in float32 and {self.bfloat16_gain * self.speed / TERA:.3g} in bfloat16"
        return f"{speeds}, {self.source}"

    def seconds(self, work: Work) -> float:
        """A card computes while the next calls are issued. A processor does both in turn."""
        in_float32 = work.operations - work.in_bfloat16
        computing = (in_float32 + work.in_bfloat16 / self.bfloat16_gain) / self.speed
        calling = CALL * work.calls
        if self.card:
            return max(computing, calling)
        return computing + calling + VALUE * work.values


def pace_for(
    profile: str, device: torch.device, tflops: float | None = None, gigabytes: float | None = None
) -> Pace:
    """Nobody trains at the papers' size on a processor, so that is planned for a card.

    Args:
        tflops, gigabytes: of the device, in place of what is measured or assumed. The speed is
            that of its fastest precision.
    """
    card = _card_for(profile, device, gigabytes)
    gain = BFLOAT16_GAIN if card and card.has_bfloat16 else 1.0
    if tflops is not None:
        return Pace(tflops * TERA / gain, "as given", gain, card)
    if card and device == CPU:
        return Pace(H100 / gain, "assumed for one H100", gain, card)
    speed = _measured(device, torch.float32)
    is_faster = card.has_bfloat16 if card else has_bfloat16(device)
    gain = _measured(device, torch.bfloat16) / speed if is_faster else 1.0
    where = "this card" if card else "one worker of this machine"
    return Pace(speed, f"measured on {where}", gain, card)


def _card_for(profile: str, device: torch.device, gigabytes: float | None) -> Card | None:
    if device.type == "cuda":
        card = Card.of(device)
    elif device.type == "mps":
        card = Card(torch.mps.recommended_max_memory(), has_bfloat16=False)
    elif gigabytes or is_full_size(profile):
        card = Card(H100_BYTES)
    else:
        return None
    return replace(card, free_bytes=1e9 * gigabytes) if gigabytes else card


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
