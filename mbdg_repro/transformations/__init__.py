"""Domain transformations G(x, e): known ones and learned ones."""

from mbdg_repro.transformations.base import Transformation

__all__ = ["Transformation"]
