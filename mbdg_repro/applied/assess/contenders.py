"""What `compare` chooses among: each candidate as it would be shipped, and their ensemble."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mbdg_repro.applied.assess.candidates import Candidate
from mbdg_repro.applied.shipping.combined import (
    ENSEMBLE,
    THRESHOLDED,
    CombinedRun,
    can_join,
    combined_spec,
    heads_of,
    save,
    shifts_of,
    unsaved,
)
from mbdg_repro.applied.shipping.metrics import all_scores, effective_images
from mbdg_repro.applied.shipping.recommendation import choose_threshold, ensemble_shares
from mbdg_repro.core.errors import InputError
from mbdg_repro.core.settings import Value
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.predictor import Predictor, predictor_of
from mbdg_repro.experiments.runs.run import open_run
from mbdg_repro.experiments.runs.scoring import balanced_accuracy
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Balanced, Evaluation

METRICS = ("balanced_accuracy", "accuracy")
TIMED_IMAGES = 4
Scores = dict[str, NDArray[Any]]
"""By metric: a score for each source domain."""


@dataclass(frozen=True)
class Goal:
    metric: str
    positive: int | None = None
    """Of two classes: the one that the user looks for."""
    sensitivity: float | None = None


@dataclass(frozen=True)
class Contender:
    title: str
    members: Sequence[Candidate]
    shares: Sequence[float]
    probabilities: Mapping[str, Tensor]
    """On each source domain, from runs that did not train on it."""
    logits: Mapping[str, Tensor]
    """The same under its threshold, so that the largest is the answer."""
    scores: Scores
    """Of those answers."""
    megabytes: float
    milliseconds: float
    """For one image, on this machine."""
    threshold: Mapping[str, Value] | None
    can_join: bool
    """Whether it can be a member of an ensemble, or have a threshold."""

    @property
    def spec(self) -> RunSpec:
        """The spec of the run to ship."""
        finals = [member.final for member in self.members]
        if len(finals) == 1 and self.threshold is None:
            return finals[0]
        kind = THRESHOLDED if len(finals) == 1 else ENSEMBLE
        return combined_spec(kind, finals, self.shares, self.threshold or {})


class Folds:
    """The source domains, each as it is scored when a run did not train on it."""

    def __init__(self, data: Benchmark, first: Candidate, goal: Goal, device: str) -> None:
        self.data = data
        self.goal = goal
        self.device = device
        self.sources = list(data.sources(first.final.held_out))
        self.domains = {
            domain.name: domain
            for spec in (*first.folds, first.final)
            for domain in data.domains_for(spec)
            if domain.name in spec.held_out
        }
        self.labels = {name: self.domains[name].train.labels for name in self.sources}

    def contenders(self, candidates: Sequence[Candidate]) -> list[Contender]:
        singles = [self._single(candidate) for candidate in candidates]
        able = [single for single in singles if single.can_join]
        if self.goal.sensitivity is not None and len(able) < len(singles):
            title = next(single.title for single in singles if not single.can_join)
            raise InputError(f"{title} can have no threshold. Leave out it, or the sensitivity.")
        return [*singles, self._ensemble(able)] if len(able) > 1 else singles

    def evaluate(self, contender: Contender) -> pd.DataFrame:
        """The contender's scores, in the form of `Run.evaluate`."""
        rows = []
        for name, labels in self.labels.items():
            logits = contender.logits[name].numpy()
            groups = self.data.groups(self.domains[name].train)
            scores = all_scores(
                labels.numpy(), logits, self.data.classes, self.goal.positive, groups
            )
            rows.append({"domain": name, "part": "held out"} | scores)
        return pd.DataFrame(rows)

    def sizes(self) -> NDArray[Any]:
        """For each domain: the number of independent images that a score on it is worth."""
        balanced = self.goal.metric != "accuracy"
        splits = [self.domains[name].train for name in self.sources]
        pairs = [(split.labels.numpy(), self.data.units(split)) for split in splits]
        return np.array([effective_images(labels, units, balanced) for labels, units in pairs])

    def chance(self) -> float:
        """The score of giving one answer to every image."""
        counts = [labels.unique(return_counts=True)[1].numpy() for labels in self.labels.values()]
        balanced = self.goal.metric != "accuracy"
        return float(np.mean([1 / len(n) if balanced else n.max() / n.sum() for n in counts]))

    def _single(self, candidate: Candidate) -> Contender:
        probabilities = {}
        for spec in candidate.folds:
            run = open_run(spec.key)
            model = run.model(self.device)
            predictor = predictor_of(model, run.record.spec.key)
            for domain in self.data.domains_for(spec):
                if domain.name in spec.held_out and domain.name in self.sources:
                    logits = run.outputs(predictor, self.data, domain.train)
                    probabilities[domain.name] = logits.double().softmax(dim=1)
        size = _megabytes(model.deployed), _milliseconds(predictor)
        members = [(candidate, 1.0)]
        return self._contender(candidate.title, members, probabilities, *size, can_join(model))

    def _ensemble(self, singles: Sequence[Contender]) -> Contender:
        """A domain's own scores have no part in the weights that it is scored with."""
        metric = self.goal.metric
        known = np.array([self._scores(single.probabilities)[metric] for single in singles])
        probabilities = {}
        for place, name in enumerate(self.sources):
            shares = ensemble_shares(np.delete(known, place, axis=1).mean(axis=1))
            each = torch.stack([single.probabilities[name] for single in singles])
            probabilities[name] = torch.einsum("m,mnc->nc", torch.from_numpy(shares), each)
        pairs = zip(singles, ensemble_shares(known.mean(axis=1)).tolist(), strict=True)
        members = [(single, share) for single, share in pairs if share]
        return self._contender(
            f"Ensemble of {len(members)}",
            [(single.members[0], share) for single, share in members],
            probabilities,
            sum(single.megabytes for single, _ in members),
            sum(single.milliseconds for single, _ in members),
        )

    def _contender(
        self,
        title: str,
        members: Sequence[tuple[Candidate, float]],
        probabilities: Mapping[str, Tensor],
        megabytes: float,
        milliseconds: float,
        joins: bool = True,
    ) -> Contender:
        logits = {name: own.clamp(min=1e-30).log() for name, own in probabilities.items()}
        threshold = None
        is_wanted = self.goal.sensitivity is not None or self.goal.metric != "accuracy"
        if joins and is_wanted and len(self.data.classes) == 2:
            threshold = self._threshold(logits, self.sources)
            logits = {name: logits[name] + self._shifts(logits, name) for name in self.sources}
        candidates, shares = zip(*members, strict=True)
        found = (probabilities, logits, self._scores(logits))
        return Contender(
            title, candidates, shares, *found, megabytes, milliseconds, threshold, joins
        )

    def _scores(self, outputs: Mapping[str, Tensor]) -> Scores:
        scored = [_scored(outputs[name], self.labels[name]) for name in self.sources]
        return {metric: np.array([own[metric] for own in scored]) for metric in METRICS}

    def _shifts(self, logits: Mapping[str, Tensor], scored: str) -> Tensor:
        """What the threshold that a domain is scored at adds to the logits.

        One that is chosen for a sensitivity is the one that is shipped. One that is chosen for the
        score would flatter it, so the domain has no part in that.
        """
        aims = self.goal.sensitivity is not None
        names = [name for name in self.sources if aims or name != scored]
        return shifts_of(self._threshold(logits, names), self.data.classes)

    def _threshold(self, logits: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Value]:
        """The threshold that those domains give. It is for the second class, if none is named."""
        named = self.goal.positive
        positive = 1 if named is None else named
        joined = torch.cat([logits[name] for name in names])
        log_odds = joined[:, positive] - joined[:, 1 - positive]
        is_positive = torch.cat([self.labels[name] for name in names]) == positive
        domains = np.repeat(names, [len(self.labels[name]) for name in names])
        wanted = self.goal.sensitivity
        if wanted is not None and not is_positive.any():
            raise InputError(f"No training domain has an image of {self.data.classes[positive]}.")
        value = choose_threshold(log_odds.numpy(), is_positive.numpy(), domains, wanted)
        threshold: dict[str, Value] = {"positive": self.data.classes[positive]}
        threshold["threshold"] = round(value, 8)
        return threshold if named is None else threshold | {"named": True}


def assemble(contender: Contender, data: Benchmark, device: str) -> None:
    """Put its run into the store, with its score on any held-out domain, if it is a combination."""
    spec = contender.spec
    folder = RunFolder.of(spec.key)
    finals = [RunFolder.of(member.final.key).read_record() for member in contender.members]
    if not (spec.members and all(finals)):
        return
    members = [open_run(member.final.key) for member in contender.members]
    heads = heads_of(spec, members)
    record = unsaved(spec, members, heads)
    earlier = folder.read_record()
    if (
        earlier
        and earlier.built_on == record.built_on
        and (earlier.evaluations or not spec.held_out)
    ):
        save(earlier, heads)
        return
    run = CombinedRun(record, save(record, heads))
    if spec.held_out:
        save(record.model_copy(update={"evaluations": [_on_target(run, data, device)]}), heads)


def _on_target(run: CombinedRun, data: Benchmark, device: str) -> Evaluation:
    spec = run.record.spec
    predictor = run.predictor(device)
    scores = {
        domain.name: _scored(run.outputs(predictor, data, domain.train), domain.train.labels)
        for domain in data.domains_for(spec)
        if domain.name in spec.held_out
    }
    plain = {name: own["accuracy"] for name, own in scores.items()}
    balanced = Balanced(target={name: own["balanced_accuracy"] for name, own in scores.items()})
    return Evaluation(step=spec.steps, validation={}, target=plain, balanced=balanced)


def _scored(outputs: Tensor, labels: Tensor) -> dict[str, float]:
    hits = outputs.argmax(dim=1) == labels
    accuracy = hits.double().mean().item()
    return {"balanced_accuracy": balanced_accuracy(hits, labels), "accuracy": accuracy}


def _megabytes(network: nn.Module) -> float:
    return sum(tensor.nbytes for tensor in network.state_dict().values()) / 1e6


def _milliseconds(predictor: Predictor) -> float:
    how = predictor.preprocessing
    images = torch.zeros(TIMED_IMAGES, how.channels, how.pixels, how.pixels)
    predictor.logits(images)  # The first call also sets things up.
    started = time.perf_counter()
    predictor.logits(images)
    return 1000 * (time.perf_counter() - started) / TIMED_IMAGES
