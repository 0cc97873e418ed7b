"""The papers' sample grids, for any dataset of images."""

from collections.abc import Callable, Iterator, Sequence

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure
from torch import Tensor

from mbdg_repro.algorithms.augmix import augmix
from mbdg_repro.algorithms.ddg import DDG, DDGAug
from mbdg_repro.data import Benchmark
from mbdg_repro.notebook.showcase import showcase
from mbdg_repro.record import Record
from mbdg_repro.report import plots
from mbdg_repro.report.diagnosis import defaults
from mbdg_repro.seeding import seeded
from mbdg_repro.spec import RunSpec
from mbdg_repro.training import train
from mbdg_repro.transformations import Transformation
from mbdg_repro.transformations.fixed import FIXED

COLUMNS = 8
Sheet = tuple[str, Figure, str]
"""A name, a figure and its caption."""


def sample_sheets(data: Benchmark, records: Sequence[Record]) -> Iterator[Sheet]:
    """From the first trial's G and DDG, of the runs that hold out the latest domain."""
    specs = sorted(
        (record.spec for record in defaults(records)),
        key=lambda spec: (spec.trial, -data.domains.index(spec.held_out[0])),
    )
    generators = [s.generator for s in specs if s.generator and s.transformation == "learned"]
    decoders = [s for name in ("ddg-aug", "ddg") for s in specs if s.algorithm == name]
    images = _training_images(data, specs[0])
    about = f"{data.name}, {specs[0].profile} profile"

    yield _real(data, specs[0])
    with seeded("figure"):
        rows = {name: fixed.sample(images) for name, fixed in FIXED.items()}
        rows["AugMix"] = augmix(images)
    yield "fixed", _grid({"real": images} | rows), f"Altered, but for the first row. {about}."
    generated = f"Generated, but for the real images. {about}."
    for spec in generators[:1]:
        G = train(spec, data, progress=False).transformation()
        yield "styles", _styles(G, _training_images(data, spec)), generated
    for spec in decoders[:1]:
        model = train(spec, data, progress=False).model()
        assert isinstance(model, DDG)
        images = _training_images(data, spec)
        yield "swaps", _swaps(model.swap, images), generated
        yield "interpolation", _interpolation(model, images), generated
        if isinstance(model, DDGAug):
            yield "augmented", _augmented(model, images), f"What DDG-Aug trains on. {generated}"


def _training_images(data: Benchmark, spec: RunSpec) -> Tensor:
    """Validation images of the training domains, which take turns."""
    shown = showcase(data, spec.trial, spec.pixels, per_domain=COLUMNS)
    parts = [
        shown.images[shown.domains == data.domains.index(d)] for d in data.sources(spec.held_out)
    ]
    in_turn = [part[place] for place in range(COLUMNS) for part in parts if place < len(part)]
    return torch.stack(in_turn[:COLUMNS])


def _real(data: Benchmark, spec: RunSpec) -> Sheet:
    shown = showcase(data, spec.trial, spec.pixels, per_domain=COLUMNS)
    sheet = torch.from_numpy(plots.rows_of(shown.images, shown.domains, len(data.domains)))
    figure = _grid(dict(zip(data.domains, sheet, strict=True)))
    return "domains", figure, f"Images of {data.name}, a row for each domain."


def _styles(G: Transformation, images: Tensor) -> Figure:
    with seeded("figure"):
        codes = G.draw_codes(5)
    styled = {f"style {n}": G(images, c.expand(len(images), -1)) for n, c in enumerate(codes, 1)}
    return _grid({"real": images} | styled)


def _swaps(swap: Callable[[Tensor, Tensor], Tensor], images: Tensor) -> Figure:
    swapped = {
        f"variation of {number}": swap(images, donor.expand_as(images))
        for number, donor in enumerate(images[:5], 1)
    }
    return _grid({"real: semantics": images} | swapped)


def _augmented(model: DDGAug, images: Tensor) -> Figure:
    semantics, encode = model.semantics(images), model.generator.encode
    return _swaps(lambda own, donors: model.augment(own, semantics, encode(donors)), images)


def _interpolation(model: DDG, images: Tensor) -> Figure:
    others, generator = images.roll(-1, 0), model.generator
    semantics, start, end = (
        model.semantics(images),
        generator.encode(images),
        generator.encode(others),
    )
    walk = {
        f"{share:.0%} of b's variation": generator.decode(semantics, start.lerp(end, share))
        for share in (0.0, 0.25, 0.5, 0.75, 1.0)
    }
    return _grid({"real a": images} | walk | {"real b": others})


def _grid(rows: dict[str, Tensor]) -> Figure:
    sheet = torch.stack(list(rows.values()))
    figure, ax = plt.subplots(figsize=(9.5, 1 + 0.95 * len(rows)))
    plots.image_grid(ax, sheet, list(rows), range(1, sheet.shape[1] + 1))
    ax.set_xlabel("image")
    return figure
