"""Bringing runs that lie elsewhere into the store, so that a run which is built on them opens."""

from collections.abc import Iterable

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Record


def gather(runs: Iterable[Run]) -> None:
    """Each of them, and those of the runs it needs that lie beside it."""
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
