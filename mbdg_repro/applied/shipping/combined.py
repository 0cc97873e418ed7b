"""A run that is made of finished ones: an ensemble, a model with a threshold, or an adapted one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from mbdg_repro.applied.shipping.ensemble import Ensemble
from mbdg_repro.core.errors import InputError
from mbdg_repro.core.networks.classifiers import device_of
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
