"""What selection needs to know of a run, whether it is ours or DomainBed's."""

from collections.abc import Sequence
from dataclasses import dataclass

from mbdg_repro.record import Evaluation, Record
from mbdg_repro.report.frames import label
from mbdg_repro.spec import OOD_VALIDATION, RunSpec

IN_THE_LABEL = (
    "transformation",
    "constraint",
    "reading",
    "pretrained",
    "extrapolation",
    "keep_detail",
)


@dataclass(frozen=True, order=True)
class Experiment:
    """Runs share a table only if they share this."""

    dataset: str
    profile: str
    fingerprint: str = ""


@dataclass(frozen=True)
class Method:
    """Runs share a row only if they share this."""

    algorithm: str
    label: str
    size: str = ""
    """The network and budget, which a later release's profile may set differently."""
    as_published: bool = True
    """Whether a published number under the algorithm's name is about this method."""


@dataclass(frozen=True)
class Outcome:
    run: str
    experiment: Experiment
    method: Method
    domains: tuple[str, ...]
    held_out: frozenset[str]
    trial: int
    draw: int
    evaluations: Sequence[Evaluation]
    """Empty if the run has not finished."""
    validate_under: str | None = None
    """If the run has no G of its own: a description of the one that it was scored under."""
    started: str = ""

    @property
    def scores_every_step(self) -> bool:
        return all(evaluation.target for evaluation in self.evaluations)

    @property
    def sources(self) -> list[str]:
        return [name for name in self.domains if name not in {*self.held_out, OOD_VALIDATION}]


def outcome_of(record: Record) -> Outcome:
    domains = record.domains or sorted({*record.evaluations[-1].validation, *record.spec.held_out})
    return planned(record.spec, domains, record.evaluations, record.environments[0].started)


def planned(
    spec: RunSpec,
    domains: Sequence[str],
    evaluations: Sequence[Evaluation] = (),
    started: str = "",
) -> Outcome:
    changed = {name: value for name, value in spec.changed.items() if name not in IN_THE_LABEL}
    changed.pop("validate_under", None)
    of_validation = [name for name in changed if name.startswith("generator.")]
    under = [f"{name}={changed.pop(name)}" for name in of_validation if spec.generator is None]
    settings = [f"{name}={value}" for name, value in changed.items()]
    if ":" in (spec.transformation or ""):
        settings.append(f"transformation={spec.transformation}")
    method = Method(
        spec.algorithm,
        f"{label(spec)}, {', '.join(settings)}" if settings else label(spec),
        f"{spec.backbone}, {spec.pixels} pixels, {spec.steps} steps, revision {spec.revision}",
        spec.transformation in (None, "learned"),
    )
    prior = ": prior knowledge" * (spec.validate_under == "known")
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
    )
