"""G(x, e), which redraws an image as another domain would. Importing a file registers its G."""

from importlib import import_module
from pkgutil import iter_modules

from .base import Transformation

__all__ = ["Transformation"]

for kind in iter_modules(__path__):
    import_module(f"{__name__}.{kind.name}")
