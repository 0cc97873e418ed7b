"""The labelled images that `adapt` is given, and whether they can be trusted with a refit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from mbdg_repro.applied.shipping.metrics import effective_images
from mbdg_repro.applied.shipping.recommendation import beyond_luck
from mbdg_repro.core.errors import InputError

LUCK_OF_THE_MODEL, LUCK_OF_A_REFIT = 0.01, 0.001
"""How often random labels may pass. The folds of a refit share their luck, so it has to do more."""


@dataclass(frozen=True)
class Examples:
    features: list[Tensor]
    """For each member."""
    labels: Tensor
    groups: Any
    traces: dict[str, Tensor]
    known: int | None
    """How many more there were, which the run knows from training. None if it cannot tell."""


def objection(examples: Examples, before: dict[str, Any], after: dict[str, Any]) -> str | None:
    """Why there is no refit. It raises `InputError` if the labels are clearly of no use.

    Args:
        before, after: the scores on the examples without a refit, and by cross-validation of one.
            Both are without any threshold, which says nothing about the labels.
    """
    chance = 1 / len(before["recall"])
    sizes = np.array([effective_images(examples.labels.numpy(), examples.groups)])
    old = before["balanced_accuracy"]
    new = after["balanced_accuracy"]
    found = (
        f"On the {len(examples.labels):,} labelled images, the model has a balanced accuracy of "
        f"{old:.0%} and a refit has {new:.0%}, where guessing gives {chance:.0%}."
    )
    model_agrees = old > beyond_luck(chance, sizes, LUCK_OF_THE_MODEL)
    if model_agrees or new > beyond_luck(chance, sizes, LUCK_OF_A_REFIT):
        return None if new >= old else f"It is not refitted, since that gains nothing. {found}"
    if max(before["balanced_high"], after["balanced_high"]) < (1 + chance) / 2:
        raise InputError(
            f"{found} Either the labels are mixed up, or the model cannot see these classes at "
            "this site. Check the labels, or adapt without them."
        )
    return (
        f"It is not refitted, since so few images or groups cannot show that this would help. "
        f"{found} Label more."
    )
