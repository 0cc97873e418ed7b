"""Fitting a run to its card: the paths that it starts on, and those it takes after a failure."""

import logging
import math

import torch

from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.core.tensors import CPU
from mbdg_repro.core.transformations.registry import OWN
from mbdg_repro.experiments.datasets.benchmark import Benchmark
from mbdg_repro.experiments.devices import USABLE_SHARE, Card
from mbdg_repro.experiments.failures import is_out_of_memory
from mbdg_repro.experiments.runs.acceleration import RESIDENT_SHARE, Acceleration
from mbdg_repro.experiments.runs.rehearsal import SPLITS, count
from mbdg_repro.experiments.spec import RunSpec

log = logging.getLogger(__name__)


def fitted_to_the_card(
    how: Acceleration, spec: RunSpec, data: Benchmark, device: torch.device
) -> Acceleration:
    """By a count of the step's tensors. The user's own code is not counted, and starts whole."""
    if device.type != "cuda" or OWN in spec.backbone or OWN in (spec.name_of_g or ""):
        return how
    card = Card.of(device)
    counts = count(spec, data, card)
    if counts.peak_bytes > card.room:
        log.warning(
            "%s needs about %.1f GB of the card, which has %.1f GB free.",
            *(spec.key, counts.peak_bytes / USABLE_SHARE / 1e9, card.free_bytes / 1e9),
        )
    spares_room = counts.peak_bytes + RESIDENT_SHARE * card.free_bytes <= card.room
    resident = how.resident and spares_room
    return how.with_split(counts.split).model_copy(update={"resident": resident})


def after_failure(how: Acceleration, error: Exception, device: torch.device) -> Acceleration | None:
    """Other paths on which the same run may succeed, if there are any."""
    if isinstance(error, InputError | RunError):
        return None
    if is_out_of_memory(error):
        smaller = [size for size in SPLITS if size < (how.split or math.inf)]
        if device == CPU or not smaller:
            return None
        log.warning("The card ran out of memory. Going on with %d images a pass.", smaller[0])
        return how.with_split(smaller[0]).model_copy(update={"resident": False, "prefetch": True})
    if not how.compiled:
        return None
    # Compiling can fail in any pass, with any kind of error.
    log.warning("Training without torch.compile: %s", str(error).strip().split("\n")[0])
    return how.model_copy(update={"compiled": False, "cuda_graphs": False})
