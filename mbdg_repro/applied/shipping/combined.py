"""Finished runs as one: an ensemble, a model with a threshold, or an adapted one. This is ours."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.methods import Algorithm
from mbdg_repro.core.networks.classifiers import Classifier, device_of
from mbdg_repro.core.seeding import seed_of
from mbdg_repro.core.settings import Value
from mbdg_repro.core.transformations import Transformation
from mbdg_repro.experiments.datasets import Benchmark, Split
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.runs.predictor import Predictor, Preprocessing, Threshold
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.spec import MEMBER, RunSpec
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Record

ENSEMBLE, THRESHOLDED, ADAPTED = "ensemble", "thresholded", "adapted"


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


class CombinedRun(Run):
    """A run whose own weights are its members' heads. The rest stays in their runs."""

    @property
    def members(self) -> list[Run]:
        return [self._beside(spec) for spec in self.record.spec.members.values()]

    @property
    def warnings(self) -> list[str]:
        of_members = [text for member in self.members for text in member.warnings]
        return list(dict.fromkeys([*self.record.cautions, *of_members]))

    def model(self, device: str = "cpu", *, selection: str | None = None) -> Ensemble:  # type: ignore[override]
        if selection is not None:
            raise InputError(f"{self} has its members' last steps alone. Leave out the selection.")
        members = self.members
        if _digest_of(members) != self.record.built_on:
            raise InputError(
                f"{self} was made from other weights than its members hold now. Run the command "
                "that made it again."
            )
        ensemble = Ensemble(self.record.spec, [member.model() for member in members])
        ensemble.heads.load_state_dict(self.weights())
        return ensemble.to(choose_device(device)).eval().requires_grad_(False)

    def predictor(self, device: str = "cpu", selection: str | None = None) -> Predictor:
        predictor = predictor_for(self.record, self.model(device, selection=selection))
        settings = self.record.spec.hyperparameters
        if "threshold" not in settings:
            return predictor
        threshold = Threshold(str(settings["positive"]), float(settings["threshold"] or 0))
        sought = threshold.positive if settings.get("named") else None
        return replace(predictor, threshold=threshold, sought=sought)

    def transformation(self, device: str = "cpu") -> Transformation:
        """The G of the first member that has one."""
        members = self.members
        with_g = [member for member in members if member.record.spec.name_of_g]
        return (with_g or members)[0].transformation(device)

    def outputs(self, predictor: Predictor, data: Benchmark, images: Split) -> Tensor:
        ensemble = predictor.network
        assert isinstance(ensemble, Ensemble)
        features = member_features(self.members, predictor, data, images)
        return ensemble.from_features([own.to(predictor.device) for own in features]).cpu()

    def training_folder(self) -> RunFolder:
        return self.members[0].training_folder()


def predictor_for(record: Record, ensemble: Ensemble) -> Predictor:
    how = Preprocessing(record.spec.pixels, record.channels, record.white)
    return Predictor(record.spec.key, ensemble, record.classes, how, device_of(ensemble))


def member_features(
    members: Sequence[Run], predictor: Predictor, data: Benchmark, images: Split
) -> list[Tensor]:
    """What each head of the predictor's ensemble reads."""
    ensemble = predictor.network
    assert isinstance(ensemble, Ensemble)
    return [
        member.outputs(replace(predictor, network=featurizer), data, images)
        for member, featurizer in zip(members, ensemble.featurizers, strict=True)
    ]


def combined_spec(
    kind: str, members: Sequence[RunSpec], shares: Sequence[float], settings: Mapping[str, Value]
) -> RunSpec:
    """The members have the same data, held-out domains and trial."""
    roles = [f"{MEMBER} {number}" for number in range(1, len(members) + 1)]
    shared = {"dataset", "fingerprint", "held_out", "trial", "validation_share", "crop"}
    return RunSpec(
        **members[0].model_dump(include=shared),
        revision=1,
        profile="combined",
        algorithm=kind,
        pixels=max(member.pixels for member in members),
        steps=1,
        batch_size=1,
        hyperparameters={**dict(zip(roles, shares, strict=True)), **settings},
        needs=dict(zip(roles, members, strict=True)),
        shared_generator=any(member.shares_generators for member in members),
    )


def heads_of(spec: RunSpec, members: Sequence[Run]) -> dict[str, Tensor]:
    """The members' heads, as they were trained."""
    return Ensemble(spec, [member.model() for member in members]).heads.state_dict()


def unsaved(
    spec: RunSpec, members: Sequence[Run], heads: Mapping[str, Tensor], **more: Any
) -> Record:
    shared = {"channels", "classes", "domains", "seen", "left_out", "white"}
    fields = members[0].record.model_dump(include=shared)
    return Record(
        **fields | more,
        spec=spec,
        skipped=members[0].record.skipped,
        title=spec.algorithm.capitalize(),
        step=spec.steps,
        environments=[members[0].record.environments[-1]],
        weights_sha256=checkpoints.digest(heads),
        built_on=_digest_of(members),
    )


def save(
    record: Record, heads: Mapping[str, Tensor], traces: Mapping[str, Tensor] | None = None
) -> Path:
    """`traces` are of the labelled images that it has learned from, besides its members'."""
    folder = RunFolder.of(record.spec.key)
    with folder.locked():
        checkpoints.save(folder.weights_file, {"weights": {n: t.cpu() for n, t in heads.items()}})
        if traces is not None:
            checkpoints.save(folder.images_file, traces)
        folder.write_record(record)
    return folder.path


def _digest_of(members: Sequence[Run]) -> str:
    return f"{seed_of(*(member.record.weights_sha256 for member in members)):x}"


def gather(runs: Iterable[Run]) -> None:
    """Copy runs into the store, with those that they need and that lie beside them."""
    for run in runs:
        for spec in run.record.spec.prerequisites:
            beside = RunFolder(run.path.parent / spec.key)
            record = beside.read_record()
            if record is not None:
                _copy(beside, record)
        _copy(RunFolder(run.path), run.record)


def _copy(source: RunFolder, record: Record) -> None:
    target = RunFolder.of(record.spec.key)
    if target.path.resolve() == source.path.resolve():
        return
    with target.locked():
        stored = target.read_record()
        if stored is not None and checkpoints.verified_weights(target, stored) is not None:
            if stored.weights_sha256 == record.weights_sha256:
                return
            raise InputError(
                f"The store has a run {record.spec.key} with other weights than {source.path}. "
                "Use the store's own run, or set MBDG_HOME to another store."
            )
        target.copy_from(source, source.read_record() or record)
