"""A classifier's accuracy at each checkpoint. Nothing here flows back into training."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mbdg_repro.algorithms import Algorithm
from mbdg_repro.data import Domain, Split
from mbdg_repro.data.benchmark import NO_REGION
from mbdg_repro.report.selection import Evaluation
from mbdg_repro.runs.acceleration import as_shipped
from mbdg_repro.runs.results import chosen_step
from mbdg_repro.seeding import seeded, stream
from mbdg_repro.transformations import Transformation

PIXELS_AT_ONCE = 2**16
"""Small enough for a digit network's activations to stay in the processor's cache."""
BYTES_KEPT = 2**27
WITHOUT_THE_TARGET = ("training-domain", "transformed-validation", "ood-validation")
"""The rules that choose a checkpoint from the run's own validation scores."""


class Scorer:
    """Scores the validation splits, those after the G `under`, and the held-out domains.

    The weights that each rule prefers so far are kept. With `score_target="selected"`, only those
    and the last are scored on the target, which is most of the images, once training is over.
    """

    def __init__(
        self, algorithm: Algorithm, domains: Sequence[Domain], under: Transformation | None
    ) -> None:
        self.algorithm, self.spec, self.under = algorithm, algorithm.spec, under
        self.seen = [domain for domain in domains if domain.name not in self.spec.held_out]
        self.held_out = [domain for domain in domains if domain.name in self.spec.held_out]
        self.candidates: dict[int, dict[str, Tensor]] = {}
        """The deployed module's weights by step. They are part of a checkpoint."""
        self.transformed: dict[str, list[Tensor]] = {}
        self.room = BYTES_KEPT

    def add_evaluation(self, evaluations: list[Evaluation], step: int) -> None:
        spec, new = self.spec, Evaluation(step=step, validation={}, target={})
        evaluations.append(new)
        self.algorithm.eval()
        for domain in self.seen:
            self._score(domain.name, domain.validation, "validation", new)
            if self.under and domain.name in self.algorithm.task.sources and len(domain.validation):
                hits, labels = self._hits_under(self.under, domain), domain.validation.labels
                new.transformed[domain.name] = int(hits.sum()) / len(hits)
                new.balanced.transformed[domain.name] = balanced_accuracy(hits, labels)
        if spec.score_target == "always" or step == spec.steps:
            for domain in self.held_out:
                self._score(domain.name, domain.validation, "validation", new)
                self._score(domain.name, domain.train, "target", new)
        self._keep_candidates(evaluations)
        if spec.score_target == "selected" and step == spec.steps:
            self._score_candidates(evaluations)

    def _score(self, name: str, split: Split, part: str, of: Evaluation) -> None:
        if not len(split):
            return
        hits = predicted_labels(self.algorithm, split) == split.labels
        getattr(of, part)[name] = int(hits.sum()) / len(split)
        getattr(of.balanced, part)[name] = balanced_accuracy(hits, split.labels)
        if split.regions is not None and (worst := worst_region(hits, split.regions)) is not None:
            of.worst_region[name] = worst

    def _hits_under(self, G: Transformation, domain: Domain) -> Tensor:
        """Every checkpoint meets the same images. G is costly, so they are kept if they fit."""
        split, kept = domain.validation, self.transformed.setdefault(domain.name, [])
        earlier, size = iter(kept.copy()), len(split) * split[:1].images().nbytes
        keeps = not kept and size <= self.room
        self.room -= size if keeps else 0

        def change(images: Tensor) -> Tensor:
            if (changed := next(earlier, None)) is None:
                changed = G.sample(images)
                kept.extend([changed] if keeps else [])
            return changed

        with seeded(self.spec.trial, "transformed", domain.name, device=self.algorithm.device):
            return predicted_labels(self.algorithm, split, change) == split.labels

    def _keep_candidates(self, evaluations: list[Evaluation]) -> None:
        domains, now = [domain.name for domain in self.seen], evaluations[-1].step
        steps = {chosen_step(self.spec, domains, evaluations, rule) for rule in WITHOUT_THE_TARGET}
        if self.spec.keep_every_checkpoint:
            steps = {each.step for each in evaluations}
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


@torch.no_grad()
def apply_to(
    function: Callable[[Tensor], Tensor], split: Split, device: torch.device, size: int = 0
) -> Tensor:
    """`function` of every image in `split`, joined on the CPU."""
    pixels = PIXELS_AT_ONCE * (16 if device.type == "cuda" else 1)
    size = size or max(32, pixels // split.array.shape[-1] ** 2)
    return torch.cat([function(chunk.images(device)) for chunk in split.chunks(size)]).cpu()


def predicted_labels(
    algorithm: Algorithm, split: Split, change: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The class that `algorithm` gives each image of `split`, after `change` if given."""

    def predict(images: Tensor) -> Tensor:
        with as_shipped(algorithm):
            return algorithm.predict(images if change is None else change(images)).argmax(dim=1)

    if algorithm.context_size is None:
        return apply_to(predict, split, algorithm.device)
    # WILDS' splits are sorted by class, and a context of classmates would give the label away.
    order = torch.randperm(len(split), generator=stream("context"))
    labels = apply_to(predict, split[order], algorithm.device, algorithm.context_size)
    return labels[order.argsort()]


def balanced_accuracy(hits: Tensor, labels: Tensor) -> float:
    """The mean recall of the classes among `labels`."""
    counts = labels.bincount()
    return (labels.bincount(hits.double()) / counts)[counts > 0].mean().item()


def worst_region(hits: Tensor, regions: Tensor) -> float | None:
    """The lowest accuracy among the regions that have images. Images of no region do not count."""
    present = [region for region in regions.unique().tolist() if region != NO_REGION]
    return min((hits[regions == each].double().mean().item() for each in present), default=None)
