"""Does a G recolour ColoredMNIST's digits, and leave their shape alone?"""

from dataclasses import dataclass

from torch import Tensor

from mbdg_repro.core.seeding import seeded
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.run import Run

IMAGES = 1000


@dataclass(frozen=True)
class Change:
    recoloured: float
    """The share of images whose brightest channel changed. A perfect G gives a half."""
    red: float
    """The share of G's images that are red. A G that paints all alike also recolours a half."""
    shape_error: float
    """The mean absolute change of a pixel, summed over its channels."""
    between_images: float
    """For scale: the same between each real image and its neighbour."""


def change_between(real: Tensor, restyled: Tensor) -> Change:
    before, after = (images.sum(dim=(2, 3)).argmax(dim=1) for images in (real, restyled))
    shape = real.sum(dim=1)
    return Change(
        recoloured=(before != after).double().mean().item(),
        red=(after == 0).double().mean().item(),
        shape_error=(restyled.sum(dim=1) - shape).abs().mean().item(),
        between_images=(shape.roll(1, 0) - shape).abs().mean().item(),
    )


def change_by(generator: Run, data: Benchmark, pixels: int | None = None) -> Change:
    """On validation images of a domain that G has seen. `pixels` defaults to G's own size."""
    spec = generator.record.spec
    transformation = generator.transformation()
    domain = data.domain(next(iter(generator.record.seen)), spec.trial, pixels or spec.pixels)
    real = domain.validation[:IMAGES].images()
    with seeded(spec.trial, "scores"):
        return change_between(real, transformation.sample(real))
