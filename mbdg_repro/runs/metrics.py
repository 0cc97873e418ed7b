"""A finished classifier's scores on a dataset, from the images that it never trained on."""

import logging
from collections.abc import Callable, Iterator, Sequence

import pandas as pd
import torch
from torch import Tensor

from mbdg_repro.data import Benchmark, Domain, Split
from mbdg_repro.errors import InputError
from mbdg_repro.report.recall import COLUMNS, scores_of
from mbdg_repro.runs import checkpoints
from mbdg_repro.runs.store import RunFolder
from mbdg_repro.spec import RunSpec

log = logging.getLogger(__name__)

Part = tuple[str, str, list[Split]]
"""A domain's name, which part of it this is, and its images."""


def domains_of(data: Benchmark, spec: RunSpec) -> Iterator[Domain]:
    """As `spec` splits them, if they are its own."""
    data.prepare(spec.pixels)
    split = (spec.trial, spec.pixels, spec.validation_share)
    return (data.domain(name, *split) for name in data.domains)


def trained_on(spec: RunSpec, data: Benchmark) -> Tensor:
    """The digests of the training images."""
    sources = data.sources(spec.held_out)
    if data.families[0] != "images":
        return torch.empty(0)
    return torch.cat([data.digests(d.train) for d in domains_of(data, spec) if d.name in sources])


def own_parts(spec: RunSpec, domains: Iterator[Domain]) -> Iterator[Part]:
    """What training scored."""
    for domain in domains:
        if domain.name in spec.held_out:
            yield domain.name, "held out", [domain.train]
        else:
            yield domain.name, "validation", [domain.validation]


def unseen_parts(spec: RunSpec, folder: RunFolder, data: Benchmark) -> Iterator[Part]:
    """Of the run's own data, or of any other. There, training images are known by their pixels."""
    domains = domains_of(data, spec)
    if data.fingerprint == spec.fingerprint:
        yield from own_parts(spec, domains)
        return
    saved, are_files = checkpoints.load(folder.images_file), data.families[0] == "images"
    if saved is None and are_files:
        log.warning(
            "%s has no list of its training images, so any that this data holds are scored too. "
            "Training it again on its own data writes that list, and takes no step.",
            spec.key,
        )
    for domain in domains:
        splits = whole = [domain.train, domain.validation]
        if saved is not None and are_files:
            splits = [split[~torch.isin(data.digests(split), saved["digests"])] for split in whole]
        if seen := sum(map(len, whole)) - sum(map(len, splits)):
            log.warning("Leaving out %d images of %s that the run trained on.", seen, domain.name)
        yield domain.name, "unseen" if seen else "all", splits


def class_positions(data: Benchmark, classes: Sequence[str], channels: int, name: str) -> Tensor:
    """Where each class of `data` is among a classifier's, if that can read the data."""
    if unknown := [each for each in data.classes if each not in classes]:
        raise InputError(
            f"{name} knows the classes {', '.join(classes)}, but the data also has "
            f"{', '.join(unknown)}. Rename them with class_map when you load it."
        )
    if data.channels != channels:
        raise InputError(f"{name} reads {channels} channels, not {data.channels}.")
    return torch.tensor([classes.index(each) for each in data.classes])


def score_parts(
    parts: Iterator[Part],
    label: Callable[[Split], Tensor],
    positions: Tensor,
    classes: Sequence[str],
) -> pd.DataFrame:
    """A row for each part that has images. `label` gives positions in `classes`."""
    rows, size = [], len(classes)
    for domain, part, splits in parts:
        if cells := [size * positions[s.labels] + label(s) for s in splits if len(s)]:
            confusion = torch.cat(cells).bincount(minlength=size**2).view(size, size).numpy()
            rows.append({"domain": domain, "part": part} | scores_of(confusion, classes))
    return pd.DataFrame(rows, columns=["domain", "part", *COLUMNS])
