"""A finished classifier's scores on a dataset, from the images that it never trained on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
from torch import Tensor

from mbdg_repro.data import Benchmark, Domain, Split
from mbdg_repro.inference.predictor import Predictor
from mbdg_repro.report.recall import COLUMNS, scores_of


@dataclass(frozen=True)
class Part:
    """Some images of one domain, which are scored together."""

    domain: str
    name: str
    images: Split
    left_out: int = 0
    """How many more it had: training images, their copies, and the rest of their groups."""


def own_parts(domains: Iterable[Domain], held_out: Sequence[str]) -> list[Part]:
    """Of a run's own data: what training scored."""
    parts = []
    for domain in domains:
        scored = {"train": "held out"} if domain.name in held_out else {"validation": "validation"}
        for part, name in (scored | {"test": "test"}).items():
            if part in domain.parts:
                left_out = domain.repeats.get(part, 0)
                parts.append(Part(domain.name, name, domain.parts[part], left_out))
    return parts


def unseen_parts(data: Benchmark, pixels: int, traces: Mapping[str, Tensor] | None) -> list[Part]:
    """Of any other data: all but what `traces` of the training images rule out."""
    parts = []
    for name in data.domains:
        domain = data.domain(name, 0, pixels)
        splits = {"all": Split.joined([domain.train, domain.validation]), "test": domain.test}
        for part, images in splits.items():
            if images is None or not len(images):
                continue
            unseen = images[~data.repeats(images, traces)] if traces else images
            left_out = len(images) - len(unseen)
            title = "unseen" if left_out and part == "all" else part
            parts.append(Part(name, title, unseen, left_out))
    return parts


def describe_left_out(parts: Iterable[Part]) -> list[str]:
    counts = [
        f"{part.left_out:,} of {part.domain} ({part.name})" for part in parts if part.left_out
    ]
    text = (
        "Images that are left out, since the run trained on them, on an identical or near copy, "
        f"or on their group: {', '.join(counts)}."
    )
    return [text] if counts else []


def score_parts(predictor: Predictor, parts: Iterable[Part], data: Benchmark) -> pd.DataFrame:
    """A row for each part that has images."""
    positions = predictor.class_positions(data)
    size = len(predictor.classes)
    rows = []
    for part in parts:
        if not len(part.images):
            continue
        cells = size * positions[part.images.labels] + predictor.labels(part.images)
        confusion = cells.bincount(minlength=size**2).view(size, size).numpy()
        about = {"domain": part.domain, "part": part.name, "left_out": part.left_out}
        rows.append(about | scores_of(confusion, predictor.classes))
    return pd.DataFrame(rows, columns=["domain", "part", *COLUMNS, "left_out"])
