"""From a request to a fully resolved `RunSpec`. Everything is checked here, before any training."""

from collections.abc import Mapping, Sequence
from typing import Any

from mbdg_repro.algorithms import ALGORITHMS, Learner
from mbdg_repro.data import Benchmark
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.profiles import profile_settings
from mbdg_repro.spec import REVISION, RunSpec
from mbdg_repro.store import open_record
from mbdg_repro.transformations.known import KNOWN
from mbdg_repro.validation import validate

RUN_SETTINGS = ("pixels", "steps", "batch_size", "evaluate_every")
GENERATOR = "generator."


def plan(
    data: Benchmark,
    algorithm: str,
    hold_out: str | Sequence[str] = (),
    *,
    profile: str = "laptop",
    trial: int = 0,
    settings: Mapping[str, Any] | None = None,
) -> RunSpec:
    """Resolve a run: the algorithm's defaults, then the profile, then `settings`.

    Args:
        data: what `load` returned.
        algorithm: a name such as "erm" or "mbdg".
        hold_out: the domain or domains that training never sees.
        profile: "smoke", "laptop" or "paper".
        trial: decides the data, the splits, the initial weights and the batches.
        settings: fields of the spec and hyperparameters, by name. `generator.NAME` reaches the
            run that learns G; `generator` itself takes the spec or name of a finished one.
    """
    require_choice("algorithm", algorithm, ALGORITHMS)
    shared = {
        "revision": REVISION,
        "dataset": data.name,
        "fingerprint": data.fingerprint,
        "held_out": _held_out(data, hold_out),
        "trial": trial,
        "profile": profile,
    }
    return _resolve(data, ALGORITHMS[algorithm], shared, dict(settings or {}))


def _held_out(data: Benchmark, hold_out: str | Sequence[str]) -> tuple[str, ...]:
    names = [str(name) for name in ([hold_out] if isinstance(hold_out, str | int) else hold_out)]
    for name in names:
        require_choice(f"domain of {data.name}", name, data.domains)
    if set(names) == set(data.domains):
        raise InputError(f"Every domain of {data.name} is held out. Leave one to train on.")
    return tuple(name for name in data.domains if name in names)


def _resolve(
    data: Benchmark,
    learner: type[Learner],
    shared: dict[str, Any],
    settings: dict[str, Any],
    prefix: str = "",
) -> RunSpec:
    nested = {k: settings.pop(k) for k in list(settings) if k.startswith(GENERATOR)}
    own = [*RUN_SETTINGS, *learner.Hyperparameters.model_fields]
    own += ["transformation"] if learner.uses_transformation else []
    own += ["generator"] if learner.accepts_generator else []
    for name in settings:
        require_choice(f"setting of {learner.name}", prefix + name, [prefix + n for n in own])

    sections = [*learner.profile_sections, learner.name]
    values = profile_settings(shared["profile"], data.families, sections) | settings
    fields = shared | {name: values.pop(name) for name in RUN_SETTINGS if name in values}
    chosen = values.pop("generator", None)
    if learner.uses_transformation:
        fields["transformation"] = values.pop("transformation", "learned")
        known = ["known"] if data.families[-1] in KNOWN else []
        require_choice("transformation", fields["transformation"], ["learned", *known])
    hyperparameters = validate(learner.Hyperparameters, values, prefix)
    fields |= {"algorithm": learner.name, "hyperparameters": hyperparameters.model_dump()}
    spec = validate(RunSpec, fields, prefix)

    generator = _generator(data, spec, shared, chosen, nested)
    spec = validate(RunSpec, fields | {"generator": generator}, prefix)
    learner.check(spec)
    return spec


def _generator(
    data: Benchmark,
    parent: RunSpec,
    shared: dict[str, Any],
    chosen: RunSpec | str | None,
    nested: dict[str, Any],
) -> RunSpec | None:
    """The generator that `parent` needs: the `chosen` one, or the usual with `nested` on top."""
    learner = ALGORITHMS[parent.algorithm]
    if (needed := learner.generator_for(parent)) is None:
        if chosen is not None or nested:
            given = next(iter(nested), "generator")
            raise InputError(f"{given} is set, but this run learns no generator. Leave it out.")
        return None
    if chosen is None:
        settings = learner.settings_for_generator(parent)
        settings |= {name.removeprefix(GENERATOR): value for name, value in nested.items()}
        return _resolve(data, ALGORITHMS[needed], shared, settings, GENERATOR)
    if nested:
        raise InputError(f"Set either generator or {next(iter(nested))}, not both.")
    spec = chosen if isinstance(chosen, RunSpec) else open_record(chosen).spec
    if spec.algorithm != needed:
        raise InputError(f"generator must be a run of {needed}, but {spec.key} is not.")
    return spec
