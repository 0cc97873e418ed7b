"""No default G assumes that a change keeps the class, unless a run's training images show it.

A profile names a G. The links that those images do not support are taken out of it.
"""

from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from mbdg_repro.applied.images.cues import colour_tells, size_tells
from mbdg_repro.core.seeding import stream
from mbdg_repro.core.tensors import CPU, resize
from mbdg_repro.core.transformations.registry import links_of
from mbdg_repro.experiments.backbones.by_name import centre_of
from mbdg_repro.experiments.datasets import Benchmark, Split
from mbdg_repro.experiments.runs.predictor import apply_to
from mbdg_repro.experiments.spec import RunSpec

PIXELS = 32
FEWEST_IMAGES, MOST_IMAGES = 40, 1000
ZOOM, COLOUR = "a zoom", "a change of colour"
OF_LINKS = {"colour": (COLOUR,), "hue": (COLOUR,), "zoom": (ZOOM,)}
"""The changes that each of them makes."""
MILDEST_G = "blur"
"""It takes the place of a G's links of colour."""
SHOWN: dict[tuple[object, ...], bool] = {}
"""What has been found in this process. The runs of a sweep share their training images."""


class Evidence:
    """What the training images of `spec` show. It reads no other, and none before it is asked."""

    def __init__(self, data: Benchmark, spec: RunSpec) -> None:
        self.data = data
        self.spec = spec

    def transformation(self, wanted: str) -> str:
        links = links_of(wanted)
        kept = [link for link in links if all(map(self.keeps_the_class, OF_LINKS.get(link, ())))]
        lost_colour = any(COLOUR in OF_LINKS[link] for link in links if link not in kept)
        return "+".join([MILDEST_G, *kept] if lost_colour else kept) or MILDEST_G

    def keeps_the_class(self, change: str) -> bool:
        spec = self.spec
        self.data.prepare(spec.pixels)
        split = (spec.held_out, spec.trial, spec.validation_share)
        key = (change, self.data.fingerprint, *split, spec.pixels, spec.crop)
        if key not in SHOWN:
            SHOWN[key] = self._test(change)
        return SHOWN[key]

    def _test(self, change: str) -> bool:
        images, labels, domains, units = self._sample
        if len(labels) < FEWEST_IMAGES or len(labels.unique()) < 2 or len(units.unique()) < 2:
            return False
        if change == COLOUR:
            return not colour_tells(images, labels, domains, units)
        return not size_tells(images, labels, units)

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Images, labels, domains and units, spread evenly over the classes of the domains."""
        spec = self.spec
        splits = [domain.train for domain in self.data.sources_for(spec)]
        images = Split.joined(splits)
        domains = torch.repeat_interleave(torch.tensor([len(own) for own in splits]))
        order = torch.randperm(len(images), generator=stream("evidence"))
        cells = pd.DataFrame({"domain": domains[order], "label": images.labels[order]})
        ranks = torch.tensor(cells.groupby(["domain", "label"]).cumcount().to_numpy())
        chosen = order[ranks.argsort(stable=True)[:MOST_IMAGES]]
        sample = images[chosen]
        small = apply_to(lambda some: resize(centre_of(some, spec.crop), PIXELS), sample, CPU)
        labels = sample.labels.unique(return_inverse=True)[1]
        units = torch.tensor(pd.factorize(self.data.units(sample))[0])
        return small, labels, domains[chosen], units
