"""Training algorithms, a file for each family. Importing one registers its algorithms."""

from mbdg_repro.algorithms import (  # noqa: F401
    adversarial,
    augmix,
    context,
    ddg,
    erm,
    features,
    judge,
    matching,
    mbdg,
    munit,
    pairs,
    risks,
)
from mbdg_repro.algorithms.base import Algorithm
from mbdg_repro.algorithms.learner import ALGORITHMS, Learner, Task

__all__ = ["ALGORITHMS", "Algorithm", "Learner", "Task"]
