"""What a run's networks read: its domains, its G and its featurizer, which must fit each other."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.methods.base import ALGORITHMS, Task
from mbdg_repro.core.networks.classifiers import Featurizer
from mbdg_repro.core.transformations.base import Transformation
from mbdg_repro.experiments.backbones.by_name import (
    architecture_of,
    featurizer_for,
    fetch_pretrained,
    own_features,
    weights_revision,
)
from mbdg_repro.experiments.datasets.benchmark import Benchmark, Domain, Split
from mbdg_repro.experiments.runs.predictor import Predictor
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.record import Record


class Stored(Protocol):
    """A finished run."""

    @property
    def record(self) -> Record: ...

    def featurizer(self) -> Featurizer: ...


Finder = Callable[[RunSpec], Stored]


class Inputs:
    """The images themselves. Its one subclass puts a frozen backbone's features in their place."""

    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec

    # Planning.

    def check(self, data: Benchmark) -> None:
        if self.spec.stored_draws:
            raise InputError("stored_draws needs stored_features=true. Set that, or leave it out.")

    def check_algorithm(self) -> None:
        ALGORITHMS[self.spec.algorithm].check(self.spec)

    def needs(self, data: Benchmark) -> dict[str, RunSpec]:
        """The runs that must finish first, besides those of the algorithm and its G."""
        return {}

    def fetch(self) -> None:
        fetch_pretrained(self.spec)

    @cached_property
    def architecture(self) -> dict[str, Any] | None:
        return architecture_of(self.spec)

    # Training.

    def open(self, trained: Finder, device: torch.device, progress: bool) -> None:
        """Take what is wanted from the runs of `needs`."""

    def fill_in(
        self, task: Task, own: nn.Module | None, architecture: Mapping[str, Any] | None
    ) -> Task:
        """`task`, with what builds its networks. `own` is the user's module."""

        def make_featurizer(spec: RunSpec, channels: int) -> Featurizer:
            return featurizer_for(spec, task.channels, channels - task.channels, own, architecture)

        return replace(task, make_featurizer=make_featurizer)

    def domains(
        self, data: Benchmark, G: Transformation | None
    ) -> tuple[list[Domain], Transformation | None]:
        """The domains that a classifier trains on and is scored on, and the G that fits them."""
        return data.domains_for(self.spec), G

    def about(self, networks: nn.Module) -> dict[str, Any]:
        """The fields that the run's record has about its backbone."""
        features = own_features(self.spec, networks)
        return {"weights_revision": weights_revision(self.spec), "own_features": features}

    # After training.

    def reopen(self, record: Record, beside: Finder) -> None:
        """`open`, for a finished run."""

    def attach(self, networks: nn.Module) -> None:
        """Let the trained networks read images."""

    def outputs(
        self, predictor: Predictor, data: Benchmark, images: Split, beside: Finder
    ) -> Tensor:
        return predictor.outputs(images)


def inputs_of(spec: RunSpec) -> Inputs:
    if not spec.stored_features:
        return Inputs(spec)
    from mbdg_repro.applied.foundation.features import StoredFeatures

    return StoredFeatures(spec)
