"""The named benchmarks of image files, which are read and split as their papers do it."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property

import pandas as pd
import torch

from mbdg_repro.experiments.datasets.benchmark import Domain, split_domain
from mbdg_repro.experiments.datasets.cache import ImageCache
from mbdg_repro.experiments.datasets.images import ImageBenchmark
from mbdg_repro.experiments.datasets.table import TRAIN, VALIDATION, ImageTable
from mbdg_repro.experiments.spec import VALIDATION_SHARE

log = logging.getLogger(__name__)

PARTIAL = "-partial"
ALL, OFFICIAL_TRAIN = "the whole set", "the training split"
"""Keys of `official_counts`, beside the domains' names."""


class PublishedImages(ImageBenchmark):
    """As in DomainBed, truncated files are read, and colour profiles are ignored.

    Copies fall where the split puts them.

    Args:
        official_counts: images in each domain of the published set. A copy with other counts
            has "-partial" added to its name.
    """

    def __init__(
        self,
        name: str,
        table: ImageTable,
        skip_unreadable: bool,
        families: Sequence[str],
        official_counts: Mapping[str, int],
        native_pixels: int | None = None,
    ) -> None:
        paths = table.rows["path"].tolist()
        cache = ImageCache(table.source, table.root, paths, as_published=True)
        super().__init__(table, cache, skip_unreadable, native_pixels)
        self.families = ("images", *families)
        self.official_counts = dict(official_counts)
        self._title = name
        self._has_splits = (table.rows["split"] != "").any()

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        rows = self.readable if self.skip_unreadable else self.table.rows
        counts = dict(rows["domain"].value_counts()) | {ALL: len(rows)}
        counts[OFFICIAL_TRAIN] = (rows["split"] == TRAIN).sum()
        differences = [
            f"{domain} has {counts.get(domain, 0):,} images of {official:,}"
            for domain, official in self.official_counts.items()
            if counts.get(domain, 0) != official
        ]
        if not differences:
            return self._title
        name = self._title + PARTIAL
        log.warning("This copy is labelled %s: %s.", name, ", ".join(differences))
        return name

    def domain(self, name: str, trial: int, pixels: int, share: float = VALIDATION_SHARE) -> Domain:
        rows, images = self._rows_and_images(name, pixels)
        if not self._has_splits:
            return split_domain(name, images, trial, share)
        validation = torch.tensor((rows["split"] == VALIDATION).to_numpy())
        return Domain(name, train=images[~validation], validation=images[validation])

    def _identity(self) -> pd.DataFrame:
        unused = ["path", "group"] if self._has_splits else ["path", "group", "split"]
        return self._usable.drop(columns=unused)
