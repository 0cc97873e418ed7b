"""`compare`: which model to ship, judged on the domains at hand as if each were new."""

import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mbdg_repro.applied.assess.candidates import Candidate, plan_candidates
from mbdg_repro.applied.assess.comparison import Comparison
from mbdg_repro.applied.assess.contenders import METRICS, Folds, Goal, assemble
from mbdg_repro.applied.shipping.metrics import positive_class
from mbdg_repro.core.errors import InputError, RunError, require_choice
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.datasets.catalog import opened
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.runs.plan import held_out_of
from mbdg_repro.experiments.runs.trainer import Trainer
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.sweeps.jobs import unfinished
from mbdg_repro.experiments.sweeps.launch import Execution, fetch_for
from mbdg_repro.experiments.system import PathLike
from mbdg_repro.experiments.tables.tables import duration

log = logging.getLogger(__name__)


def compare(
    data: Benchmark | PathLike,
    algorithms: str | Sequence[str] = (),
    *,
    hold_out: str | Sequence[str] | None = (),
    profiles: str | Sequence[str] = (),
    trial: int = 0,
    settings: Mapping[str, Any] | None = None,
    sensitivity: float | None = None,
    positive: str | None = None,
    executor: str = "local",
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    device: str = "auto",
    dry_run: bool = False,
    progress: bool = True,
) -> Comparison | None:
    """Score candidates on source domains that they did not train on, and train the one to ship.

    More than five domains are dealt into five folds. Every run balances its classes and has
    validation_share=0. A candidate is left out and named if its weights cannot be fetched, its G
    is of unknown origin, or its run fails. MTL and ARM can join no ensemble, and have no threshold.

    Args:
        algorithms, profiles: each algorithm is tried at each profile. By default, a short list.
        hold_out: domains that are only reported. They have no part in the choice.
        settings: each candidate takes those that it has. `select_by` is the score, and here it
            defaults to "balanced_accuracy".
        sensitivity: of two classes, the share of the `positive` one to find, which must be named.
            By default, the threshold is chosen for balanced accuracy.
        dry_run: print the cost, train nothing and return None.

    See `sweep` for the others.
    """
    data = opened(data)
    settings = settings or {}
    execution = Execution.of(executor, workers, slurm or {}, device)
    goal = _goal(data, settings.get("select_by", METRICS[0]), positive, sensitivity)
    held_out = held_out_of(data, hold_out)
    algorithms, profiles = ([n] if isinstance(n, str) else n for n in (algorithms, profiles))
    planned = plan_candidates(data, algorithms, profiles, held_out, trial, settings)
    lacks = {candidate.title: _objection_to(candidate) for candidate in planned}
    left_out = {title: cause for title, cause in lacks.items() if cause}
    planned = _without(planned, left_out)

    specs = [spec for candidate in planned for spec in candidate.folds]
    # Without a held-out domain to report on, only what is shipped trains on all the domains.
    finals = [candidate.final for candidate in planned]
    if progress or dry_run:
        cost = _cost(execution, specs + finals, data, dry_run)
        print(*(f"  {candidate.title}" for candidate in planned), cost, sep="\n", file=sys.stderr)
    if dry_run:
        return None
    # The costliest come first, so that no worker is left alone with one at the end.
    failures = execution.make((specs + (finals if held_out else []))[::-1], data, progress)
    causes = {failure.run: str(failure) for failure in failures}
    failed = {c.title: causes[s.key] for c in planned for s in c.folds if s.key in causes}
    planned = _without(planned, failed)

    folds = Folds(data, planned[0], goal, execution.device_here)
    result = Comparison(planned, folds, left_out | failed)
    shipped = [member.final for member in result.winner.members] if result.winner else []
    failures = execution.make(shipped[::-1], data, progress)
    if failures:
        raise RunError(str(failures[-1]))
    # A sweep knows a finished run by its record. This also mends its weights and what it needs.
    for spec in shipped:
        Trainer(data, choose_device(execution.device_here), progress).train(spec)
    for contender in result.contenders:
        assemble(contender, data, execution.device_here)
    for text in result.warnings:
        log.warning("Warning: %s", text)
    return result


def _goal(data: Benchmark, metric: str, positive: str | None, sensitivity: float | None) -> Goal:
    require_choice("select_by", metric, METRICS)
    sought = positive_class(data.classes, positive)
    if sensitivity is None:
        return Goal(metric, sought)
    if len(data.classes) != 2:
        raise InputError(f"A sensitivity needs two classes, and there are {len(data.classes)}.")
    if sought is None:
        raise InputError(
            "A sensitivity is the share of one class that is found. Say which with --positive "
            f"(positive= in Python): {' or '.join(data.classes)}."
        )
    if not 0 < sensitivity <= 1:
        raise InputError(f"The sensitivity is a share, such as 0.95, and not {sensitivity:g}.")
    return Goal(metric, sought, sensitivity)


def _objection_to(candidate: Candidate) -> str | None:
    if any(spec.g_may_know_the_target for spec in candidate.folds):
        return (
            "Its G is from a file that does not show what it was learned on. It may have seen "
            "every domain, so no score says how it does at a new one. Name a G to be learned."
        )
    try:
        fetch_for(unfinished([*candidate.folds, candidate.final]))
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


def _cost(execution: Execution, specs: Sequence[RunSpec], data: Benchmark, is_dry: bool) -> str:
    count = len(unfinished(specs))
    if not count:
        return "Every run is in the store."
    if not is_dry:
        return f"At most {count} runs to make. If it is stopped, the same command goes on."
    seconds, pace = execution.estimate(specs, data, specs[0].profile)
    total = duration(sum(seconds.values()))
    return f"At most {count} runs to make: roughly {total} at {pace}. The workers share it."
