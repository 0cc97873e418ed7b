"""The user's own images. Their split is kept, and no score counts an image that a run knows.

A run knows an image if it trained on it, on a copy of it, or on another image of its group.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from mbdg_repro.applied.images import copies
from mbdg_repro.core.errors import InputError
from mbdg_repro.core.seeding import seed_of
from mbdg_repro.experiments.datasets.benchmark import Benchmark, Domain, Origin, Split, split_domain
from mbdg_repro.experiments.datasets.cache import ImageCache
from mbdg_repro.experiments.datasets.decoding import White
from mbdg_repro.experiments.datasets.images import ImageBenchmark
from mbdg_repro.experiments.datasets.table import (
    ONLY_DOMAIN,
    TEST,
    TRAIN,
    VALIDATION,
    ImageTable,
    tidy,
)
from mbdg_repro.experiments.spec import VALIDATION_SHARE, RunSpec

NO_GROUP = -1
Keys = NDArray[np.int64]
"""A number for each image, by position in the cache. It depends on pixels, and on no name."""


class OwnImages(ImageBenchmark):
    families = ("images",)

    def __init__(self, name: str, table: ImageTable, origin: Origin) -> None:
        if table.rows["split"].isin(["", TRAIN]).all():
            table = table.with_columns(split="")
        paths = table.rows["path"].tolist()
        sizes = (copies.SIDE,)
        cache = ImageCache(table.source, table.root, paths, origin.white, usual_sizes=sizes)
        super().__init__(table, cache, origin.skip_unreadable)
        self.name = name
        self.origin = origin
        rows = table.rows
        self._splits = set(rows["split"].unique()) - {""}
        self._trainable = set(rows["domain"][rows["split"].isin(["", TRAIN])])

    def with_white(self, white: White) -> Benchmark:
        return OwnImages(self.name, self.table, self.origin.model_copy(update={"white": white}))

    def sources(self, held_out: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in super().sources(held_out) if name in self._trainable)

    def domain(self, name: str, trial: int, pixels: int, share: float = VALIDATION_SHARE) -> Domain:
        rows, images = self._rows_and_images(name, pixels)
        if self._is_plain:
            return split_domain(name, images, trial, share)
        parts = rows["split"].to_numpy(copy=True)
        undecided = np.isin(parts, [""] if VALIDATION in self._splits else ["", TRAIN])
        units = self._units[rows.index]
        drawn = draw_validation(units[undecided], images.labels.numpy()[undecided], trial, share)
        parts[undecided] = np.where(drawn, VALIDATION, TRAIN)
        train, validation, test = (
            images[torch.from_numpy(parts == part)] for part in (TRAIN, VALIDATION, TEST)
        )
        return Domain(name, train, validation, test if len(test) else None)

    def domains_for(self, spec: RunSpec) -> list[Domain]:
        """Validation leaves out what training knows. All else also leaves out what validates."""
        domains = super().domains_for(spec)
        if self._is_plain:
            return domains
        seen = [domain for domain in domains if domain.name not in spec.held_out]
        trained = Split.joined([domain.train for domain in seen])
        selected = Split.joined([trained, *(domain.validation for domain in seen)])
        result = []
        for domain in domains:
            if domain.name in spec.held_out:
                known = dict.fromkeys(["train", "validation", "test"], selected)
                result.append(self._without_repeats(_as_target(domain), known))
            else:
                known = {"validation": trained, "test": selected}
                result.append(self._without_repeats(domain, known))
        return result

    def require_fit(self, spec: RunSpec) -> None:
        super().require_fit(spec)
        if self._is_plain:
            return
        for domain in self.domains_for(spec):
            if domain.name in spec.held_out and not len(domain.train):
                raise InputError(
                    f"Nothing is left to score in {domain.name}: {self._why_all_repeat(domain)}"
                )

    def _why_all_repeat(self, domain: Domain) -> str:
        if self.table.groups_from is None:
            return "its images are copies of the training domains'. Hold out another domain."
        return (
            f"each image of {domain.name} is a copy of a training image, or shares its group, "
            f"by {self.table.groups_from}. If each domain numbers its groups anew, give "
            "--groups-by-domain. To ignore a column of groups, give --column group= with no name."
        )

    def groups(self, split: Split) -> Keys | None:
        return None if (self._groups == NO_GROUP).all() else self.units(split)

    def units(self, split: Split) -> Keys:
        return self._units[split.rows.numpy()]

    def traces(self, split: Split) -> dict[str, Tensor]:
        rows = split.rows.numpy()
        groups = np.concatenate([self._names_within_domains[rows], self._group_names[rows]])
        return super().traces(split) | {
            "thumbnails": torch.from_numpy(self._cache.array(copies.SIDE)[rows]),
            "groups": _each_group(groups),
            "groups_anywhere": _each_group(self._names_anywhere[rows]),
        }

    def repeats(self, split: Split, traces: Mapping[str, Tensor]) -> Tensor:
        rows = split.rows.numpy()
        found = super().repeats(split, traces)
        if "thumbnails" not in traces:  # A named benchmark's run keeps only digests.
            return found
        numbers = np.concatenate([self._numbers[rows], traces["digests"]])
        thumbnails = np.concatenate([self._cache.array(copies.SIDE)[rows], traces["thumbnails"]])
        keys = copies.copy_keys(numbers, thumbnails)
        copied = np.isin(keys[: len(rows)], keys[len(rows) :])
        return found | torch.from_numpy(copied | self._of_known_groups(traces)[rows])

    def _of_known_groups(self, traces: Mapping[str, Tensor]) -> NDArray[np.bool_]:
        """One name in two domains is two groups if this data says so, or that of `traces` did."""
        known = np.isin(self._names_within_domains, traces["groups"])
        known |= np.isin(self._group_names, traces["groups"])
        if self.domains == (ONLY_DOMAIN,):  # These images may be from any domain.
            known |= np.isin(self._group_names, traces.get("groups_anywhere", []))
        return known

    def sets_of_copies(self, differing_in: str | None = None) -> list[list[str]]:
        """The paths of each repeated picture. If given, they must differ in that column."""
        rows = self.readable.assign(copy=self._copies[self.readable.index])
        rows = rows[rows["copy"].duplicated(keep=False)]
        if differing_in is not None:
            rows = rows[rows.groupby("copy")[differing_in].transform("nunique") > 1]
        paths: dict[int, list[str]] = {}
        for key, path in zip(rows["copy"], rows["path"], strict=True):
            paths.setdefault(key, []).append(tidy(path))
        return sorted(map(sorted, paths.values()))

    def groups_across(self, column: str) -> int:
        """How many groups have two values of a column."""
        groups = self._groups[self.readable.index]
        spread = self.readable[column].groupby(groups).nunique()
        return int((spread.drop(NO_GROUP, errors="ignore") > 1).sum())

    @cached_property
    def cautions(self) -> list[str]:  # type: ignore[override]
        cautions = list(super().cautions)
        contradictions = self.sets_of_copies("label")
        if contradictions:
            cautions.append(
                f"Labels contradict each other. Pictures whose copies are in different classes: "
                f"{len(contradictions):,}. `mbdg-repro inspect` lists them."
            )
        return cautions

    def _identity(self) -> pd.DataFrame:
        rows = self._usable[["label", "domain", "digest"]]
        if self._is_plain:
            return rows
        keys = {"copy": self._copies[rows.index], "group": self._groups[rows.index]}
        return rows.assign(split=self._usable["split"], **keys)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether it has no split, no copy, and no group of several images."""
        keys = self._copies[self.readable.index]
        alone = len(np.unique(keys)) == len(keys) and (self._groups == NO_GROUP).all()
        return bool(alone) and not self._splits

    @cached_property
    def _units(self) -> Keys:
        """The same within a group, and for copies that are in none."""
        return np.where(self._groups == NO_GROUP, self._copies, self._groups)

    @cached_property
    def _copies(self) -> Keys:
        """The same for copies of one picture."""
        return copies.copy_keys(self._numbers, self._cache.array(copies.SIDE))

    @cached_property
    def _groups(self) -> Keys:
        """The same within a group of several images."""
        numbers = pd.Series(self._numbers)[self.readable.index]
        names = self._group_names[numbers.index]
        groups = numbers[names != NO_GROUP].groupby(names[names != NO_GROUP])
        least = groups.transform("min")[groups.transform("size") > 1]
        keys = np.full(len(self._numbers), NO_GROUP)
        keys[least.index] = least
        return keys

    @property
    def _group_names(self) -> Keys:
        """A digest of each image's group, by which another dataset's groups are compared."""
        return self._names_within_domains if self.origin.groups_by_domain else self._names_anywhere

    @cached_property
    def _names_within_domains(self) -> Keys:
        return _digests(self.table.rows["domain"], self.table.rows["group"])

    @cached_property
    def _names_anywhere(self) -> Keys:
        return _digests([""] * len(self.table.rows), self.table.rows["group"])

    def _without_repeats(self, domain: Domain, known: Mapping[str, Split]) -> Domain:
        """`known` has, for each part that is scored, the images that it must not repeat."""
        changes: dict[str, Any] = {"repeats": {}}
        for part, split in domain.parts.items():
            if part not in known:
                continue
            rows = split.rows.numpy()
            others = known[part].rows.numpy()
            repeated = np.isin(self._copies[rows], self._copies[others])
            groups = self._groups[rows]
            repeated |= (groups != NO_GROUP) & np.isin(groups, self._groups[others])
            if repeated.any():
                changes[part] = split[torch.from_numpy(~repeated)]
                changes["repeats"][part] = int(repeated.sum())
        return replace(domain, **changes)


def _as_target(domain: Domain) -> Domain:
    """A held-out domain without training images is scored on what it has."""
    if len(domain.train):
        return domain
    if domain.test is not None:
        return replace(domain, train=domain.test, test=None)
    return replace(domain, train=domain.validation, validation=domain.train)


def _digests(places: Iterable[str], groups: Iterable[str]) -> Keys:
    pairs = list(zip(places, groups, strict=True))
    digests = {pair: seed_of(pair[0], _plain_group(pair[1])) for pair in set(pairs) if pair[1]}
    return np.array([digests.get(pair, NO_GROUP) for pair in pairs])


def _each_group(names: Keys) -> Tensor:
    return torch.from_numpy(np.unique(names[names != NO_GROUP]))


def _plain_group(name: str) -> str:
    """A spreadsheet turns the patient 062 into 62, or into 62.0."""
    return re.sub(r"^0*(\d+?)(\.0+)?$", r"\1", name.casefold())


def draw_validation(
    units: NDArray[np.int64], labels: NDArray[Any], trial: int, share: float
) -> NDArray[np.bool_]:
    """Whether each image validates. Whole units are taken in a random order, up to `share`.

    A unit's place in that order depends on its own key alone. So a patient who is in several
    domains tends to be on the same side in all. A unit stays in training if that would otherwise
    lose a class, or over half of the images beyond `share`.

    Args:
        units: (N,), a random-looking key that is the same within a group or a set of copies.
    """
    places = units.astype(np.uint64) * np.uint64(2 * seed_of(trial, "split") + 1)
    order = np.argsort(places, kind="stable")
    starts = np.flatnonzero(np.diff(places[order])) + 1
    wanted = int(share * len(units))
    most = (len(units) + wanted) // 2
    left = np.bincount(labels)
    validates = np.zeros(len(units), dtype=bool)
    taken = 0
    for start, end in zip([0, *starts], [*starts, len(units)], strict=True):
        if taken >= wanted:
            break
        members = order[start:end]
        after = left - np.bincount(labels[members], minlength=len(left))
        if taken + len(members) <= most and after[labels[members]].all():
            validates[members] = True
            taken += len(members)
            left = after
    return validates
