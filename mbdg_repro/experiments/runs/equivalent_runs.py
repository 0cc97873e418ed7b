"""Reusing a finished run that differs from the requested one only in its profile's name."""

from itertools import product

from mbdg_repro.experiments.profiles import PROFILES
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.access import RUNS
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.system import home_folder


def equivalent_of(spec: RunSpec) -> RunSpec | None:
    if not any((home_folder() / RUNS).glob(f"{spec.algorithm}-*")):
        return None
    # Sharing a generator among trials changes nothing in trial 0, or without a generator.
    sharing = {spec.shared_generator, *([] if spec.trial and spec.needs else [False, True])}
    for profile, shared in product(PROFILES, sorted(sharing)):
        equivalent = _at(profile, spec).model_copy(update={"shared_generator": shared})
        if (
            equivalent.key != spec.key
            and _record_of(equivalent)
            and _builds_on_the_same(spec, equivalent)
        ):
            return equivalent
    return None


def adopt_equivalent(spec: RunSpec) -> Record | None:
    """Copy the equivalent run under this one's name, with the runs that it needs."""
    equivalent = equivalent_of(spec)
    if equivalent is None:
        return None
    for own, other in zip(
        (*spec.prerequisites, spec), (*equivalent.prerequisites, equivalent), strict=True
    ):
        source = RunFolder.of(other.key)
        record = source.read_record()
        if record is None or checkpoints.verified_weights(source, record) is None:
            return None
        folder = RunFolder.of(own.key)
        with folder.locked():
            if own is spec or folder.read_record() is None:
                folder.copy_from(source, record.model_copy(update={"spec": own}))
    return _record_of(spec)


def _at(profile: str, spec: RunSpec) -> RunSpec:
    needs = {role: _at(profile, run) for role, run in spec.needs.items()}
    return spec.model_copy(update={"profile": profile, "needs": needs, "stored_as": None})


def _builds_on_the_same(spec: RunSpec, equivalent: RunSpec) -> bool:
    """A GPU does not repeat its rounding, so two generators of one kind may differ."""
    for pair in zip(spec.prerequisites, equivalent.prerequisites, strict=True):
        ours, theirs = map(_record_of, pair)
        if theirs is None or (ours and ours.weights_sha256 != theirs.weights_sha256):
            return False
    return True


def _record_of(spec: RunSpec) -> Record | None:
    return RunFolder.of(spec.key).read_record()
