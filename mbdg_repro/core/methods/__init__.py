"""Training algorithms, a file for each family. Every file here is imported, which registers it."""

from importlib import import_module
from pkgutil import iter_modules

from .base import ALGORITHMS, Algorithm, Task

__all__ = ["ALGORITHMS", "Algorithm", "Task"]

for family in iter_modules(__path__):
    import_module(f"{__name__}.{family.name}")
