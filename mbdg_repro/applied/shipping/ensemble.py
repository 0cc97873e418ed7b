"""Finished classifiers as one. This is ours, and in neither paper."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbdg_repro.core.methods import Algorithm
from mbdg_repro.core.networks.classifiers import Classifier
from mbdg_repro.core.settings import Value
from mbdg_repro.experiments.spec import RunSpec


def can_join(model: Algorithm) -> bool:
    """Whether its answer to an image is a linear head on that image's features alone."""
    is_plain = type(model).predict is Algorithm.predict and model.context_size is None
    return model.classifies and is_plain and isinstance(model.deployed, Classifier)


class Shrinking(nn.Module):
    """A featurizer behind a resize. That is two matrix products, which every runtime has."""

    weights: Tensor

    def __init__(self, featurizer: nn.Module, before: int, after: int) -> None:
        super().__init__()
        self.featurizer = featurizer
        self.register_buffer("weights", _resizing(before, after).clone(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] > len(self.weights):
            images = self.weights @ images @ self.weights.T
        return self.featurizer(images)


@cache
def _resizing(before: int, after: int) -> Tensor:
    identity = torch.eye(before)[None, None]
    return F.interpolate(identity, (after, before), mode="bilinear", antialias=True)[0, 0]


class Ensemble(nn.Module):
    """The weighted mean of its members' probabilities. Each member has a head of its own here.

    With a threshold, the positive class's logit is shifted, so that the largest is the answer.
    """

    shifts: Tensor
    log_shares: Tensor

    def __init__(self, spec: RunSpec, members: Sequence[Algorithm]) -> None:
        super().__init__()
        self.featurizers = nn.ModuleList()
        self.heads = nn.ModuleList()
        for member in members:
            classifier = member.deployed
            assert isinstance(classifier, Classifier)
            self.featurizers.append(
                Shrinking(classifier.featurizer, spec.pixels, member.spec.pixels)
            )
            self.heads.append(copy.deepcopy(classifier.head))
        shares = torch.tensor(shares_of(spec))
        self.register_buffer("log_shares", (shares / shares.sum()).log()[:, None, None])
        self.register_buffer("shifts", shifts_of(spec.hyperparameters, members[0].task.classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.from_features([featurizer(images) for featurizer in self.featurizers])

    def predict(self, images: Tensor) -> Tensor:
        return self(images)

    def from_features(self, features: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.heads, features, strict=True)
        return self.from_logits([head(own) for head, own in pairs])

    def from_logits(self, logits: Sequence[Tensor]) -> Tensor:
        each = torch.stack([own.log_softmax(dim=1) for own in logits])
        return (each + self.log_shares).logsumexp(dim=0) + self.shifts


def shares_of(spec: RunSpec) -> list[float]:
    """Each member's weight. A trained run has no members."""
    return [float(spec.hyperparameters[role] or 0) for role in spec.members]


def shifts_of(settings: Mapping[str, Value], classes: Sequence[str]) -> Tensor:
    """(classes,): what a threshold adds to the logits."""
    shifts = torch.zeros(len(classes))
    threshold = settings.get("threshold")
    if isinstance(threshold, float):
        positive = list(classes).index(str(settings["positive"]))
        shifts[positive] = math.log((1 - threshold) / threshold)
    return shifts
