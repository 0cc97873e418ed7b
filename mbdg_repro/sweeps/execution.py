"""Making the runs that the store lacks, on this machine or on a cluster."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt

from mbdg_repro.data import Benchmark
from mbdg_repro.errors import InputError
from mbdg_repro.networks.backbones import TimmNetwork
from mbdg_repro.progress import progress_bar
from mbdg_repro.spec import RunSpec
from mbdg_repro.store import RunFolder, require_writable_store
from mbdg_repro.sweeps.estimate import estimate_seconds
from mbdg_repro.sweeps.jobs import unfinished
from mbdg_repro.sweeps.local import run_locally, slots
from mbdg_repro.sweeps.slurm import Cluster, SlurmOptions, check_options
from mbdg_repro.validation import Settings, validate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    run: str
    cause: str
    log: Path

    def __str__(self) -> str:
        return f"{self.run} failed: {self.cause} Log: {self.log}"


class Execution(Settings):
    executor: Literal["local", "slurm"]
    workers: PositiveInt | None
    device: str = Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    options: SlurmOptions

    @classmethod
    def of(cls, executor: str, workers: int | None, slurm: Mapping[str, Any], device: str) -> Self:
        given = {"executor": executor, "workers": workers, "device": device}
        checked = validate(cls, given | {"options": {}})
        if slurm and executor != "slurm":
            raise InputError("Slurm options are given, but the executor is local. Choose slurm.")
        options = check_options(({"array_parallelism": workers} if workers else {}) | dict(slurm))
        return checked.model_copy(update={"options": options})

    def estimate(self, specs: Sequence[RunSpec], data: Benchmark) -> dict[str, float]:
        """The seconds of each run that `make` would train, by name, for one worker here."""
        missing = unfinished(specs)
        seconds = estimate_seconds(
            missing, data, self.device if self.executor == "local" else "auto"
        )
        return {spec.key: each for spec, each in zip(missing, seconds, strict=True)}

    def make(self, specs: Sequence[RunSpec], data: Benchmark, progress: bool) -> list[Failure]:
        """Train what is missing of `specs` and their generators. A failed run spares the others."""
        missing, failures = unfinished(specs), []
        on_slurm = self.executor == "slurm"
        cluster = Cluster(data.origin, self.device, self.options) if on_slurm else None
        devices = [] if cluster else slots(missing, self.device, self.workers)
        if missing:
            require_writable_store()
        # Once, here: compute nodes are often offline, and one clear error beats one for each run.
        for name in {spec.backbone for spec in missing if spec.backbone_weights == "pretrained"}:
            TimmNetwork(name).load_pretrained()
        with progress_bar("Sweep", len(missing), 0, "run", progress and bool(missing)) as bar:

            def report(spec: RunSpec, cause: str | None) -> None:
                if cause is not None:
                    failures.append(Failure(spec.key, cause, RunFolder.of(spec.key).log_file))
                    log.warning("%s", failures[-1])
                bar.update()

            if cluster:
                cluster.run(missing, report)
            else:
                run_locally(missing, data.origin, devices, report)
        return failures
