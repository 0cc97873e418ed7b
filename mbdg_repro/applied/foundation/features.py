"""Training on a frozen backbone's stored features: all that a run then does otherwise."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mbdg_repro.applied.foundation.adapter import Adapter, FeatureGenerator
from mbdg_repro.applied.foundation.stem import CHUNK, Stem
from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.core.methods.base import ALGORITHMS, Task
from mbdg_repro.core.methods.ddg_algorithms import DDG
from mbdg_repro.core.networks.classifiers import Featurizer
from mbdg_repro.core.transformations.base import Transformation
from mbdg_repro.experiments.backbones.by_name import kind_of
from mbdg_repro.experiments.datasets.benchmark import Benchmark, Domain, Split
from mbdg_repro.experiments.runs.inputs import Finder, Inputs
from mbdg_repro.experiments.runs.predictor import Predictor
from mbdg_repro.experiments.runs.revisions import revision_of
from mbdg_repro.experiments.spec import BACKBONE, RunSpec
from mbdg_repro.experiments.store.folder import open_record
from mbdg_repro.experiments.store.record import Record

OF_PIXELS = ("warp", "tint", "blurred_weight", "adversarial_weight", "pretrained")
"""DDG's settings that need images. Features have a decoder of their own."""
OTHERWISE = "or set stored_features=false."


class StoredFeatures(Inputs):
    """The domains hold features, G looks up stored draws, and the featurizer is an adapter."""

    backbone: Featurizer
    stem: Stem
    architecture = None
    """The backbone's own run has it."""

    def check(self, data: Benchmark) -> None:
        spec = self.spec
        if data.families[0] != "images":
            raise InputError(
                "Each trial deals the digits to other domains, so they cannot share features. "
                f"Choose a dataset of image files, {OTHERWISE}"
            )
        if ALGORITHMS[spec.algorithm].needs_pixels:
            raise InputError(
                f"{spec.algorithm} works on the images themselves, and this run has only their "
                f"stored features. Choose another algorithm, {OTHERWISE}"
            )
        self.check_algorithm()
        if spec.augmentation != "none":
            raise InputError(
                f"Stored features cannot be augmented. Set augmentation=none, {OTHERWISE}"
            )
        if spec.name_of_g is not None and not spec.stored_draws:
            raise InputError("On stored features, G needs stored_draws=1 or more.")

    def check_algorithm(self) -> None:
        if not issubclass(ALGORITHMS[self.spec.algorithm], DDG):
            return super().check_algorithm()
        settings = self.spec.hyperparameters
        on = [name for name in OF_PIXELS if settings.get(name)]
        unfit = ["decoder=adain"] if settings["decoder"] == "adain" else on
        if unfit:
            raise InputError(f"{unfit[0]} needs images. Leave it out, {OTHERWISE}")

    def needs(self, data: Benchmark) -> dict[str, RunSpec]:
        """A run that keeps the backbone's weights, so the classifier opens without the Hub."""
        parent = self.spec
        fields = parent.model_dump(include={"revision", "dataset", "fingerprint", "profile"})
        fields |= parent.model_dump(include={"backbone", "backbone_folder", "backbone_weights"})
        fields |= parent.model_dump(include={"dropped_stages", "crop", "pixels"})
        fields |= {"algorithm": BACKBONE, "held_out": (), "trial": 0, "steps": 1}
        is_small = kind_of(parent.backbone) == "small"
        width = {"width": parent.hyperparameters["width"]} if is_small else {}
        spec = RunSpec(**fields, batch_size=CHUNK, hyperparameters=width)
        return {BACKBONE: spec.model_copy(update={"revision": revision_of(spec, data)})}

    def fetch(self) -> None:
        """The backbone's own run does."""

    def open(self, trained: Finder, device: torch.device, progress: bool) -> None:
        roles = dict.fromkeys([BACKBONE, *self.spec.needs])
        runs = {role: trained(self.spec.needs[role]) for role in roles}
        digests = {role: run.record.weights_sha256 for role, run in runs.items()}
        self.backbone = runs[BACKBONE].featurizer()
        self.stem = Stem(self.spec, self.backbone, digests, device, progress)

    def fill_in(
        self, task: Task, own: nn.Module | None, architecture: Mapping[str, Any] | None
    ) -> Task:
        size = self.backbone.size

        def make_adapter(spec: RunSpec, channels: int) -> Adapter:
            return Adapter(size, int(spec.hyperparameters["width"] or 0), spec.dropout)

        return replace(task, make_featurizer=make_adapter, make_generator=FeatureGenerator)

    def domains(
        self, data: Benchmark, G: Transformation | None
    ) -> tuple[list[Domain], Transformation | None]:
        return self.stem.in_place_of(data, G)

    def about(self, networks: nn.Module) -> dict[str, Any]:
        frozen = open_record(self.spec.needs[BACKBONE].key)
        return {"weights_revision": frozen.weights_revision, "built_on": frozen.weights_sha256}

    def reopen(self, record: Record, beside: Finder) -> None:
        frozen = beside(self.spec.needs[BACKBONE])
        if record.built_on not in (None, frozen.record.weights_sha256):
            raise InputError(
                f"{self.spec.key} was trained on other weights than {frozen} holds now. Remove "
                "both with `mbdg-repro runs remove`, and train it again."
            )
        self.backbone = frozen.featurizer()

    def attach(self, networks: nn.Module) -> None:
        _attach(self.backbone, networks)

    def outputs(
        self, predictor: Predictor, data: Benchmark, images: Split, beside: Finder
    ) -> Tensor:
        """The backbone's work is cached."""
        spec = self.spec
        network = predictor.network
        assert isinstance(network, nn.Module)
        frozen = next((m.backbone for m in network.modules() if isinstance(m, Adapter)), None)
        if frozen is None or images.pixels != spec.pixels:
            return predictor.outputs(images)
        digests = {BACKBONE: beside(spec.needs[BACKBONE]).record.weights_sha256}
        try:
            features = Stem(spec, frozen, digests, predictor.device).features_of(data, images)
        except RunError:  # Where the cache cannot be written, the backbone reads on.
            return predictor.outputs(images)
        _attach(None, network)
        try:
            return predictor.outputs(features)
        finally:
            _attach(frozen, network)


def _attach(backbone: Featurizer | None, networks: nn.Module) -> None:
    """With a backbone in front, an adapter reads images. Without one, it reads their features."""
    for adapter in [module for module in networks.modules() if isinstance(module, Adapter)]:
        adapter.backbone = backbone
