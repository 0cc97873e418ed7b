"""`adapt`: a new run for one site, which differs from the old one in its heads alone.

This is ours, and in neither paper.

It reads up to 400 unlabelled images. Labels that are clearly random are an error, and images that
the run trained on do not count as labels. Adapting an adapted run starts again from the original.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mbdg_repro.applied.images.opening import Unlabelled
from mbdg_repro.applied.shipping.centring import Anchors, Centring, centre
from mbdg_repro.applied.shipping.combined import (
    ADAPTED,
    CombinedRun,
    Ensemble,
    can_join,
    combined_spec,
    gather,
    member_features,
    predictor_for,
    save,
    shares_of,
    shifts_of,
    unsaved,
)
from mbdg_repro.applied.shipping.metrics import all_scores
from mbdg_repro.applied.shipping.refitting import Examples, objection, refitted, rescaled
from mbdg_repro.applied.shipping.training_images import training_traces
from mbdg_repro.core.errors import InputError
from mbdg_repro.core.seeding import stream
from mbdg_repro.experiments.datasets import Benchmark, Split
from mbdg_repro.experiments.datasets.catalog import opened
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.system import PathLike

MOST_IMAGES = 400
"""Without labels. More would take longer, and hardly move the mean."""
MOST_FOLDS = 10
ORIGINAL = "threshold_before_the_refit"
Heads = list[nn.Linear]


class Adaptation:
    """A run's members as they were trained. An earlier adaptation of them plays no part."""

    def __init__(self, run: Run, device: str) -> None:
        self.run = run
        self.members = run.members
        models = [member.model() for member in self.members]
        if not all(map(can_join, models)):
            raise InputError(
                f"{run} cannot be adapted, since it does not answer each image alone with a linear "
                "head. Train another algorithm, such as erm or mbdg."
            )
        self.ensemble = Ensemble(self.spec({}), models).eval().requires_grad_(False)
        chosen = choose_device(device)
        self.ensemble.featurizers.to(chosen)
        self.predictor = replace(predictor_for(run.record, self.ensemble), device=chosen)

    def spec(self, settings: dict[str, Any]) -> RunSpec:
        shares = shares_of(self.run.record.spec) or [1.0]
        specs = [member.record.spec for member in self.members]
        return combined_spec(ADAPTED, specs, shares, settings)

    def threshold(self, after_a_refit: bool) -> dict[str, Any]:
        """The settings of the run's threshold, if it has one. A refit has smaller logits."""
        spec = self.run.record.spec
        old: dict[str, Any] = spec.hyperparameters
        if not (spec.members and "threshold" in old):
            return {}
        kept = {name: old[name] for name in ("positive", "named") if name in old}
        value = old.get(ORIGINAL, old["threshold"])
        if after_a_refit:
            return kept | {"threshold": rescaled(value), ORIGINAL: value}
        return kept | {"threshold": value}

    def site(self, data: Benchmark) -> list[Tensor]:
        """The features of a sample of its images, with each picture once."""
        images = self._read(data)
        _, firsts = np.unique(data.numbers(images), return_index=True)
        order = torch.randperm(len(firsts), generator=stream("adapt"))[:MOST_IMAGES]
        sample = images[torch.from_numpy(firsts)[order]]
        return member_features(self.members, self.predictor, data, sample)

    def examples(self, data: Benchmark) -> Examples:
        """The labelled images, without those for testing or that the run trained on."""
        if data.families[0] != "images":
            raise InputError(f"The labelled images must be files, and {data.name} has none.")
        positions = self.predictor.class_positions(data)
        images = self._read(data)
        if not len(images):
            raise InputError(
                f"{data.name} has only test images, and adapt never learns from those."
            )
        trained = training_traces(self.run, data)
        new = images if trained is None else images[~data.repeats(images, trained)]
        if not len(new):
            raise InputError(
                f"{self.run} trained on all the labelled images, on their copies or on their "
                "groups, so they say nothing about a new site. Label images of that site."
            )
        known = None if trained is None else len(images) - len(new)
        labels = positions[new.labels]
        lacking = [name for at, name in enumerate(self.predictor.classes) if at not in labels]
        if lacking:
            raise InputError(
                f"No {'new ' if known else ''}labelled image is of {', '.join(lacking)}. A refit "
                "would give a class without labels away to the others. Label a few images of "
                "every class, or adapt without labels."
            )
        features = member_features(self.members, self.predictor, data, new)
        return Examples(features, labels, data.units(new), data.traces(new), known)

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
        """The ensemble's logits under these heads, without any threshold."""
        return self.ensemble.from_logits([h(own) for h, own in zip(heads, features, strict=True)])

    def refit(
        self, heads: Heads, examples: Examples, site: Sequence[Tensor]
    ) -> tuple[Heads | None, dict[str, Any] | None, str]:
        """The new heads if the labels support them, the scores of those, and a verdict."""
        if len(np.unique(examples.groups)) < 2:
            return None, None, "It is not refitted, since the labelled images are of one group."
        everything = [torch.cat(pair) for pair in zip(site, examples.features, strict=True)]
        centred = self.logits(heads, examples.features)
        crossed = self._cross_validated(heads, examples, everything)
        reason = objection(examples, *(self._scores(each, examples) for each in (centred, crossed)))
        if reason is not None:
            return None, None, reason
        original = self.logits(list(self.ensemble.heads), examples.features)
        before, unrefitted = (
            self._scores(each, examples, self.threshold(after_a_refit=False))["balanced_accuracy"]
            for each in (original, centred)
        )
        after = self._scores(crossed, examples, self.threshold(after_a_refit=True))
        scores = {
            "images": len(examples.labels),
            "before": before,
            "without_labels": unrefitted,
            "balanced_accuracy": after["balanced_accuracy"],
            "low": after["balanced_low"],
            "high": after["balanced_high"],
        }
        verdict = (
            f"It is refitted on {scores['images']:,} labelled images. By cross-validation on "
            f"those, its balanced accuracy is {scores['balanced_accuracy']:.0%} (95% interval: "
            f"{scores['low']:.0%} to {scores['high']:.0%}), where it was {before:.0%}."
        )
        return _refitted(heads, examples.features, examples.labels, everything), scores, verdict

    def _cross_validated(self, heads: Heads, examples: Examples, site: Sequence[Tensor]) -> Tensor:
        """Each example's logits, from a refit without it, its copies and its group."""
        from sklearn.model_selection import GroupKFold  # It is slow to import.

        count = min(MOST_FOLDS, len(np.unique(examples.groups)))
        logits = torch.empty(len(examples.labels), len(self.predictor.classes))
        for kept, left_out in GroupKFold(count).split(examples.labels, groups=examples.groups):
            features = [own[kept] for own in examples.features]
            new = _refitted(heads, features, examples.labels[kept], site)
            logits[left_out] = self.logits(new, [own[left_out] for own in examples.features])
        return logits

    def _scores(
        self, logits: Tensor, examples: Examples, threshold: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        classes = self.predictor.classes
        shifted = logits + shifts_of(threshold or {}, classes)
        return all_scores(examples.labels.numpy(), shifted.numpy(), classes, groups=examples.groups)

    def _read(self, data: Benchmark) -> Split:
        pixels = self.predictor.preprocessing.pixels
        self.predictor.class_positions(data)
        domains = [data.domain(name, 0, pixels, 0) for name in data.domains]
        return Split.joined([part for d in domains for part in (d.train, d.validation)])


def adapt(
    run: Run,
    folder: PathLike,
    labelled: Benchmark | PathLike | None,
    skip_unreadable: bool,
    device: str,
) -> Run:
    unlabelled = Unlabelled(folder, skip_unreadable, run.record.white)
    adaptation = Adaptation(run, device)
    how = adaptation.predictor.preprocessing
    data = None if labelled is None else how.applied_to(opened(labelled))
    examples = None if data is None else adaptation.examples(data)
    site = adaptation.site(unlabelled)
    heads, centring = adaptation.centred(site)
    new, scores, outcome = None, None, "Without labels, nothing can say how accurate it is there."
    if examples is not None:
        new, scores, outcome = adaptation.refit(heads, examples, site)
    is_refitted = new is not None
    threshold = adaptation.threshold(is_refitted)
    sentences = [centring.reason, outcome, *_about_known(examples)]
    if not (centring.trust or is_refitted):
        sentences.append("The new run answers as its members were trained to.")
    elif threshold:
        sentences.append("Only `evaluate` on more labels can say what its threshold gives there.")
    if run.record.spec.hyperparameters.get("labelled"):
        sentences.append(f"It starts from the original, without the refit of {run}.")
    found = {"from": run.record.spec.key, "images": len(site[0]), "centred": centring.trust}
    found |= {"refitted": is_refitted, "cross_validation": scores, "verdict": " ".join(sentences)}

    weights = nn.ModuleList(new or heads).state_dict()
    traces = examples.traces if examples and is_refitted else None
    site_name = [unlabelled.fingerprint, data.fingerprint if data else ""]
    settings = {"site": "+".join(site_name), "heads": checkpoints.digest(weights)[:16]}
    spec = adaptation.spec(threshold | settings | {"labelled": is_refitted})
    record = unsaved(spec, adaptation.members, weights, adaptation=found, white=run.record.white)
    gather(adaptation.members)
    return CombinedRun(record, save(record, weights, traces), run.backbone, run.function)


def _refitted(
    heads: Heads, features: Sequence[Tensor], labels: Tensor, site: Sequence[Tensor]
) -> Heads:
    members = zip(heads, features, site, strict=True)
    return [refitted(head, own, labels, of_site) for head, own, of_site in members]


def _about_known(examples: Examples | None) -> list[str]:
    if examples is None or examples.known == 0:
        return []
    if examples.known is None:
        return ["This copy cannot check whether it trained on the labelled images."]
    return [f"Labelled images that it knows from training, and leaves out: {examples.known:,}."]
