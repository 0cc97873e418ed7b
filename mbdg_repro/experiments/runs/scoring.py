"""A classifier's accuracy at each checkpoint, and the checkpoint that a rule selects.

Nothing here flows back into training.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.methods import Algorithm
from mbdg_repro.core.seeding import seeded, stream
from mbdg_repro.core.transformations import Transformation
from mbdg_repro.experiments.datasets import Domain, Split
from mbdg_repro.experiments.datasets.benchmark import NO_REGION
from mbdg_repro.experiments.runs.acceleration import as_shipped
from mbdg_repro.experiments.runs.predictor import OfImages, predictor_of
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Evaluation, Record
from mbdg_repro.experiments.tables.reading import read_outcomes
from mbdg_repro.experiments.tables.selection import (
    LAST_STEP,
    chosen_step,
    outcome_of,
    rule_called,
    select,
)

IMAGES_TO_TRY_G_ON = 256
BYTES_KEPT = 2**27
WITHOUT_THE_TARGET = ("training-domain", "transformed-validation", "ood-validation")
"""The rules that choose a checkpoint from the run's own validation scores."""
NEEDS = {
    "training-domain": "validation images, so a validation_share above 0",
    "transformed-validation": "validation images and a G: its own, or validate_under",
    "ood-validation": "one of the -wilds datasets",
    "oracle": "one held-out domain, with validation images",
    "leave-one-domain-out": "one held-out domain, and beside it the runs of that rule's sweep",
}


class Scorer:
    """Scores the validation splits, those after the G `under`, and the held-out domains.

    The weights that each rule prefers so far are kept. With `score_target="selected"`, only those
    and the last are scored on the target, which is most of the images, once training is over.
    """

    def __init__(
        self,
        spec: RunSpec,
        algorithm: Algorithm,
        domains: Sequence[Domain],
        under: Transformation | None,
    ) -> None:
        self.algorithm = algorithm
        self.spec = spec
        self.under = under
        self.seen = [domain for domain in domains if domain.name not in self.spec.held_out]
        self.held_out = [domain for domain in domains if domain.name in self.spec.held_out]
        self.candidates: dict[int, dict[str, Tensor]] = {}
        """The deployed module's weights by step. They are part of a checkpoint."""
        self.transformed: dict[str, list[Tensor]] = {}
        self.room = BYTES_KEPT

    def add_evaluation(self, evaluations: list[Evaluation], step: int) -> None:
        spec = self.spec
        new = Evaluation(step=step, validation={}, target={})
        evaluations.append(new)
        self.algorithm.eval()
        for domain in self.seen:
            self._score(domain.name, domain.validation, "validation", new)
            if self.under and domain.name in self.algorithm.task.sources and len(domain.validation):
                hits = self._hits_under(self.under, domain)
                labels = domain.validation.labels
                new.transformed[domain.name] = int(hits.sum()) / len(hits)
                new.balanced.transformed[domain.name] = balanced_accuracy(hits, labels)
        if spec.score_target == "always" or step == spec.steps:
            for domain in self.held_out:
                self._score(domain.name, domain.validation, "validation", new)
                self._score(domain.name, domain.train, "target", new)
        for domain in (self.seen + self.held_out) if step == spec.steps else ():
            if domain.test is not None:
                self._score(domain.name, domain.test, "test", new)
        self._keep_candidates(evaluations)
        if spec.score_target == "selected" and step == spec.steps:
            self._score_candidates(evaluations)

    @property
    def left_out(self) -> dict[str, dict[str, int]]:
        """By part and domain: the images that are not scored, since the run knows them."""
        counts: dict[str, dict[str, int]] = {}
        for domain in self.seen + self.held_out:
            for part, count in domain.repeats.items():
                counts.setdefault("target" if part == "train" else part, {})[domain.name] = count
        return counts

    def training_images_under_g(self) -> tuple[float, float] | None:
        """The balanced accuracy before and after G, where no validation image can show that."""
        sources = [domain for domain in self.seen if domain.name in self.algorithm.task.sources]
        if self.under is None or self.spec.transformation is None:
            return None
        if any(len(domain.validation) for domain in sources):
            return None
        self.algorithm.eval()
        before = []
        after = []
        labels = []
        for domain in sources:
            order = torch.randperm(len(domain.train), generator=stream("under G", domain.name))
            sample = domain.train[order[: max(1, IMAGES_TO_TRY_G_ON // len(sources))]]
            before.append(predicted_labels(self.algorithm, sample))
            with seeded("under G", domain.name, device=self.algorithm.device):
                after.append(predicted_labels(self.algorithm, sample, self.under.sample))
            labels.append(sample.labels)
        truth = torch.cat(labels)
        return (
            balanced_accuracy(torch.cat(before) == truth, truth),
            balanced_accuracy(torch.cat(after) == truth, truth),
        )

    def _score(self, name: str, split: Split, part: str, of: Evaluation) -> None:
        if not len(split):
            return
        hits = predicted_labels(self.algorithm, split) == split.labels
        getattr(of, part)[name] = int(hits.sum()) / len(split)
        getattr(of.balanced, part)[name] = balanced_accuracy(hits, split.labels)
        worst = None if split.regions is None else worst_region(hits, split.regions)
        if worst is not None:
            of.worst_region[name] = worst

    def _hits_under(self, G: Transformation, domain: Domain) -> Tensor:
        """Every checkpoint meets the same images. G is costly, so they are kept if they fit."""
        split = domain.validation
        kept = self.transformed.setdefault(domain.name, [])
        earlier = iter(kept.copy())
        size = len(split) * split[:1].images().nbytes
        keeps = not kept and size <= self.room
        self.room -= size if keeps else 0

        def change(images: Tensor) -> Tensor:
            changed = next(earlier, None)
            if changed is None:
                changed = G.sample(images)
                kept.extend([changed] if keeps else [])
            return changed

        with seeded(self.spec.trial, "transformed", domain.name, device=self.algorithm.device):
            return predicted_labels(self.algorithm, split, change) == split.labels

    def _keep_candidates(self, evaluations: list[Evaluation]) -> None:
        domains = [domain.name for domain in self.seen]
        now = evaluations[-1].step
        steps = {chosen_step(self.spec, domains, evaluations, rule) for rule in WITHOUT_THE_TARGET}
        if self.spec.keep_every_checkpoint:
            steps = {evaluation.step for evaluation in evaluations}
        self.candidates = {step: kept for step, kept in self.candidates.items() if step in steps}
        if now in steps and now < self.spec.steps:
            self.candidates[now] = self._weights()

    def _score_candidates(self, evaluations: list[Evaluation]) -> None:
        last = self._weights()
        for earlier in evaluations[:-1]:
            if earlier.step in self.candidates:
                self.algorithm.deployed.load_state_dict(self.candidates[earlier.step])
                for domain in self.held_out:
                    self._score(domain.name, domain.train, "target", earlier)
        self.algorithm.deployed.load_state_dict(last)

    def _weights(self) -> dict[str, Tensor]:
        state = self.algorithm.deployed.state_dict()
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}


def predicted_labels(algorithm: Algorithm, split: Split, change: OfImages | None = None) -> Tensor:
    """The class that `algorithm` gives each image of `split`, after `change` if given."""
    with as_shipped(algorithm):
        return predictor_of(algorithm).labels(split, change)


def balanced_accuracy(hits: Tensor, labels: Tensor) -> float:
    """The mean recall of the classes among `labels`."""
    counts = labels.bincount()
    return (labels.bincount(hits.double()) / counts)[counts > 0].mean().item()


def worst_region(hits: Tensor, regions: Tensor) -> float | None:
    """The lowest accuracy among the regions that have images. Images of no region do not count."""
    present = [region for region in regions.unique().tolist() if region != NO_REGION]
    return min((hits[regions == region].double().mean().item() for region in present), default=None)


def step_by(selection: str, record: Record, path: Path) -> int:
    rule = rule_called(selection)
    if rule is LAST_STEP:
        return record.step
    spec = record.spec
    step = None
    if record.evaluations and selection not in ("oracle", "leave-one-domain-out"):
        step = chosen_step(spec, outcome_of(record).domains, record.evaluations, selection)
    elif record.evaluations and len(spec.held_out) == 1:
        outcome = outcome_of(record)
        runs = {
            other.held_out: other
            for other in (read_outcomes(path.parent) if rule.uses_pairs else [])
            if (other.experiment, other.method, other.trial, other.draw)
            == (outcome.experiment, outcome.method, outcome.trial, outcome.draw)
            and other.scores_every_step
        }
        choice = select(rule, spec.held_out[0], [runs | {outcome.held_out: outcome}])
        step = None if choice is None else choice.evaluation.step
    if step is None:
        raise InputError(f"{selection} picks no step of {spec.key}. It needs {NEEDS[selection]}.")
    return step


def kept_weights(record: Record, path: Path, step: int) -> dict[str, Tensor]:
    """The deployed module's weights at an earlier step than the last."""
    again = f"Remove the run with `mbdg-repro runs remove {record.spec.key}`, and train it again"
    if step not in record.kept:
        raise InputError(
            f"The rule picks step {step}, whose weights were not kept. {again}. For "
            "leave-one-domain-out, set keep_every_checkpoint=true."
        )
    file = RunFolder(path).kept_file(step)
    content = checkpoints.load(file)
    if content is None or checkpoints.digest(content["weights"]) != record.kept[step]:
        raise InputError(f"{file} is missing or damaged. {again}.")
    return content["weights"]
