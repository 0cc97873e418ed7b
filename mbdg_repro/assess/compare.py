"""`compare`: which model to ship, judged on the domains at hand as if each were new."""

import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mbdg_repro.assess.candidates import Candidate, plan_candidates
from mbdg_repro.assess.comparison import METRICS, Comparison
from mbdg_repro.data import Benchmark
from mbdg_repro.data.catalog import opened
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import InputError, RunError, require_choice
from mbdg_repro.networks.backbones import fetch_pretrained
from mbdg_repro.report.tables import duration
from mbdg_repro.spec import BACKBONE, RunSpec
from mbdg_repro.sweeps.jobs import unfinished
from mbdg_repro.sweeps.launch import Execution
from mbdg_repro.sweeps.local import slots
from mbdg_repro.system import PathLike
from mbdg_repro.training.plan import held_out_of
from mbdg_repro.training.trainer import Trainer

log = logging.getLogger(__name__)


def compare(
    data: Benchmark | PathLike,
    algorithms: str | Sequence[str] = (),
    *,
    hold_out: str | Sequence[str] | None = (),
    profiles: str | Sequence[str] = (),
    trial: int = 0,
    settings: Mapping[str, Any] | None = None,
    executor: str = "local",
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    device: str = "auto",
    dry_run: bool = False,
    progress: bool = True,
) -> Comparison | None:
    """Score candidates on source domains that they did not train on, and train the one to ship.

    Args:
        algorithms, profiles: each algorithm is tried at each profile. By default, a short list.
        hold_out: domains that are only reported. They have no part in the choice.
        settings: each candidate takes those that it has. `select_by` is the score, and here it
            defaults to "balanced_accuracy".
        dry_run: print the cost, train nothing and return None.

    See `sweep` for the others.
    """
    data = opened(data)
    settings = settings or {}
    execution = Execution.of(executor, workers, slurm or {}, device)
    metric = settings.get("select_by", METRICS[0])
    require_choice("select_by", metric, METRICS)
    held_out = held_out_of(data, hold_out)
    algorithms, profiles = ([n] if isinstance(n, str) else n for n in (algorithms, profiles))
    planned = plan_candidates(data, algorithms, profiles, held_out, trial, settings)
    lacks = {candidate.title: _lacks_weights(candidate) for candidate in planned}
    left_out = {title: cause for title, cause in lacks.items() if cause}
    planned = _without(planned, left_out)

    specs = [spec for candidate in planned for spec in candidate.folds]
    # Without a held-out domain to report on, only the winner is trained on all the domains.
    finals = [candidate.final for candidate in planned]
    if progress or dry_run:
        cost = _cost(execution, specs + (finals if held_out else finals[-1:]), data)
        print(*(f"  {candidate.title}" for candidate in planned), cost, sep="\n", file=sys.stderr)
    if dry_run:
        return None
    # The costliest come first, so that no worker is left alone with one at the end.
    failures = execution.make((specs + (finals if held_out else []))[::-1], data, progress)
    causes = {failure.run: str(failure) for failure in failures}
    failed = {c.title: causes[s.key] for c in planned for s in c.folds if s.key in causes}
    planned = _without(planned, failed)

    result = Comparison(data, planned, metric, left_out | failed, execution.device_here)
    failures = execution.make([result.winner.final], data, progress)
    if failures:
        raise RunError(str(failures[-1]))
    # A sweep knows a finished run by its record. This also mends its weights and what it needs.
    Trainer(data, choose_device(execution.device_here), progress).train(result.winner.final)
    for text in result.warnings:
        log.warning("Warning: %s", text)
    return result


def _lacks_weights(candidate: Candidate) -> str | None:
    try:
        missing = unfinished([*candidate.folds, candidate.final])
        for spec in {s.backbone: s for s in missing if BACKBONE not in s.needs}.values():
            fetch_pretrained(spec)
    except InputError as error:
        return str(error)
    return None


def _without(candidates: list[Candidate], causes: Mapping[str, str]) -> list[Candidate]:
    for title, cause in causes.items():
        log.warning("Leaving out %s. %s", title, cause)
    rest = [candidate for candidate in candidates if candidate.title not in causes]
    if not rest:
        raise RunError(f"No candidate is left. {next(iter(causes.values()))}")
    return rest


def _cost(execution: Execution, specs: Sequence[RunSpec], data: Benchmark) -> str:
    seconds = execution.estimate(specs, data)
    if not seconds:
        return "Every run is in the store."
    total = sum(seconds.values())
    text = f"{len(seconds)} runs to make: about {duration(total)} for one worker on this machine"
    if execution.executor == "local":
        count = len(slots(unfinished(specs), execution.device, execution.workers))
        text += f", or {duration(total / count)} for {count}" if count > 1 else ""
    return f"{text}. If it is stopped, the same command goes on."
