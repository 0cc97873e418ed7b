"""`adapt`: a new run for one site, which differs from the old one in its heads alone.

This is ours, and in neither paper.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.model_selection import GroupKFold
from torch import Tensor, nn

from mbdg_repro.data import Benchmark, Split
from mbdg_repro.data.catalog import opened
from mbdg_repro.data.unlabelled import Unlabelled
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import InputError
from mbdg_repro.inference.centring import Anchors, Centring, centre
from mbdg_repro.inference.combined import (
    ADAPTED,
    CombinedRun,
    combined_spec,
    member_features,
    save,
    unsaved,
)
from mbdg_repro.inference.ensemble import Ensemble, can_join, shares_of
from mbdg_repro.inference.predictor import predictor_of
from mbdg_repro.inference.refitting import refitted
from mbdg_repro.inference.run import Run
from mbdg_repro.report.diagnosis import all_scores
from mbdg_repro.seeding import stream
from mbdg_repro.spec import RunSpec
from mbdg_repro.store import checkpoints
from mbdg_repro.system import PathLike

MOST_IMAGES = 400
"""Without labels. More would take longer, and hardly move the mean."""
MOST_FOLDS = 10
TOLERATED_LOSS = 0.1
"""Of balanced accuracy. Cross-validation on a few images is too noisy for a stricter test."""
Heads = list[nn.Linear]


@dataclass(frozen=True)
class Examples:
    features: list[Tensor]
    """For each member."""
    labels: Tensor
    groups: Any
    traces: dict[str, Tensor]


class Adaptation:
    """A run's members as they were trained. An earlier adaptation of them plays no part."""

    def __init__(self, run: Run, device: str) -> None:
        self.run = run
        self.members = run.members if isinstance(run, CombinedRun) else [run]
        models = [member.model() for member in self.members]
        if not all(map(can_join, models)):
            raise InputError(
                f"{run} cannot be adapted, since it does not answer each image alone with a linear "
                "head. Train another algorithm, such as erm or mbdg."
            )
        self.ensemble = Ensemble(self.spec({}), models).eval().requires_grad_(False)
        chosen = choose_device(device)
        self.ensemble.featurizers.to(chosen)
        predictor = predictor_of(self.ensemble, run.record.white)
        self.predictor = replace(predictor, name=run.record.spec.key, device=chosen)

    def spec(self, settings: dict[str, Any]) -> RunSpec:
        old = self.run.record.spec
        shares = shares_of(old) or [1.0]
        kept = ("positive", "threshold") if old.members else ()
        threshold = {name: value for name, value in old.hyperparameters.items() if name in kept}
        specs = [member.record.spec for member in self.members]
        return combined_spec(ADAPTED, specs, shares, threshold | settings)

    def site(self, data: Benchmark) -> list[Tensor]:
        """The features of a sample of its images, with each picture once."""
        data, images = self._read(data)
        _, firsts = np.unique(data.numbers(images), return_index=True)
        order = torch.randperm(len(firsts), generator=stream("adapt"))[:MOST_IMAGES]
        sample = images[torch.from_numpy(firsts)[order]]
        return member_features(self.members, self.predictor, data, sample)

    def examples(self, data: Benchmark) -> Examples:
        """Without those that the data sets aside for testing."""
        if data.families[0] != "images":
            raise InputError(f"The labelled images must be files, and {data.name} has none.")
        positions = self.predictor.class_positions(data)
        data, images = self._read(data)
        if not len(images):
            raise InputError(
                f"{data.name} has only test images, and adapt never learns from those."
            )
        features = member_features(self.members, self.predictor, data, images)
        return Examples(features, positions[images.labels], data.units(images), data.traces(images))

    def centred(self, site: Sequence[Tensor]) -> tuple[Heads, Centring]:
        heads = copy.deepcopy([h for h in self.ensemble.heads if isinstance(h, nn.Linear)])
        saved = [checkpoints.load(member.training_folder().site_file) for member in self.members]
        anchors = [Anchors(own["means"], own["within"]) for own in saved if own]
        if len(anchors) < len(heads):
            reason = (
                "Centring needs to know where the run's training images lie. Repeat the command "
                "that trained it on image files, which records that and takes no step."
            )
            return heads, Centring([], 0.0, reason)
        logits = [head(own) for head, own in zip(heads, site, strict=True)]
        centring = centre(logits, anchors, self.ensemble.log_shares.flatten().exp())
        for head, shift in zip(heads, centring.shifts, strict=True):
            head.bias.data += shift
        return heads, centring

    def logits(self, heads: Sequence[nn.Module], features: Sequence[Tensor]) -> Tensor:
        return self.ensemble.from_logits([h(own) for h, own in zip(heads, features, strict=True)])

    def cross_validation(
        self, heads: Heads, examples: Examples, site: Sequence[Tensor]
    ) -> dict[str, Any] | None:
        """Copies and groups stay on one side. None if nothing can be left out."""
        count = len(np.unique(examples.groups))
        if count < 2:
            return None
        logits = self.logits(heads, examples.features)
        unrefitted = self._scores(logits, examples)
        folds = GroupKFold(min(MOST_FOLDS, count)).split(examples.labels, groups=examples.groups)
        for kept, left_out in folds:
            features = [own[kept] for own in examples.features]
            new = _refitted(heads, features, examples.labels[kept], site)
            logits[left_out] = self.logits(new, [own[left_out] for own in examples.features])
        after = self._scores(logits, examples)
        before = self._scores(self.logits(list(self.ensemble.heads), examples.features), examples)
        return {
            "images": len(examples.labels),
            "before": before["balanced_accuracy"],
            "without_labels": unrefitted["balanced_accuracy"],
            "balanced_accuracy": after["balanced_accuracy"],
            "low": after["balanced_low"],
            "high": after["balanced_high"],
        }

    def _scores(self, logits: Tensor, examples: Examples) -> dict[str, Any]:
        labels = examples.labels.numpy()
        return all_scores(labels, logits.numpy(), self.predictor.classes, groups=examples.groups)

    def _read(self, data: Benchmark) -> tuple[Benchmark, Split]:
        how = self.predictor.preprocessing
        data = how.applied_to(data)
        self.predictor.class_positions(data)
        domains = [data.domain(name, 0, how.pixels, 0) for name in data.domains]
        return data, Split.joined([part for d in domains for part in (d.train, d.validation)])


def adapt(
    run: Run,
    folder: PathLike,
    labelled: Benchmark | PathLike | None,
    skip_unreadable: bool,
    device: str,
) -> Run:
    unlabelled = Unlabelled(folder, skip_unreadable)
    data = None if labelled is None else opened(labelled)
    adaptation = Adaptation(run, device)
    examples = None if data is None else adaptation.examples(data)
    site = adaptation.site(unlabelled)
    heads, centring = adaptation.centred(site)
    found: dict[str, Any] = {"from": run.record.spec.key, "images": len(site[0])}
    found |= {"centred": centring.trust, "refitted": False, "cross_validation": None}
    outcome = "Without labels, nothing can say how accurate it is there."
    if examples is not None:
        everything = [torch.cat(pair) for pair in zip(site, examples.features, strict=True)]
        scores = adaptation.cross_validation(heads, examples, everything)
        if scores and scores["balanced_accuracy"] >= scores["without_labels"] - TOLERATED_LOSS:
            heads = _refitted(heads, examples.features, examples.labels, everything)
            found["refitted"] = True
        found["cross_validation"] = scores
        outcome = _about_the_labels(scores, found["refitted"])
    if not (centring.trust or found["refitted"]):
        outcome = f"The new run answers as its members were trained to. {outcome}"
    found["verdict"] = f"{centring.reason} {outcome}"

    weights = nn.ModuleList(heads).state_dict()
    traces = examples.traces if examples and found["refitted"] else None
    site_name = [unlabelled.fingerprint, data.fingerprint if data else ""]
    settings = {"site": "+".join(site_name), "heads": checkpoints.digest(weights)[:16]}
    spec = adaptation.spec(settings | {"labelled": traces is not None})
    record = unsaved(spec, adaptation.members, weights, adaptation=found)
    return CombinedRun(record, save(record, weights, traces), run.backbone, run.function)


def _refitted(
    heads: Heads, features: Sequence[Tensor], labels: Tensor, site: Sequence[Tensor]
) -> Heads:
    members = zip(heads, features, site, strict=True)
    return [refitted(head, own, labels, of_site) for head, own, of_site in members]


def _about_the_labels(scores: dict[str, Any] | None, are_used: bool) -> str:
    if scores is None:
        return "The labelled images are all of one group, so nothing can check a refit on them."
    if not are_used:
        return (
            f"Refitting would lower its balanced accuracy on the labelled images from "
            f"{scores['without_labels']:.0%} to {scores['balanced_accuracy']:.0%}, so it is not "
            "done. Check the labels, or give more."
        )
    return (
        f"It is refitted on {scores['images']:,} labelled images. By cross-validation on those, "
        f"its balanced accuracy is {scores['balanced_accuracy']:.0%} (95% interval: "
        f"{scores['low']:.0%} to {scores['high']:.0%}), where it was {scores['before']:.0%}."
    )
