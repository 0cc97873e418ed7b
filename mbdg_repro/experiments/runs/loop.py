"""The resumable loop."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

import torch

from mbdg_repro.core.batch import Batch
from mbdg_repro.core.errors import DivergedError
from mbdg_repro.core.loop import progress_bar, take_step
from mbdg_repro.core.methods.base import Algorithm, Terms
from mbdg_repro.core.tensors import trusting_images
from mbdg_repro.core.transformations import Transformation
from mbdg_repro.experiments.backbones.by_name import kind_of
from mbdg_repro.experiments.datasets import Sources
from mbdg_repro.experiments.datasets.batches import feed
from mbdg_repro.experiments.devices import in_precision
from mbdg_repro.experiments.failures import Interrupted
from mbdg_repro.experiments.runs.acceleration import (
    accelerate,
    choose_acceleration,
    compiling,
    room_for_images,
)
from mbdg_repro.experiments.runs.passes import frozen_generators, in_bfloat16, splitting
from mbdg_repro.experiments.runs.scoring import Scorer
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.progress import write_progress
from mbdg_repro.experiments.store.record import Environment, History
from mbdg_repro.experiments.system import deferring_interrupt, describe_machine

log = logging.getLogger(__name__)

CURVE_POINTS = 100
LONGEST_STRETCH = 50
PROGRESS_SECONDS = 5.0
PROBES = 10
STEPS_BETWEEN_PROBES = 40
"""At least. A probe costs two more backward passes."""

Callback = Callable[[int, dict[str, float]], object]
"""Takes a logged step, and what was measured there."""


class Loop:
    """Trains an algorithm in short stretches, each ending in a point on the curves.

    Terms stay on the device until their stretch ends. A checkpoint is only written there, after
    the terms and weights were found finite, so every checkpoint is a good one.
    """

    def __init__(
        self, spec: RunSpec, algorithm: Algorithm, sources: Sources, scorer: Scorer | None
    ) -> None:
        self.algorithm = algorithm
        self.sources = sources
        self.scorer = scorer
        self.spec = spec
        self.g_of_images: Transformation | None = None
        """The run's G. On stored features, the algorithm has its stored draws instead."""
        self.folder = RunFolder.of(self.spec.key)
        self.acceleration = choose_acceleration(self.spec, algorithm.device)
        self.saver = checkpoints.Saver(self.folder, checkpoints.CHECKPOINT_SECONDS)
        self.history = History()
        self.shown_at = -math.inf

    def run(self, progress: bool, callback: Callback | None = None) -> History:
        self.prepare()
        self._resume()
        replay(self.history, callback)
        spec = self.spec
        history = self.history
        how = self.acceleration
        steps = range(history.step, spec.steps)
        title = f"{self.algorithm.title}, trial {spec.trial}"
        batches = feed(self.sources, steps, spec.batch_size, self.algorithm.device, how.prefetch)
        with (
            progress_bar(title, spec.steps, history.step, "step", progress) as bar,
            closing(batches),
            closing(self.saver),
            self.on_its_paths(),
            deferring_interrupt() as interrupt,
        ):
            while history.step < spec.steps:
                started = time.monotonic()
                self._train_stretch(batches, bar.update)
                self._evaluate_if_due()
                history.seconds += time.monotonic() - started
                if interrupt.is_set():
                    self._stop(bar.close)
                if history.step < spec.steps and self.saver.is_due():
                    self._save()
                elif time.monotonic() - self.shown_at >= PROGRESS_SECONDS:
                    self._show()
                if callback is not None:
                    callback(history.step, history.measured(-1))
        return history

    def prepare(self) -> None:
        """Take the faster paths that fit. `acceleration` then names those that are really taken."""
        how = self.acceleration
        device = self.algorithm.device
        accelerate(self.algorithm, how)
        resident = how.resident and self.sources.keep_on(device, room_for_images(device))
        taken = {"resident": resident, "prefetch": how.prefetch and not resident}
        taken["joint_passes"] = self.algorithm.joint_passes
        has_frozen = bool(frozen_generators(self.algorithm))
        taken["bfloat16_generators"] = how.bfloat16_generators and has_frozen
        self.acceleration = how.model_copy(update=taken)

    @contextmanager
    def on_its_paths(self) -> Iterator[None]:
        """Take the faster paths that replace a network's methods while it trains."""
        algorithm = self.algorithm
        how = self.acceleration
        frozen = frozen_generators(algorithm) if how.bfloat16_generators else []
        with (
            in_precision(self.spec.precision),
            in_bfloat16(frozen, partial(torch.autocast, algorithm.device.type, torch.bfloat16)),
            splitting(algorithm, how.split, kind_of(self.spec.backbone) != "own"),
            compiling(algorithm, how),
        ):
            yield

    def _resume(self) -> None:
        checkpoint = checkpoints.newest_checkpoint(self.folder)
        if checkpoint is not None:
            restore(self.algorithm, checkpoint)
            self.history = History.model_validate(checkpoint["history"])
            where = (self.spec.key, self.history.step, self.spec.steps)
            log.warning("Resuming %s at step %d of %d.", *where)
            if self.scorer is not None:
                self.scorer.candidates = checkpoint.get("candidates", {})
        environment = environment_of(self.algorithm.device, self.history.step)
        environment.acceleration = self.acceleration.names
        self.history.environments.append(environment)

    def _stop(self, close_bar: Callable[[], None]) -> None:
        self._save()
        self.saver.wait()
        close_bar()
        where = (self.spec.key, self.history.step, self.spec.steps)
        log.warning("%s is saved at step %d of %d. Run it again to go on.", *where)
        raise Interrupted

    def _save(self) -> None:
        content = state_of(self.algorithm) | {
            "spec": self.spec.model_dump(mode="json"),
            "candidates": {} if self.scorer is None else self.scorer.candidates,
            "history": self.history.model_dump(mode="json"),
        }
        self.saver.save(self.history.step, content)
        self._show()

    def _show(self) -> None:
        write_progress(self.folder, self.spec, self.history)
        self.shown_at = time.monotonic()

    def _train_stretch(self, batches: Iterator[Batch], advance: Callable[[], object]) -> None:
        self.algorithm.train()
        end = self._end_of_stretch()
        stretch = []
        for batch in islice(batches, end - self.history.step):
            stretch.append(self._step(batch))
            advance()
        names = list(stretch[0])
        values = torch.stack([torch.stack([terms[n] for n in names]) for terms in stretch]).cpu()
        self._require_finite(names, values)
        self.history.step = end
        self.history.curves.setdefault("step", []).append(end)
        for name, mean in zip(names, values.double().mean(dim=0).tolist(), strict=True):
            self.history.curves.setdefault(name, []).append(float(f"{mean:.5g}"))

    def _end_of_stretch(self) -> int:
        spec = self.spec
        step = self.history.step
        length = min(LONGEST_STRETCH, math.ceil(spec.steps / CURVE_POINTS))
        periods = (length, spec.evaluate_every or spec.steps, spec.steps)
        return min((step // period + 1) * period for period in periods)

    def _step(self, batch: Batch) -> Terms:
        if self.acceleration.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        self.algorithm.probed = {} if self._probe_is_due(batch.step + 1) else None
        with trusting_images():
            terms = take_step(self.algorithm, batch)
        self._keep_probe(batch.step + 1)
        return terms

    def _probe_is_due(self, step: int) -> bool:
        period = max(STEPS_BETWEEN_PROBES, self.spec.steps // PROBES)
        return step % period == 0 or step == self.spec.steps

    def _keep_probe(self, step: int) -> None:
        probed = self.algorithm.probed
        self.algorithm.probed = None
        if probed:
            values = {name: float(f"{value.item():.5g}") for name, value in probed.items()}
            self.history.probes.append({"step": step} | values)

    def _evaluate_if_due(self) -> None:
        spec = self.spec
        step = self.history.step
        due = step == spec.steps or step % (spec.evaluate_every or spec.steps) == 0
        if self.scorer is not None and due:
            self.scorer.add_evaluation(self.history.evaluations, step)

    def _require_finite(self, names: list[str], values: torch.Tensor) -> None:
        """`values` is (steps, terms). The first term to fail, at its first step, is the cause."""
        failures = (~values.isfinite()).nonzero().tolist()
        if failures:
            row, column = failures[0]
            cause = f"The term {names[column]!r} became {values[row, column].item()}"
            raise self._diverged(cause, self.history.step + row + 1)
        state = self.algorithm.state_dict()
        finite = torch.stack([weights.isfinite().all() for weights in state.values()]).tolist()
        if not all(finite):
            cause = f"The weights {list(state)[finite.index(False)]!r} were no longer finite"
            raise self._diverged(cause, self.history.step + len(values))

    def _diverged(self, cause: str, step: int) -> DivergedError:
        self.saver.wait()
        saved = self.folder.checkpoint_files()
        kept = f"The last good checkpoint is {saved[0]}." if saved else "No step was saved yet."
        return DivergedError(
            f"{cause} at step {step} of {self.spec.key}. {kept} "
            "A lower learning_rate or dual_step usually cures this."
        )


def state_of(algorithm: Algorithm) -> dict[str, Any]:
    optimizers = {name: optimizer.state_dict() for name, optimizer in algorithm.optimizers.items()}
    return {"weights": algorithm.state_dict(), "optimizers": optimizers}


def restore(algorithm: Algorithm, state: Mapping[str, Any]) -> None:
    """The state may come from a device with another memory layout and kind of Adam."""
    algorithm.load_state_dict(state["weights"])
    for name, optimizer in algorithm.optimizers.items():
        saved = {"state": state["optimizers"][name]["state"]}
        optimizer.load_state_dict(optimizer.state_dict() | saved)
        for weight, moments in optimizer.state.items():
            for moment in ("exp_avg", "exp_avg_sq"):
                moments[moment] = torch.empty_like(weight).copy_(moments[moment])


def replay(history: History, callback: Callback | None) -> None:
    """Call the callback with every logged step of a run that is resumed or reused."""
    for position, step in enumerate(history.curves.get("step", [])):
        if callback is not None:
            callback(int(step), history.measured(position))


def environment_of(device: torch.device, first_step: int = 0) -> Environment:
    return Environment(
        **describe_machine(),
        first_step=first_step,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        threads=torch.get_num_threads(),
    )
