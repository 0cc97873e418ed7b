"""A run as selection rules and tables see it: its row, its place there, and its scores."""

from collections.abc import Sequence
from dataclasses import replace

from mbdg_repro.experiments.spec import WITHOUT_ADDITIONS, RunSpec
from mbdg_repro.experiments.store.record import Evaluation, Record
from mbdg_repro.experiments.tables.labels import IN_THE_LABEL, has_our_additions, label
from mbdg_repro.experiments.tables.selection import RULES, Experiment, Method, Outcome


def outcome_of(record: Record) -> Outcome:
    domains = record.domains or sorted({*record.evaluations[-1].validation, *record.spec.held_out})
    started = record.environments[0].started
    outcome = planned(record.spec, domains, record.evaluations, started, record.title)
    return replace(outcome, superseded=record.superseded)


def planned(
    spec: RunSpec,
    domains: Sequence[str],
    evaluations: Sequence[Evaluation] = (),
    started: str = "",
    title: str = "",
) -> Outcome:
    """The outcome of a run, which may be unfinished."""
    ours = has_our_additions(spec)
    said = {*IN_THE_LABEL, "validate_under"}
    if "reading" in spec.hyperparameters and not ours:
        said |= set(WITHOUT_ADDITIONS)
    changed = {name: value for name, value in spec.changed.items() if name not in said}
    of_validation = [name for name in changed if name.startswith("generator.")]
    under = [f"{name}={changed.pop(name)}" for name in of_validation if spec.generator is None]
    settings = [f"{name}={value}" for name, value in changed.items()]
    if ":" in (spec.transformation or ""):
        settings.append(f"transformation={spec.transformation}")
    size = f"{spec.backbone}, {spec.pixels} pixels, {spec.steps} steps, revision {spec.revision}"
    method = Method(
        spec.algorithm,
        ", ".join([label(spec, title), *settings]),
        ", ".join([size, *(f"{kind} code {digest}" for kind, digest in spec.code.items())]),
        spec.transformation in (None, "learned") and not (ours or spec.stored_features),
    )
    prior = ": prior knowledge" if spec.validate_under == "known" else ""
    return Outcome(
        spec.key,
        Experiment(spec.dataset, spec.profile, spec.fingerprint),
        method,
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
