"""Finding that by which a run knows its images again. It stays in the store that made the run."""

import logging
import os

from torch import Tensor

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets import Benchmark, Split
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder

log = logging.getLogger(__name__)

REMEDY = "Repeat the command that made the run, which writes that list and takes no step."


def traces_of(folder: RunFolder, images: str) -> dict[str, Tensor] | None:
    """None, with a warning, for a run that was copied without them. Damaged ones are an error.

    Args:
        images: what they are of, such as "training images".
    """
    record = folder.read_record()
    key = folder.path.name if record is None else record.spec.key
    files = (place.images_file for place in (folder, RunFolder.of(key)))
    file = next((file for file in files if os.access(file, os.R_OK)), None)
    if file is None:
        log.warning(
            "%s has no list of its %s in this store, so it cannot check whether this data holds "
            "any of them, their copies or their groups. Those would flatter a score. %s",
            *(key, images, REMEDY),
        )
        return None
    traces = checkpoints.load(file)
    if traces is None:
        raise InputError(f"{file}, the list of the {images} of {key}, is damaged. {REMEDY}")
    return traces


def training_traces(run: Run, data: Benchmark) -> dict[str, Tensor] | None:
    """If `data` is the run's own, its split is rebuilt, and no stored list is needed."""
    spec = run.members[0].record.spec
    if data.fingerprint != spec.fingerprint:
        return traces_of(run.training_folder(), "training images")
    return data.traces(Split.joined([domain.train for domain in data.sources_for(spec)]))
