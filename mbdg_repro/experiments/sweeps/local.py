"""A bounded pool of processes on this machine's cores or GPUs."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress

from mbdg_repro.experiments.datasets.benchmark import Origin
from mbdg_repro.experiments.devices import choose_device, usable_gpus
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.sweeps.jobs import Job, error_of, forget_error, is_finished
from mbdg_repro.experiments.system import capacity

SMALL_RUNS_A_GPU = 4
POLL_SECONDS = 1.0

Report = Callable[[RunSpec, str | None], None]
"""Called once for each run, with the cause if it failed."""


def slots(specs: Sequence[RunSpec], device: str, workers: int | None) -> list[str]:
    """The device of each worker. Unless one GPU is named, the workers are dealt out to all."""
    first = choose_device(device)
    devices = [str(first)]
    if first.type == "cuda" and ":" not in device:
        devices = usable_gpus()
    if workers is None:
        workers = capacity()
        if first.type != "cpu":
            small = all(spec.pixels <= 32 and spec.backbone == "convnet" for spec in specs)
            workers = min(workers, len(devices) * (SMALL_RUNS_A_GPU if small else 1))
    return [devices[index % len(devices)] for index in range(min(workers, len(specs)))]


class Worker:
    """One process, kept from run to run because importing torch and the data takes seconds."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.process: subprocess.Popen[bytes] | None = None

    def start(self, job: Job) -> None:
        if self.process is None or self.process.poll() is not None:
            self.stop()
            # In its own session, Ctrl-C reaches the sweep alone, which then ends it.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mbdg_repro.experiments.sweeps.jobs"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | job.environment,
                start_new_session=True,
            )
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"{job.model_dump_json()}\n".encode())
            self.process.stdin.flush()

    def wait(self) -> int | None:
        """Wait until the job is over. Returns the exit code if the process died."""
        process = self.process
        assert process is not None and process.stdout is not None
        return None if process.stdout.readline().endswith(b"\n") else process.wait()

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            with suppress(OSError), self.process:
                pass


def run_locally(
    specs: Sequence[RunSpec], origin: Origin, devices: Sequence[str], report: Report
) -> None:
    workers = [Worker(device) for device in devices]
    waiting = {spec.key: spec for spec in specs}
    idle = list(workers)
    running: dict[Future[int | None], tuple[Worker, RunSpec]] = {}
    with ThreadPoolExecutor(max(1, len(workers))) as threads:
        try:
            while waiting or running:
                while idle:
                    spec = _next(waiting, [s for _, s in running.values()])
                    if spec is None:
                        break
                    del waiting[spec.key]
                    if is_finished(spec):
                        report(spec, None)
                        continue
                    forget_error(spec)
                    worker = idle.pop()
                    worker.start(Job.of(spec, origin, worker.device))
                    running[threads.submit(worker.wait)] = worker, spec
                # With nothing of its own running, the sweep waits for another's runs.
                pending = list(running) or ([Future()] if waiting else [])
                for future in wait(pending, POLL_SECONDS, FIRST_COMPLETED).done:
                    worker, spec = running.pop(future)
                    idle.append(worker)
                    report(spec, _failure(spec, future.result()))
        finally:
            for worker in workers:
                worker.stop()


def _next(waiting: dict[str, RunSpec], running: Sequence[RunSpec]) -> RunSpec | None:
    """The first run whose generators are over, and which no other process is training."""
    unsettled = {*waiting, *(spec.key for spec in running)}
    for key, spec in waiting.items():
        ready = unsettled.isdisjoint(run.key for run in spec.prerequisites)
        if ready and not RunFolder.of(key).is_locked():
            return spec
    return None


def _failure(spec: RunSpec, exit_code: int | None) -> str | None:
    if is_finished(spec):
        return None
    hint = ", which often means that memory ran out: try fewer workers" if exit_code == -9 else ""
    return error_of(spec) or f"Its process ended with code {exit_code}{hint}."
