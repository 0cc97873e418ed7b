"""Job arrays on a Slurm cluster, through submitit.

A job's state is read from `squeue` and from the store. `sacct`, which submitit would ask, is
missing from many clusters.

An array runs up to 256 jobs at once. A job has 240 minutes by default, and the run's threads with
two more for a GPU. One that vanishes is submitted again, twice at most. If the site allows fewer
jobs than `most_jobs`, smaller arrays are submitted.
"""

import getpass
import json
import logging
import re
import shutil
import signal
import subprocess
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from filelock import FileLock
from pydantic import ConfigDict, Field, PositiveInt

from mbdg_repro.core.errors import InputError, RunError
from mbdg_repro.core.settings import Settings, validate
from mbdg_repro.experiments.datasets.benchmark import Origin
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.access import SLURM, store_folder
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.formats import FORMAT, require_known_format
from mbdg_repro.experiments.sweeps.jobs import Job, carry_out, error_of, forget_error, is_finished
from mbdg_repro.experiments.sweeps.local import Report
from mbdg_repro.experiments.system import home_folder, write_atomically

log = logging.getLogger(__name__)

LARGEST_ARRAY = 1000
"""Slurm's default limit."""
OVER_A_LIMIT = re.compile(r"MaxSubmit|job array specification|temporarily un", re.I)
"""What sbatch says when a site allows fewer jobs at once, or smaller arrays."""
HELPERS = 2
"""Cores to read the next batch, and to write checkpoints."""
SUBMISSIONS = 3
TIME_OUTS = 20
SQUEUE_TRIES = 8
LONGEST_POLL = 30.0
OURS = ("array", "dependency", "error", "job_name", "output", "signal", "nodes", "ntasks")

Ticket = tuple[str, str]
"""A job's id and name. Slurm reuses ids, and each of our submissions has a name of its own."""


class SlurmOptions(Settings):
    """The options of a sweep's jobs. Any other name is passed on as a long option of sbatch."""

    model_config = ConfigDict(extra="allow")
    time: int = Field(default=240, ge=3)
    """Minutes. A run that needs more is requeued, and resumes."""
    array_parallelism: PositiveInt = 256
    most_jobs: PositiveInt = 500
    """Pending or running at once. The rest are submitted as those end."""
    cpus_per_task: PositiveInt | None = None
    """By default, a run's threads, and for a run on a GPU `HELPERS` more."""


def check_options(options: Mapping[str, Any]) -> SlurmOptions:
    named = {name.lstrip("-").replace("-", "_"): value for name, value in options.items()}
    for name, value in named.items():
        if not re.fullmatch(r"\w+", name) or not str(value).isprintable():
            raise InputError(f"{name}={value!r} is not an option of sbatch.")
        if name in OURS:
            raise InputError(f"The sweep sets sbatch's {name} itself. Leave it out.")
        if value is True and name in SlurmOptions.model_fields:
            raise InputError(f"Slurm's {name} needs a value, as in {name}=4.")
    named = {name: value for name, value in named.items() if value is not False}
    return validate(SlurmOptions, named, "Slurm's ")


class Requeued:
    def checkpoint(self, text: str) -> object:
        """submitit requeues a function that has this method when its time runs out."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, text)

    def __call__(self, text: str) -> None:
        job = Job.model_validate_json(text)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and outlives scancel.
        torch.set_num_threads(int(job.environment["OMP_NUM_THREADS"]))
        carry_out(job)
        if not is_finished(job.spec):
            raise RunError(error_of(job.spec))


class Cluster:
    def __init__(self, origin: Origin, device: str, options: SlurmOptions) -> None:
        missing = [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]
        if missing:
            raise InputError(
                f"This machine has no {missing[0]}. Run on a Slurm cluster's login node, or choose "
                "the local executor."
            )
        self.origin = origin
        self.device = device
        self.options = options
        self.folder = home_folder() / SLURM
        self.tickets: dict[str, Ticket] = {}
        self.own: list[Ticket] = []
        self.submissions: Counter[str] = Counter()
        self.array_size = LARGEST_ARRAY

    def run(self, specs: Sequence[RunSpec], report: Report) -> None:
        """Ctrl-C cancels the jobs. If this process is killed instead, they go on without it."""
        waiting = {spec.key: spec for spec in specs}
        pause = 1.0
        try:
            while waiting:
                self._submit([spec for key, spec in waiting.items() if key not in self.tickets])
                time.sleep(pause)
                pause = min(1.1 * pause, LONGEST_POLL)
                live = live_jobs()
                for key in [
                    k for k in waiting if k in self.tickets and self.tickets[k] not in live
                ]:
                    if self._was_interrupted(waiting[key], waiting):
                        log.warning("The job of %s ended early. Submitting it again.", key)
                        del self.tickets[key]
                    else:
                        report(waiting[key], self._failure(waiting.pop(key)))
        except KeyboardInterrupt:
            cancel(self.own)
            raise

    def _was_interrupted(self, spec: RunSpec, waiting: Mapping[str, RunSpec]) -> bool:
        """Whether it was killed, or started while its generator was being submitted again."""
        if is_finished(spec) or self.submissions[spec.key] >= SUBMISSIONS:
            return False
        return error_of(spec) is None or any(run.key in waiting for run in spec.prerequisites)

    def _failure(self, spec: RunSpec) -> str | None:
        if is_finished(spec):
            return None
        return error_of(spec) or (
            f"Its job ended {SUBMISSIONS} times without a result, last as "
            f"{self.tickets[spec.key][0]}. Slurm's own logs are in {self.folder}."
        )

    def _submit(self, specs: Sequence[RunSpec]) -> None:
        """Submit as many as there is room for. A run that an earlier launch queued is followed."""
        if not specs:
            return
        store_folder(SLURM)
        with FileLock(self.folder / "lock"):
            live = live_jobs()
            new: list[RunSpec] = []
            room = self.options.most_jobs - len(live & set(self.tickets.values()))
            for spec in sorted(specs, key=_depth):
                if len(new) >= room:
                    break
                ticket = _ticket_of(spec)
                if ticket in live or is_finished(spec):
                    self.tickets[spec.key] = ticket or ("", "")
                    room -= ticket in live
                else:
                    new.append(spec)
            while new:
                array = [spec for spec in new if _depth(spec) == _depth(new[0])][: self.array_size]
                if self._submit_array(array):
                    new = new[len(array) :]
                elif len(array) > 1:
                    self.array_size = len(array) // 2
                else:
                    self.array_size = LARGEST_ARRAY
                    return

    def _submit_array(self, specs: Sequence[RunSpec]) -> bool:
        """False if a limit of the site forbids it now, and a smaller or a later one may pass."""
        import submitit  # Local sweeps do without it.

        name = f"mbdg-{uuid.uuid4().hex[:8]}"
        live = live_jobs()
        before = {self.tickets.get(run.key) for spec in specs for run in spec.prerequisites}
        flags = dict(self.options.model_extra or {}) | {"requeue": True}
        ids = sorted(ticket[0] for ticket in before if ticket and ticket in live)
        if ids:
            flags["dependency"] = f"afterany:{':'.join(ids)}"
        work = [Job.of(spec, self.origin, self.device) for spec in specs]
        on_a_card = "cuda" in self.device or any(re.match("gpus|gres", flag) for flag in flags)
        usual = int(work[0].environment["OMP_NUM_THREADS"]) + (HELPERS if on_a_card else 0)
        cpus = self.options.cpus_per_task or (None if "cpus_per_gpu" in flags else usual)
        executor = submitit.SlurmExecutor(self.folder, max_num_timeout=TIME_OUTS)
        executor.update_parameters(
            job_name=name,
            time=self.options.time,
            array_parallelism=self.options.array_parallelism,
            cpus_per_task=cpus,
            srun_args=[f"--cpus-per-task={cpus}"] if cpus else [],  # srun may not inherit it.
            stderr_to_stdout=True,
            wckey=None,
            additional_parameters=flags,
        )
        for spec in specs:
            forget_error(spec)
        try:
            jobs = executor.map_array(Requeued(), [job.model_dump_json() for job in work])
        except (
            submitit.core.utils.FailedJobError,
            submitit.core.utils.FailedSubmissionError,
        ) as error:
            if OVER_A_LIMIT.search(str(error)) and (len(specs) > 1 or live):
                return False
            raise RunError(
                f"sbatch refused the jobs: {' '.join(str(error).split())} Those submitted before "
                "go on, and the same command picks them up."
            ) from None
        self.own += [(job.job_id, name) for job in jobs]
        for spec, job in zip(specs, jobs, strict=True):
            self.tickets[spec.key] = job.job_id, name
            self.submissions[spec.key] += 1
            note = json.dumps({"format": FORMAT, "job": job.job_id, "name": name})
            write_atomically(RunFolder.of(spec.key).job_file, note.encode())
        return True


def _depth(spec: RunSpec) -> int:
    """The length of the longest chain of runs that it waits for."""
    return max((1 + _depth(run) for run in spec.prerequisites), default=0)


def _ticket_of(spec: RunSpec) -> Ticket | None:
    file = RunFolder.of(spec.key).job_file
    try:
        note = json.loads(file.read_bytes())
        version = note["format"]
        ticket = (note["job"], note["name"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
    require_known_format(version, file)
    return ticket


def live_jobs() -> set[Ticket]:
    """The user's pending and running jobs. A busy controller often fails to answer at once."""
    command = [
        "squeue",
        "--noheader",
        "--array",
        "--all",
        f"--user={getpass.getuser()}",
        "--format=%i|%j",
    ]
    for attempt in range(SQUEUE_TRIES):
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        if answer.returncode == 0:
            rows = (line.strip().partition("|") for line in answer.stdout.splitlines())
            return {(job, name) for job, _, name in rows}
        time.sleep(2**attempt / 4)
    raise RunError(
        f"squeue fails: {answer.stderr.strip()}. Submitted jobs go on, and the same command "
        "picks them up."
    )


def cancel(tickets: Iterable[Ticket]) -> None:
    """Later arrays first, or the end of a generator would release the runs that wait for it."""
    for name in reversed(list(dict.fromkeys(name for _, name in tickets))):
        subprocess.run(["scancel", f"--user={getpass.getuser()}", f"--name={name}"], check=False)
