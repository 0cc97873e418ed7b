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

from mbdg_repro.assess.candidates import Candidate
from mbdg_repro.data import Benchmark
from mbdg_repro.inference.combined import (
    ENSEMBLE,
    THRESHOLDED,
    CombinedRun,
    combined_spec,
    heads_of,
    open_run,
    save,
    unsaved,
)
from mbdg_repro.inference.ensemble import can_join
from mbdg_repro.inference.predictor import Predictor, predictor_of
from mbdg_repro.report.diagnosis import all_scores
from mbdg_repro.report.recommendation import ensemble_shares
from mbdg_repro.report.thresholds import choose_threshold
from mbdg_repro.spec import RunSpec, Value
from mbdg_repro.store.folder import RunFolder, open_record
from mbdg_repro.store.record import Balanced, Evaluation
from mbdg_repro.training.scoring import balanced_accuracy

METRICS = ("balanced_accuracy", "accuracy")
TIMED_IMAGES = 4
Scores = dict[str, NDArray[Any]]
"""By metric: a score for each source domain."""


@dataclass(frozen=True)
class Goal:
    metric: str
    positive: int | None = None
    """Of two classes: the one that a threshold is on."""
    sensitivity: float | None = None


@dataclass(frozen=True)
class Contender:
    title: str
    members: Sequence[Candidate]
    shares: Sequence[float]
    scores: Scores
    """Before any threshold, since that is chosen on the same images."""
    megabytes: float
    milliseconds: float
    """For one image, on this machine."""
    probabilities: Mapping[str, Tensor] | None = None
    """On each source domain, from runs that did not train on it. None if it cannot be combined."""
    threshold: Mapping[str, Value] | None = None

    @property
    def spec(self) -> RunSpec:
        """Of the run to ship."""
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
        able = [single for single in singles if single.probabilities is not None]
        return [*singles, self._ensemble(able)] if len(able) > 1 else singles

    def evaluate(self, probabilities: Mapping[str, Tensor]) -> pd.DataFrame:
        """In the form of `Run.evaluate`."""
        rows = []
        for name, labels in self.labels.items():
            logits = probabilities[name].clamp(min=1e-30).log().numpy()
            groups = self.data.groups(self.domains[name].train)
            scores = all_scores(
                labels.numpy(), logits, self.data.classes, self.goal.positive, groups
            )
            rows.append({"domain": name, "part": "held out"} | scores)
        return pd.DataFrame(rows)

    def _single(self, candidate: Candidate) -> Contender:
        recorded: dict[str, dict[str, float]] = {metric: {} for metric in METRICS}
        probabilities = {}
        for spec in candidate.folds:
            last = open_record(spec.key).evaluations[-1]
            recorded["accuracy"] |= last.target
            recorded["balanced_accuracy"] |= last.balanced.target
            run = open_run(spec.key)
            model = run.model(self.device)
            predictor = predictor_of(model)
            for domain in self.data.domains_for(spec) if can_join(model) else ():
                if domain.name in spec.held_out and domain.name in self.sources:
                    logits = run.outputs(predictor, self.data, domain.train)
                    probabilities[domain.name] = logits.double().softmax(dim=1)
        scores = {n: np.array([recorded[n][name] for name in self.sources]) for n in METRICS}
        size = _megabytes(model.deployed), _milliseconds(predictor)
        if not probabilities:
            return Contender(candidate.title, [candidate], [1.0], scores, *size)
        threshold = self._threshold(probabilities)
        return Contender(
            candidate.title, [candidate], [1.0], scores, *size, probabilities, threshold
        )

    def _ensemble(self, singles: Sequence[Contender]) -> Contender:
        """A domain's own scores have no part in the weights that it is scored with."""
        known = np.array([single.scores[self.goal.metric] for single in singles])
        probabilities = {}
        for place, name in enumerate(self.sources):
            shares = ensemble_shares(np.delete(known, place, axis=1).mean(axis=1))
            each = torch.stack([(single.probabilities or {})[name] for single in singles])
            probabilities[name] = torch.einsum("m,mnc->nc", torch.from_numpy(shares), each)
        pairs = zip(singles, ensemble_shares(known.mean(axis=1)).tolist(), strict=True)
        members = {single.title: (single, share) for single, share in pairs if share}
        return Contender(
            f"Ensemble of {len(members)}",
            [single.members[0] for single, _ in members.values()],
            [share for _, share in members.values()],
            self._scores(probabilities),
            sum(single.megabytes for single, _ in members.values()),
            sum(single.milliseconds for single, _ in members.values()),
            probabilities,
            self._threshold(probabilities),
        )

    def _scores(self, probabilities: Mapping[str, Tensor]) -> Scores:
        scored = [_scored(probabilities[name], self.labels[name]) for name in self.sources]
        return {metric: np.array([own[metric] for own in scored]) for metric in METRICS}

    def _threshold(self, probabilities: Mapping[str, Tensor]) -> dict[str, Value] | None:
        positive = self.goal.positive
        if positive is None:
            return None
        logs = torch.cat([probabilities[name] for name in self.sources]).clamp(min=1e-30).log()
        log_odds = logs[:, positive] - logs[:, 1 - positive]
        is_positive = torch.cat(list(self.labels.values())) == positive
        domains = np.repeat(self.sources, [len(labels) for labels in self.labels.values()])
        wanted = self.goal.sensitivity
        value = choose_threshold(log_odds.numpy(), is_positive.numpy(), domains, wanted)
        return {"positive": self.data.classes[positive], "threshold": round(value, 8)}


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
