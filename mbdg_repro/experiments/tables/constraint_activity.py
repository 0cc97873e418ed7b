"""Whether a run's constraint was active, from what the run itself measured."""

import math
from statistics import fmean

from mbdg_repro.experiments.store.record import Record

WANDER = 1.25
"""A distance that has settled on its margin stays within this factor of it."""
LEAST_BINDING = 0.1
"""Of the steps. A constraint that binds at fewer is slack."""
LEAST_GRADIENT = 0.01
"""Of the classifier's gradient. A constraint that gives less has left the run as ERM's."""


def is_constrained(record: Record) -> bool:
    return {"multiplier", "distance"} <= set(record.curves)


def binding_share(record: Record) -> float:
    """The share of logged steps with a multiplier over 0 and a distance at its margin or over."""
    settings = record.spec.hyperparameters
    is_a_fixed_weight = not settings.get("dual_step")
    margin = 0 if is_a_fixed_weight else float(settings.get("margin") or 0)
    points = zip(record.curves["multiplier"], record.curves["distance"], strict=True)
    return fmean(multiplier > 0 and WANDER * distance >= margin for multiplier, distance in points)


def gradient_share(record: Record) -> float:
    """The constraint's mean share of the classifier's gradient. NaN if the run has no probes."""
    shares = [probe["gradient_share"] for probe in record.probes]
    return fmean(shares) if shares else math.nan


def acted(record: Record) -> bool:
    """Whether that is shown. A run without a constraint has nothing that could fail to act.

    A distance between predictions reaches the classifier wherever it binds. A pixel's error can
    bind and hardly reach it, so a run of DDG needs probes.
    """
    if not is_constrained(record):
        return True
    binds = binding_share(record) >= LEAST_BINDING
    if record.probes:
        return binds and gradient_share(record) >= LEAST_GRADIENT
    return binds and record.spec.transformation is not None
