"""`audit`: MBDG's constraint as a measuring tool. What does a classifier still react to?"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from mbdg_repro.assess.findings import Audit, Example
from mbdg_repro.assess.subject import Logits, Subject, subject_of
from mbdg_repro.data import Benchmark, Split
from mbdg_repro.data.catalog import opened
from mbdg_repro.devices import CPU
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.primal_dual import prediction_distance
from mbdg_repro.runs import metrics
from mbdg_repro.runs.checks import LIMITS
from mbdg_repro.runs.evaluate import apply_to
from mbdg_repro.runs.own import fit
from mbdg_repro.runs.run import Run
from mbdg_repro.seeding import seeded, stream
from mbdg_repro.spec import LEARNED_BY, OWN, Settings, validate
from mbdg_repro.system import PathLike
from mbdg_repro.transformations import Transformation
from mbdg_repro.transformations.colour import as_named
from mbdg_repro.transformations.fixed import FIXED, ImageFunction, OwnTransformation
from mbdg_repro.transformations.known import KNOWN

USUAL = ("hue", "colour", "stain", "b+c", "ra-geom")
CHUNK, WORST = 32, 6
Given = str | Sequence[str] | Mapping[str, ImageFunction | Transformation]


class Sizes(Settings):
    images: PositiveInt
    pixels: int = Field(gt=0, le=LIMITS["pixels"])


def audit(
    model: Run | PathLike | Logits,
    data: Benchmark | PathLike,
    transformations: Given = (),
    *,
    images: int = 200,
    pixels: int | None = None,
    classes: Sequence[str] | None = None,
    selection: str | None = None,
    device: str = "auto",
) -> Audit:
    """How often each G flips the prediction in each domain, and how far it moves it.

    Args:
        model: a run, its name or folder, an exported file, or any function or module from
            (N, C, H, W) in [0, 1] to logits.
        transformations: names of G, or your own by name. By default, the run's G and `USUAL`.
        images: the most to draw from each domain.
        pixels, classes: for your own classifier: its size of image, and the order of its logits
            if that is not the data's.
        selection: for a run: the rule that picks its checkpoint.
    """
    data = opened(data)
    subject = subject_of(model, data, pixels, classes, selection, device)
    if subject.pixels is None:
        raise InputError("Say what size of image your classifier reads, with pixels=.")
    size = validate(Sizes, {"images": images, "pixels": subject.pixels})
    positions = metrics.class_positions(data, subject.classes, subject.channels, subject.name)
    data.prepare(size.pixels)
    chosen = _transformations(transformations, subject.run, data, size.pixels, device)

    whole = {name: data.domain(name, 0, size.pixels, share=0).train for name in data.domains}
    rows, worst = [], dict[str, list[Example]]()
    for domain, split in whole.items():
        sample = split[torch.randperm(len(split), generator=stream("audit", domain))[: size.images]]
        before = [subject.logits(chunk.images()) for chunk in sample.chunks(CHUNK)]
        for name, G in chosen.items():
            with seeded("audit", name, domain):
                row, examples = _measure(subject, G, sample, before)
            rows.append({"transformation": name, "domain": domain} | row)
            examples = [*worst.get(name, []), *(replace(e, domain=domain) for e in examples)]
            worst[name] = sorted(examples, key=lambda each: -each.distance)[:WORST]

    def scores() -> pd.DataFrame:
        if subject.run is not None:
            return subject.run.evaluate(data, device=device, selection=selection)
        parts = ((name, "all", [split]) for name, split in whole.items())
        return metrics.score_parts(parts, label, positions, subject.classes)

    def label(split: Split) -> Tensor:
        return apply_to(subject.logits, split, CPU).argmax(dim=1)

    return Audit(subject.name, data, pd.DataFrame(rows), worst, scores, subject.run)


def _measure(
    subject: Subject, G: Transformation, sample: Split, before: list[Tensor]
) -> tuple[dict[str, Any], list[Example]]:
    flips, distances, examples = [], [], []
    for chunk, logits in zip(sample.chunks(CHUNK), before, strict=True):
        images = chunk.images()
        after = subject.logits(changed := G.sample(images))
        flips.append(logits.argmax(dim=1) != after.argmax(dim=1))
        distances.append(prediction_distance(logits, after).clamp(min=0))
        for row in distances[-1].argsort(descending=True)[:WORST].tolist():
            answers = [_answer(each[row], subject.classes) for each in (logits, after)]
            pair = torch.stack([images[row], changed[row]])
            examples.append(Example(pair, answers, distances[-1][row].item()))
        examples = sorted(examples, key=lambda each: -each.distance)[:WORST]
    flip_rate, distance = (torch.cat(each).double().mean().item() for each in (flips, distances))
    return {"images": len(sample), "flip_rate": flip_rate, "distance": distance}, examples


def _answer(logits: Tensor, classes: Sequence[str]) -> str:
    return f"{classes[int(logits.argmax())]}, {logits.softmax(dim=0).max():.0%}"


def _transformations(
    given: Given, run: Run | None, data: Benchmark, pixels: int, device: str
) -> dict[str, Transformation]:
    if isinstance(given, Mapping):
        return {
            str(name): G if isinstance(G, Transformation) else OwnTransformation(G)
            for name, G in given.items()
        }
    own = run.record.spec.name_of_g if run else None
    own = None if run and own and own.startswith(OWN) and run.function is None else own
    known = ["known"] if data.families[-1] in KNOWN else []
    names = ([given] if isinstance(given, str) else given) or [own or "", *known, *USUAL]
    chosen = {}
    for name in dict.fromkeys(filter(None, names)):
        if run and name == own:
            chosen[name] = run.transformation()
            continue
        require_choice("transformation", name, [*LEARNED_BY, *known, *FIXED])
        if name in LEARNED_BY:
            options: dict[str, Any] = {"settings": {"pixels": pixels} if name != "learned" else {}}
            learned = fit(
                data, LEARNED_BY[name], device=device, progress=name == "learned", **options
            )
            chosen[name] = as_named(name, learned.transformation())
        else:
            chosen[name] = (
                KNOWN[data.families[-1]](data.domains) if name == "known" else FIXED[name]
            )
    return chosen
