"""Drawing validation images so that what belongs together stays on one side."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mbdg_repro.core.seeding import seed_of


def draw_validation(
    units: NDArray[np.int64], labels: NDArray[Any], trial: int, share: float
) -> NDArray[np.bool_]:
    """Whether each image validates. Whole units are taken in a random order, up to `share`.

    A unit's place in that order depends on its own key alone. So a patient who is in several
    domains tends to be on the same side in all. A unit stays in training if that would otherwise
    lose a class, or over half of the images beyond `share`.

    Args:
        units: (N,), a random-looking key that is the same within a group or a set of copies.
    """
    places = units.astype(np.uint64) * np.uint64(2 * seed_of(trial, "split") + 1)
    order = np.argsort(places, kind="stable")
    starts = np.flatnonzero(np.diff(places[order])) + 1
    wanted = int(share * len(units))
    most = (len(units) + wanted) // 2
    left = np.bincount(labels)
    validates = np.zeros(len(units), dtype=bool)
    taken = 0
    for start, end in zip([0, *starts], [*starts, len(units)], strict=True):
        if taken >= wanted:
            break
        members = order[start:end]
        after = left - np.bincount(labels[members], minlength=len(left))
        if taken + len(members) <= most and after[labels[members]].all():
            validates[members] = True
            taken += len(members)
            left = after
    return validates
