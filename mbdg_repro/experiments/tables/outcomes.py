"""A run as selection rules and tables see it: its row, its place there, and its scores."""

from collections.abc import Sequence
from dataclasses import replace

from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.record import Evaluation, Record
from mbdg_repro.experiments.tables.labels import (
    of_validation,
    row_for,
)
from mbdg_repro.experiments.tables.selection import RULES, Experiment, Outcome


def outcome_of(record: Record) -> Outcome:
    domains = record.domains or sorted({*record.evaluations[-1].validation, *record.spec.held_out})
    started = record.environments[0].started
    outcome = planned(record.spec, domains, record.evaluations, started, record.title)
    return replace(outcome, superseded=record.superseded, g_failure=record.g_failure)


def planned(
    spec: RunSpec,
    domains: Sequence[str],
    evaluations: Sequence[Evaluation] = (),
    started: str = "",
    title: str = "",
) -> Outcome:
    """The outcome of a run, which may be unfinished."""
    under = [f"{name}={value}" for name, value in of_validation(spec).items()]
    prior = ": prior knowledge" if spec.validate_under == "known" else ""
    return Outcome(
        spec.key,
        Experiment(spec.dataset, spec.profile, spec.fingerprint),
        row_for(spec, title),
        tuple(domains),
        frozenset(spec.held_out),
        spec.trial,
        spec.draw,
        evaluations,
        spec.validate_under and ", ".join([f"{spec.validate_under} G{prior}", *under]),
        started,
        spec.select_by == "balanced_accuracy",
    )


def chosen_step(
    spec: RunSpec, domains: Sequence[str], evaluations: Sequence[Evaluation], rule: str
) -> int | None:
    """The step that a rule takes from one run's own scores, if the run has them."""
    scored = RULES[rule].candidates(planned(spec, domains, evaluations), {})
    best = max(scored, key=lambda pair: (pair[0], -pair[1].step), default=None)
    return None if best is None else best[1].step
