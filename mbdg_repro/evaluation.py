"""A classifier's accuracy on the splits of its domains."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mbdg_repro.algorithms import Algorithm
from mbdg_repro.data import Domain, Split
from mbdg_repro.data.benchmark import NO_REGION
from mbdg_repro.devices import move
from mbdg_repro.record import Evaluation
from mbdg_repro.seeding import seeded, stream
from mbdg_repro.transformations import Transformation

PIXELS_AT_ONCE = 2**16
"""Small enough for a digit network's activations to stay in the processor's cache."""
BYTES_KEPT = 2**27


@torch.no_grad()
def apply_to(
    function: Callable[[Tensor], Tensor],
    split: Split,
    device: torch.device,
    size: int | None = None,
) -> Tensor:
    """`function` of every image in `split`, joined on the CPU."""
    pixels = PIXELS_AT_ONCE * (16 if device.type == "cuda" else 1)
    size = size or max(32, pixels // split.array.shape[-1] ** 2)
    return torch.cat([function(move(chunk.images(), device)) for chunk in split.chunks(size)]).cpu()


def predicted_labels(
    algorithm: Algorithm, split: Split, change: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The class that `algorithm` gives each image of `split`, after `change` if given."""

    def predict(images: Tensor) -> Tensor:
        return algorithm.predict(images if change is None else change(images)).argmax(dim=1)

    if algorithm.context_size is None:
        return apply_to(predict, split, algorithm.device)
    # WILDS' splits are sorted by class, and a context of classmates would give the label away.
    order = torch.randperm(len(split), generator=stream("context"))
    labels = apply_to(predict, split[order], algorithm.device, algorithm.context_size)
    return labels[order.argsort()]


class Transformed:
    """Validation images after G. Every checkpoint of a trial meets the same ones.

    G costs more than the classifier, so they are kept for the next checkpoint if they fit.
    """

    def __init__(self, transformation: Transformation) -> None:
        self.transformation = transformation
        self.kept: dict[str, list[Tensor]] = {}
        self.room = BYTES_KEPT

    def accuracy(self, algorithm: Algorithm, domain: Domain) -> float:
        split = domain.validation
        with seeded(algorithm.spec.trial, "transformed", domain.name, device=algorithm.device):
            hits = predicted_labels(algorithm, split, self._change(domain)) == split.labels
        return int(hits.sum()) / len(split)

    def _change(self, domain: Domain) -> Callable[[Tensor], Tensor]:
        if domain.name in self.kept:
            earlier = iter(self.kept[domain.name])
            return lambda _: next(earlier)
        size = len(domain.validation) * domain.validation[:1].images().nbytes
        if size > self.room:
            return self.transformation.sample
        self.room -= size
        chunks = self.kept[domain.name] = []

        def keep(images: Tensor) -> Tensor:
            chunks.append(self.transformation.sample(images))
            return chunks[-1]

        return keep


def score_seen(
    algorithm: Algorithm,
    domains: Sequence[Domain],
    under: Transformed | None,
    evaluation: Evaluation,
) -> None:
    """Add the validation scores of `domains`, none of which is held out, to `evaluation`."""
    for domain in domains:
        _score(algorithm, domain.name, domain.validation, evaluation.validation, evaluation)
        if under and domain.name in algorithm.task.sources and len(domain.validation):
            evaluation.transformed[domain.name] = under.accuracy(algorithm, domain)


def score_held_out(
    algorithm: Algorithm, domains: Sequence[Domain], evaluation: Evaluation, with_validation: bool
) -> None:
    for domain in domains:
        if with_validation:
            _score(algorithm, domain.name, domain.validation, evaluation.validation, evaluation)
        _score(algorithm, domain.name, domain.train, evaluation.target, evaluation)


def _score(
    algorithm: Algorithm, name: str, split: Split, scores: dict[str, float], evaluation: Evaluation
) -> None:
    if not len(split):
        return
    hits = predicted_labels(algorithm, split) == split.labels
    scores[name] = int(hits.sum()) / len(split)
    if split.regions is not None and (worst := worst_region(hits, split.regions)) is not None:
        evaluation.worst_region[name] = worst


def worst_region(hits: Tensor, regions: Tensor) -> float | None:
    """The lowest accuracy among the regions that have images. Images of no region do not count."""
    present = [region for region in regions.unique().tolist() if region != NO_REGION]
    return min((hits[regions == each].double().mean().item() for each in present), default=None)
