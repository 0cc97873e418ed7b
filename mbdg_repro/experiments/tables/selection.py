"""Model selection: which draw and checkpoint a rule picks, as pure functions of the scores.

Whatever the rule, the reported accuracy comes from the run that held out the target alone.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from mbdg_repro.core.errors import require_choice
from mbdg_repro.experiments.spec import OOD_VALIDATION, RunSpec
from mbdg_repro.experiments.store.record import Balanced, Evaluation, Record
from mbdg_repro.experiments.tables.labels import Row, of_validation, row_for


@dataclass(frozen=True, order=True)
class Experiment:
    """Runs share a table only if they share this."""

    dataset: str
    profile: str
    fingerprint: str = ""


@dataclass(frozen=True)
class Outcome:
    run: str
    experiment: Experiment
    method: Row
    domains: tuple[str, ...]
    held_out: frozenset[str]
    trial: int
    draw: int
    evaluations: Sequence[Evaluation]
    """Empty if the run has not finished."""
    validate_under: str | None = None
    """If the run has no G of its own: a description of the one that it was scored under."""
    started: str = ""
    by_balanced: bool = False
    """Whether rules compare balanced accuracies. Tables report the plain one either way."""
    superseded: str | None = None
    """Its commit, if today's code would not repeat it."""
    g_failure: str | None = None
    """A sentence on the checks that its learned G failed."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """Of a run from a fork of DomainBed: those that DomainBed itself lacks."""
    hyperparameters: Mapping[str, str] = field(default_factory=dict)
    """Of a run of DomainBed: those that no random search drew."""
    seed: str = ""
    is_done: bool = True
    """Whether DomainBed marked it so."""

    def scores(self, evaluation: Evaluation) -> Evaluation | Balanced:
        return evaluation.balanced if self.by_balanced else evaluation

    @property
    def scores_every_step(self) -> bool:
        return all(evaluation.target for evaluation in self.evaluations)

    @property
    def sources(self) -> list[str]:
        return [name for name in self.domains if name not in {*self.held_out, OOD_VALIDATION}]


Candidates = Iterator[tuple[float, Evaluation]]
"""Checkpoints in order of step, each after the score that a rule gives it."""
Runs = Mapping[frozenset[str], Outcome]
"""The runs of one method, trial and draw, by the domains that they held out."""


@dataclass(frozen=True)
class Rule:
    name: str
    title: str
    candidates: Callable[[Outcome, Runs], Candidates]
    uses_pairs: bool = False
    uses_draws: bool = True

    def reads(self, draw: int) -> bool:
        return self.uses_draws or draw == 0

    def needs(self, target: str, domains: Sequence[str]) -> list[frozenset[str]]:
        """What each run that the rule reads must hold out."""
        others = [name for name in domains if name != target] if self.uses_pairs else []
        return [frozenset([target]), *(frozenset([target, other]) for other in others)]

    def objection(self, domains: Sequence[str]) -> str | None:
        """Why the rule cannot serve a dataset of `domains`, if it cannot."""
        official = OOD_VALIDATION in domains
        if self.name == OOD_VALIDATION and not official:
            return "only camelyon17-wilds and fmow-wilds have such a domain"
        if official and self.name in ("oracle", "leave-one-domain-out"):
            return f"the official split has its own rule, {OOD_VALIDATION}"
        if self.uses_pairs and len(domains) < 3:
            return "it needs three domains or more"
        return None


@dataclass(frozen=True)
class Choice:
    outcome: Outcome
    evaluation: Evaluation


def _training_domain(run: Outcome, runs: Runs) -> Candidates:
    sources = run.sources
    for evaluation in run.evaluations:
        validation = run.scores(evaluation).validation
        scores = [validation[name] for name in sources if name in validation]
        if scores:
            yield fmean(scores), evaluation


def _transformed_validation(run: Outcome, runs: Runs) -> Candidates:
    for evaluation in run.evaluations:
        scores = run.scores(evaluation).transformed
        if scores:
            yield fmean(scores.values()), evaluation


def _leave_one_domain_out(run: Outcome, runs: Runs) -> Candidates:
    """The mean accuracy on each other domain, of the run that held that one out as well."""
    if not run.scores_every_step:
        return
    by_step = []
    for other in run.sources:
        pair = runs.get(run.held_out | {other})
        evaluations = pair.evaluations if pair and pair.scores_every_step else ()
        by_step.append({scored.step: run.scores(scored).target[other] for scored in evaluations})
    for evaluation in run.evaluations:
        if by_step and all(evaluation.step in scores for scores in by_step):
            yield fmean([scores[evaluation.step] for scores in by_step]), evaluation


def _oracle(run: Outcome, runs: Runs) -> Candidates:
    """One look at the target's validation split for each draw, at the last step."""
    (target,) = run.held_out
    for evaluation in run.evaluations[-1:]:
        if target in evaluation.validation:
            yield run.scores(evaluation).validation[target], evaluation


def _ood_validation(run: Outcome, runs: Runs) -> Candidates:
    """WILDS' own metric: for FMoW, the worst region."""
    for evaluation in run.evaluations:
        scores = run.scores(evaluation).validation | evaluation.worst_region
        if OOD_VALIDATION in scores:
            yield scores[OOD_VALIDATION], evaluation


def _last_step(run: Outcome, runs: Runs) -> Candidates:
    return ((0.0, evaluation) for evaluation in run.evaluations[-1:])


RULES = {
    rule.name: rule
    for rule in [
        Rule("training-domain", "training-domain selection", _training_domain),
        Rule("leave-one-domain-out", "leave-one-domain-out selection", _leave_one_domain_out, True),
        Rule("oracle", "oracle selection, which sees the target", _oracle),
        Rule("transformed-validation", "transformed-validation selection", _transformed_validation),
        Rule(OOD_VALIDATION, "selection on out-of-distribution validation", _ood_validation),
    ]
}
LAST_STEP = Rule("last-step", "the last step, with nothing selected", _last_step, uses_draws=False)
"""It reads the default settings alone. `RULES` has those that make a choice."""


def rule_called(name: str) -> Rule:
    rules = RULES | {LAST_STEP.name: LAST_STEP}
    require_choice("selection rule", name, rules)
    return rules[name]


def select(rule: Rule, target: str, draws: Iterable[Runs]) -> Choice | None:
    """The best of one trial's draws. As in DomainBed, ties go to the first step and last draw."""
    alone = frozenset([target])
    scored = [
        (score, runs[alone], evaluation)
        for runs in draws
        if alone in runs
        for score, evaluation in rule.candidates(runs[alone], runs)
    ]
    best = max(scored, key=lambda entry: (entry[0], entry[1].draw, -entry[2].step), default=None)
    return None if best is None else Choice(*best[1:])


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
