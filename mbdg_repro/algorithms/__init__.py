"""Training algorithms, a file for each family. Importing one registers its algorithms."""

from mbdg_repro.algorithms import augmix, ddg, erm, judge, mbdg, munit  # noqa: F401
from mbdg_repro.algorithms.base import ALGORITHMS, Algorithm, Learner, Task

__all__ = ["ALGORITHMS", "Algorithm", "Learner", "Task"]
