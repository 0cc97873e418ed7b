"""Benchmarks that are made of image files, and the published ones among them."""

import hashlib
import json
import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.experiments.datasets.benchmark import Benchmark, Domain, Split, split_domain
from mbdg_repro.experiments.datasets.cache import ImageCache
from mbdg_repro.experiments.datasets.decoding import DARK, NOTES
from mbdg_repro.experiments.datasets.table import TRAIN, VALIDATION, ImageTable, locate, tidy
from mbdg_repro.experiments.spec import VALIDATION_SHARE, RunSpec

log = logging.getLogger(__name__)

PATHS_SHOWN = 10
PARTIAL = "-partial"
ALL, OFFICIAL_TRAIN = "the whole set", "the training split"
"""Keys of `official_counts`, beside the domains' names."""


class ImageBenchmark(Benchmark):
    """Images are ordered by their pixels, so no result depends on file names, formats or order.

    Args:
        native_pixels: the size of every file, if they have one. The cache is never larger.
    """

    channels = 3

    def __init__(
        self,
        table: ImageTable,
        cache: ImageCache,
        skip_unreadable: bool,
        native_pixels: int | None = None,
    ) -> None:
        self.table = table
        self.skip_unreadable = skip_unreadable
        self._cache = cache
        self._native_pixels = native_pixels
        self.white = cache.white
        self.domains = tuple(sorted(table.rows["domain"].unique()))
        self.classes = tuple(sorted(table.rows["label"].unique()))

    def require_fit(self, spec: RunSpec) -> None:
        if len(self.classes) < 2:
            raise InputError(
                f"{self.table.source} has only the class {self.classes[0]!r}. Training needs two "
                "or more, as in DOMAIN/CLASS/IMAGE or CLASS/IMAGE."
            )

    @cached_property
    def skipped(self) -> dict[str, str]:  # type: ignore[override]
        return self.table.left_out | self._unreadable

    @cached_property
    def _unreadable(self) -> dict[str, str]:
        reasons = self._cache.survey().unreadable
        return {tidy(self._cache.paths[position]): reason for position, reason in reasons.items()}

    @cached_property
    def readable(self) -> pd.DataFrame:
        """The table's readable rows with their digests, indexed by position in the cache."""
        rows = self.table.rows.reset_index(drop=True).assign(digest=self._cache.survey().digests)
        return rows[rows["digest"] != ""].sort_values(
            ["domain", "label", "digest", "split", "group"]
        )

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        sha = hashlib.sha256(json.dumps(self.classes).encode())
        for row in self._identity().itertuples(index=False, name=None):
            sha.update(json.dumps(row).encode())
        return sha.hexdigest()[:16]

    @abstractmethod
    def _identity(self) -> pd.DataFrame:
        """All that decides what a run trains on and scores."""

    @cached_property
    def _usable(self) -> pd.DataFrame:
        """`readable`, if a run may go ahead with it."""
        if self._unreadable and not self.skip_unreadable:
            raise InputError(
                f"{self.table.source} has {describe_files(self._unreadable)}\n"
                "`mbdg-repro inspect` lists them all. Repair or remove them, or leave them out "
                "with --skip-unreadable (skip_unreadable=True in Python)."
            )
        empty = sorted(set(self.domains) - set(self.readable["domain"].unique()))
        if empty:
            raise InputError(f"The domain {empty[0]!r} has no readable image. Repair or remove it.")
        if self.too_dark:
            raise InputError(self.too_dark)
        if self.skipped:
            log.warning("Leaving out %s", describe_files(self.skipped))
        return self.readable

    @cached_property
    def too_dark(self) -> str | None:
        """A message, if most of a domain's images of more than 8 bits come out all but black."""
        peaks = pd.Series(self._cache.survey().peaks, dtype=float)
        usual = peaks.groupby(self.readable["domain"]).median()
        if self.white is not None or not (usual < DARK).any():
            return None
        return (
            f"The 16-bit images of {', '.join(usual.index[usual < DARK])} use about "
            f"{usual.min():.0%} of their range, and would turn black. Say which value is white, "
            "as in --white 4095 for 12 bits, or take each image's brightest with --white own."
        )

    def identical(self, held_out: Sequence[str]) -> int:
        digests = self.readable["digest"]
        domains = self.readable["domain"]
        sources = digests[domains.isin(self.sources(held_out))]
        return int(digests[domains.isin(held_out)].isin(sources).sum())

    @cached_property
    def cautions(self) -> list[str]:  # type: ignore[override]
        """Warnings about the files. They name none, since a run's record repeats them."""
        which = "which `mbdg-repro inspect` lists"
        return [describe_note(note, len(paths), which) for note, paths in self.noted.items()]

    @property
    def noted(self) -> dict[str, list[str]]:
        """For each of decoding's `NOTES` that applies: the files."""
        paths = self._cache.paths
        notes = self._cache.survey().notes
        return {note: [tidy(paths[at]) for at in positions] for note, positions in notes.items()}

    def prepare(self, pixels: int) -> None:
        self._array(pixels)

    def some_files(self, domain: str, count: int) -> list[Path]:
        """`count` of the domain's, or all if it has fewer."""
        rows = self._usable[self._usable["domain"] == domain].sort_values("digest")
        return [locate(self.table.root, path) for path in rows["path"][:count]]

    def numbers(self, split: Split) -> list[int]:
        return self._numbers[split.rows.numpy()].tolist()

    def traces(self, split: Split) -> dict[str, Tensor]:
        return {"digests": torch.from_numpy(self._numbers[split.rows.numpy()])}

    def repeats(self, split: Split, traces: Mapping[str, Tensor]) -> Tensor:
        return torch.isin(torch.from_numpy(self._numbers[split.rows.numpy()]), traces["digests"])

    @cached_property
    def _numbers(self) -> NDArray[np.int64]:
        """The start of each digest, by position in the cache."""
        return np.array([int(digest[:15] or "0", 16) for digest in self._cache.survey().digests])

    def _array(self, pixels: int) -> NDArray[np.uint8]:
        return self._cache.array(min(pixels, self._native_pixels or pixels))

    def _rows_and_images(self, domain: str, pixels: int) -> tuple[pd.DataFrame, Split]:
        require_choice("domain", domain, self.domains)
        array = self._array(pixels)
        rows = self._usable[self._usable["domain"] == domain]
        labels = torch.tensor(pd.Index(self.classes).get_indexer(rows["label"]))
        regions = torch.tensor(rows["region"].tolist()) if "region" in rows else None
        return rows, Split(array, torch.tensor(rows.index.to_numpy()), labels, pixels, regions)


def describe_note(note: str, count: int, which: str) -> str:
    what, remedy = NOTES[note]
    return f"{what}: {count:,}, {which}. {remedy}"


def describe_files(reasons: Mapping[str, str]) -> str:
    """Such as "2 unusable images:", and a line for each of the first few."""
    lines = [f"  {path}: {reason}" for path, reason in list(reasons.items())[:PATHS_SHOWN]]
    if len(reasons) > PATHS_SHOWN:
        lines.append(f"  and {len(reasons) - PATHS_SHOWN:,} more")
    noun = "images" if len(reasons) > 1 else "image"
    return "\n".join([f"{len(reasons):,} unusable {noun}:", *lines])


class PublishedImages(ImageBenchmark):
    """A named benchmark. As in DomainBed, it reads truncated files and ignores colour profiles.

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
