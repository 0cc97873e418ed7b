"""`audit`: MBDG's constraint as a measuring tool. What does a classifier still react to?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor

from mbdg_repro.applied.assess.findings import Audit, Example
from mbdg_repro.applied.assess.site import site_of
from mbdg_repro.applied.assess.subject import Subject, subject_of
from mbdg_repro.applied.images.opening import Unlabelled, is_flat
from mbdg_repro.applied.shipping.metrics import effective_images
from mbdg_repro.applied.shipping.recommendation import beyond_luck
from mbdg_repro.applied.shipping.scores import (
    Part,
    describe_left_out,
    score_parts,
    unseen_by,
    unseen_parts,
)
from mbdg_repro.core.primal_dual import prediction_distance
from mbdg_repro.core.seeding import seeded, stream
from mbdg_repro.core.settings import Settings, validate
from mbdg_repro.core.transformations import Transformation
from mbdg_repro.core.transformations.files import is_a_path, load_transformation
from mbdg_repro.core.transformations.function import ImageFunction, OwnTransformation
from mbdg_repro.core.transformations.registry import OWN, in_words, make_transformation
from mbdg_repro.experiments.datasets import Benchmark, Split
from mbdg_repro.experiments.datasets.catalog import opened
from mbdg_repro.experiments.runs.fit import fit
from mbdg_repro.experiments.runs.predictor import OfImages, Predictor
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.runs.transformations import fitting, learning, require_fitting
from mbdg_repro.experiments.system import PathLike

USUAL = ("hue", "colour", "stain", "b+c", "ra-geom")
WORST = 6
TRAINED_ON = "trained on"
Asked = str | Sequence[str] | Mapping[str, ImageFunction | Transformation]


class Sample(Settings):
    images: PositiveInt


def audit(
    model: Run | PathLike | OfImages,
    data: Benchmark | PathLike,
    transformations: Asked = (),
    *,
    images: int = 200,
    pixels: int | None = None,
    classes: Sequence[str] | None = None,
    selection: str | None = None,
    device: str = "auto",
) -> Audit:
    """How often each G flips the prediction in each domain, and how far it moves it.

    A run is measured on images that it never trained on. A flat folder needs no labels, and is
    also compared with the run's training images.

    Args:
        model: a run, its name or folder, an exported file, or any function or module from
            (N, C, H, W) in [0, 1] to logits.
        transformations: names of G, or your own by name. By default, the run's G and `USUAL`.
        images: the most to draw from each domain.
        pixels, classes: for your own classifier: its size of image, and the order of its logits
            if that is not the data's.
        selection: for a run: the rule that picks its checkpoint.
    """
    count = validate(Sample, {"images": images}).images
    data = Unlabelled(data) if not isinstance(data, Benchmark) and is_flat(data) else opened(data)
    subject = subject_of(model, data, pixels, classes, selection, device)
    predictor = subject.predictor
    data = predictor.preprocessing.applied_to(data)
    positions = predictor.class_positions(data)
    # An exported file needs no code, so the G of its run is not tried unasked.
    run = None if subject.is_exported else subject.run
    chosen = _transformations(transformations, run, data, predictor.preprocessing.pixels, device)
    parts, warnings = _parts(subject, data)

    rows = []
    worst = dict[str, list[Example]]()
    answers = []
    measured = []
    for domain, sample in _samples(parts, count).items():
        batches = [sample[batch] for batch in predictor.batches(len(sample))]
        before = [predictor.logits(batch.images()) for batch in batches]
        labels = torch.cat(before).argmax(dim=1)
        answers.append(labels)
        accuracy = math.nan
        if data.is_labelled and parts[0].name != TRAINED_ON:
            scored = Split.joined(batches)
            truth = positions[scored.labels]
            accuracy = (labels == truth).double().mean().item()
            measured.append((labels, truth, data.units(scored)))
        for name, G in chosen.items():
            with seeded("audit", name, domain):
                row, examples = _measure(predictor, G, batches, before)
            rows.append({"transformation": name, "domain": domain} | row | {"accuracy": accuracy})
            examples = [*worst.get(name, []), *(replace(e, domain=domain) for e in examples)]
            worst[name] = sorted(examples, key=lambda example: -example.distance)[:WORST]
    given = torch.cat(answers)
    only_answer = predictor.classes[given[0]] if len(given.unique()) == 1 else None

    def scores() -> pd.DataFrame:
        return score_parts(predictor, [part for part in parts if part.name != TRAINED_ON], data)

    site = None
    if isinstance(data, Unlabelled):
        site = site_of(data, given, predictor.classes, subject.run)
    numbers = pd.DataFrame(rows)
    words = {name: _in_words(name, transformations) for name in chosen}
    found = (numbers, worst, scores, subject.run, warnings, words, site)
    beats_chance = _beats_chance(measured) if measured else None
    return Audit(predictor.name, data, *found, beats_chance, only_answer)


def _in_words(name: str, asked: Asked) -> str:
    is_own = isinstance(asked, Mapping) or is_a_path(name)
    return f"The G called {name} is your own." if is_own else in_words(name)


def _parts(subject: Subject, data: Benchmark) -> tuple[list[Part], list[str]]:
    """The images to measure, and what a reader must know about them."""
    pixels = subject.predictor.preprocessing.pixels
    everything = unseen_parts(data, pixels, traces=None)
    if subject.run is None:
        return everything, ["Its training images are unknown. Any among these flatter it."]
    parts = unseen_by(subject.run, data)
    if any(len(part.images) for part in parts):
        return parts, describe_left_out(parts)
    warning = (
        "The run trained on all of these images, or cannot rule that out. So no accuracy is given, "
        "and new images may flip more often. Audit it on others."
    )
    return [replace(part, name=TRAINED_ON) for part in everything], [warning]


def _samples(parts: Sequence[Part], count: int) -> dict[str, Split]:
    samples = {}
    for domain in dict.fromkeys(part.domain for part in parts if len(part.images)):
        images = Split.joined([part.images for part in parts if part.domain == domain])
        order = torch.randperm(len(images), generator=stream("audit", domain))
        samples[domain] = images[order[:count]]
    return samples


def _measure(
    predictor: Predictor, G: Transformation, batches: list[Split], before: list[Tensor]
) -> tuple[dict[str, Any], list[Example]]:
    flips = []
    distances = []
    examples = []
    for batch, logits in zip(batches, before, strict=True):
        images = batch.images()
        changed = G.sample(images)
        after = predictor.logits(changed)
        flips.append(logits.argmax(dim=1) != after.argmax(dim=1))
        plain = [predictor.without_threshold(each.double()) for each in (logits, after)]
        distances.append(prediction_distance(*plain).clamp(min=0))
        for row in distances[-1].argsort(descending=True)[:WORST].tolist():
            answers = [_answer(scores[row], predictor) for scores in (logits, after)]
            pair = torch.stack([images[row], changed[row]])
            examples.append(Example(pair, answers, distances[-1][row].item()))
        examples = sorted(examples, key=lambda example: -example.distance)[:WORST]
    row = {
        "images": sum(map(len, batches)),
        "flip_rate": torch.cat(flips).double().mean().item(),
        "distance": torch.cat(distances).mean().item(),
    }
    return row, examples


def _answer(logits: Tensor, predictor: Predictor) -> str:
    """The label and its probability, as `predict` gives them."""
    label = int(logits.argmax())
    return f"{predictor.classes[label]}, {predictor.probabilities(logits[None])[0, label]:.0%}"


def _beats_chance(measured: Sequence[tuple[Tensor, Tensor, NDArray[Any]]]) -> bool:
    """Whether the domains' answers beat guessing. One class alone cannot show that."""
    answers, labels, units = (np.concatenate(each) for each in zip(*measured, strict=True))
    recalls = [np.mean(answers[labels == label] == label) for label in np.unique(labels)]
    sizes = np.array([effective_images(labels, units)])
    return bool(np.mean(recalls) > beyond_luck(1 / len(recalls), sizes))


def _transformations(
    asked: Asked, run: Run | None, data: Benchmark, pixels: int, device: str
) -> dict[str, Transformation]:
    if isinstance(asked, Mapping):
        return {
            str(name): G if isinstance(G, Transformation) else OwnTransformation(G)
            for name, G in asked.items()
        }
    of_run = _name_of_its_g(run)
    names = [asked] if isinstance(asked, str) else list(asked)
    if not names:
        names = [*filter(None, [of_run]), *fitting(data.families), *USUAL]
    return {
        name: run.transformation() if run and name == of_run else _made(name, data, pixels, device)
        for name in dict.fromkeys(names)
    }


def _name_of_its_g(run: Run | None) -> str | None:
    """The name of the run's G, if it has one that it can rebuild."""
    specs = [] if run is None else [run.record.spec, *run.record.spec.members.values()]
    name = next((spec.name_of_g for spec in specs if spec.name_of_g), None)
    if run and name and name.startswith(OWN) and run.function is None:
        return None
    return name


def _made(name: str, data: Benchmark, pixels: int, device: str) -> Transformation:
    """A G that is learned is learned from the audited images."""
    if is_a_path(name):
        return load_transformation(name)
    require_fitting(name, 1, data.families)
    learned = {
        link: fit(data, algorithm, settings=settings, device=device, progress=not settings)
        for link, (algorithm, settings) in learning(name, pixels).items()
    }
    links = {link: run.transformation() for link, run in learned.items()}
    return make_transformation(name, dataset=data.name, sources=data.domains, learned=links)
