"""A benchmark made of image files."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property

import pandas as pd
import torch

from mbdg_repro.data.benchmark import Benchmark, Domain, Split, split_domain
from mbdg_repro.data.cache import ImageCache
from mbdg_repro.data.decoding import DARK, White
from mbdg_repro.data.listing import Listing, tidy
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.spec import VALIDATION_SHARE

log = logging.getLogger(__name__)


PARTIAL = "-partial"
PATHS_SHOWN = 10
ALL, OFFICIAL_TRAIN = "the whole set", "the training split"
"""Keys of `official_counts`, beside the domains' names."""


class ImageBenchmark(Benchmark):
    """Images are ordered by their pixels, so no result depends on file names, formats or order.

    Args:
        official_counts: images in each domain of the published set. A copy with other counts
            has "-partial" added to its name.
        native_pixels: the size of every file, if they have one. The cache is never larger.
    """

    channels = 3

    def __init__(
        self,
        name: str,
        listing: Listing,
        skip_unreadable: bool = False,
        families: Sequence[str] = (),
        official_counts: Mapping[str, int] | None = None,
        native_pixels: int | None = None,
        white: White = None,
    ) -> None:
        self.listing, self.skip_unreadable, self.white = listing, skip_unreadable, white
        self.families = ("images", *families)
        self.domains = tuple(sorted(listing.rows["domain"].unique()))
        self.classes = tuple(sorted(listing.rows["label"].unique()))
        self.official_counts = dict(official_counts or {})
        self._title, self._native_pixels = name, native_pixels
        self._cache = ImageCache(listing.source, listing.root, listing.rows["path"].tolist(), white)
        if len(self.classes) < 2:
            raise InputError(
                f"{listing.source} has only the class {self.classes[0]!r}. Add another."
            )

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        rows = self.readable if self.skip_unreadable else self.listing.rows
        counts = dict(rows["domain"].value_counts()) | {ALL: len(rows)}
        counts[OFFICIAL_TRAIN] = (rows["part"] == "train").sum() if "part" in rows else 0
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

    @cached_property
    def skipped(self) -> dict[str, str]:  # type: ignore[override]
        return self.listing.misplaced | self._unreadable

    @cached_property
    def _unreadable(self) -> dict[str, str]:
        reasons = self._cache.survey().unreadable
        return {tidy(self._cache.paths[position]): reason for position, reason in reasons.items()}

    @cached_property
    def readable(self) -> pd.DataFrame:
        """The listing's readable rows with their digests, indexed by position in the cache."""
        rows = self.listing.rows.reset_index(drop=True).assign(digest=self._cache.survey().digests)
        return rows[rows["digest"] != ""].sort_values(["domain", "label", "digest"])

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        sha = hashlib.sha256(json.dumps(self.classes).encode())
        for row in self._usable.drop(columns="path").itertuples(index=False, name=None):
            sha.update(json.dumps(row).encode())
        return sha.hexdigest()[:16]

    @cached_property
    def _usable(self) -> pd.DataFrame:
        if self._unreadable and not self.skip_unreadable:
            raise InputError(
                f"{self.listing.source} has {describe_files(self._unreadable)}\n"
                "`mbdg-repro inspect` lists them all. Repair or remove them, or leave them out "
                "with --skip-unreadable (skip_unreadable=True in Python)."
            )
        if empty := sorted(set(self.domains) - set(self.readable["domain"].unique())):
            raise InputError(f"The domain {empty[0]!r} has no readable image. Repair or remove it.")
        if self.too_dark:
            raise InputError(self.too_dark)
        if self.listing.pools_splits:
            log.warning("Read as: %s", self.listing.reading)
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
        digests, domains = self.readable["digest"], self.readable["domain"]
        sources = digests[domains.isin(self.sources(held_out))]
        return int(digests[domains.isin(held_out)].isin(sources).sum())

    def prepare(self, pixels: int) -> None:
        self._cache.array(min(pixels, self._native_pixels or pixels))

    def digests(self, split: Split) -> torch.Tensor:
        known = self._cache.survey().digests
        return torch.tensor([int(known[row][:15], 16) for row in split.rows.tolist()]).long()

    def domain(self, name: str, trial: int, pixels: int, share: float = VALIDATION_SHARE) -> Domain:
        require_choice(f"domain of {self._title}", name, self.domains)
        array = self._cache.array(min(pixels, self._native_pixels or pixels))
        rows = self._usable[self._usable["domain"] == name]
        labels = torch.tensor(pd.Index(self.classes).get_indexer(rows["label"]))
        regions = torch.tensor(rows["region"].tolist()) if "region" in rows else None
        everything = Split(array, torch.tensor(rows.index.to_numpy()), labels, pixels, regions)
        if "part" not in rows:
            return split_domain(name, everything, trial, share)
        validation = torch.tensor((rows["part"] == "validation").to_numpy())
        return Domain(name, train=everything[~validation], validation=everything[validation])


def describe_files(reasons: Mapping[str, str]) -> str:
    """Such as "2 unusable images:", and a line for each of the first few."""
    lines = [f"  {path}: {reason}" for path, reason in list(reasons.items())[:PATHS_SHOWN]]
    if len(reasons) > PATHS_SHOWN:
        lines.append(f"  and {len(reasons) - PATHS_SHOWN:,} more")
    noun = "images" if len(reasons) > 1 else "image"
    return "\n".join([f"{len(reasons):,} unusable {noun}:", *lines])
