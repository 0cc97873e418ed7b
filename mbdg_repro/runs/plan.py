"""From a request to a fully resolved `RunSpec`. Everything is checked here, before any training."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import NonNegativeInt

from mbdg_repro.algorithms import ALGORITHMS, Algorithm
from mbdg_repro.data import Benchmark
from mbdg_repro.data.listing import tidy
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.networks.backbones import require_stages, require_timm_model
from mbdg_repro.profiles import profile_search, profile_settings
from mbdg_repro.runs.store import open_record
from mbdg_repro.search import draw_values
from mbdg_repro.spec import NETWORK_SETTINGS, OWN, REVISION, RunSpec, Settings, Value, validate
from mbdg_repro.transformations.fixed import FIXED
from mbdg_repro.transformations.known import KNOWN

RUN_SETTINGS = ("pixels", "steps", "batch_size", "evaluate_every")
SPEED_SETTINGS = ("precision", "compile", "cuda_graphs")
GENERATOR = "generator."
GENERATORS = ("generator", "validation_generator")
"""The roles that have a field of their own in a spec."""


class Steering(Settings):
    """The values that decide the other settings."""

    draw: NonNegativeInt
    trial: NonNegativeInt
    additions: bool


def plan(
    data: Benchmark,
    algorithm: str,
    hold_out: str | Sequence[str] = (),
    *,
    profile: str = "laptop",
    trial: int = 0,
    settings: Mapping[str, Any] | None = None,
) -> RunSpec:
    """Resolve a run: the algorithm's defaults, then the profile, the draw and `settings`.

    Args:
        data: what `load` returned.
        algorithm: a name such as "erm" or "mbdg".
        hold_out: the domain or domains that training never sees.
        profile: "smoke", "laptop" or "paper".
        trial: decides the data, the splits, the initial weights and the batches.
        settings: fields of the spec and hyperparameters, by name. `generator.NAME` reaches the
            run that learns G; `generator` itself takes the spec or name of a finished one.
            `draw` takes the hyperparameters from that draw of the random search.
            `additions=False` turns off everything that we add to DDG.
    """
    return complete(draft(data, algorithm, hold_out, profile, trial, settings or {}), data, {})


def draft(
    data: Benchmark,
    algorithm: str,
    hold_out: str | Sequence[str],
    profile: str,
    trial: int,
    settings: Mapping[str, Any],
) -> RunSpec:
    """The spec without its data's identity. Mistakes show here, before any image is read."""
    require_choice("algorithm", algorithm, sorted(ALGORITHMS))
    shared: dict[str, Any] = {
        "revision": REVISION,
        "dataset": "",
        "fingerprint": "",
        "profile": profile,
    }
    shared |= {"held_out": held_out_of(data, hold_out), "trial": trial}
    return _resolve(data, ALGORITHMS[algorithm], shared, dict(settings))


def complete(spec: RunSpec, data: Benchmark, own: Mapping[str, str]) -> RunSpec:
    """A draft with its data's identity, and with the names of the user's `own` backbone and G."""

    def identified(run: RunSpec) -> RunSpec:
        if run.fingerprint:  # A finished run, which the user chose.
            return run
        named = {field: name for field, name in own.items() if getattr(run, field) == OWN}
        fields: dict[str, Any] = dict(run) | named
        fields |= {"dataset": data.name, "fingerprint": data.fingerprint}
        fields |= {role: identified(fields[role]) for role in GENERATORS if fields[role]}
        fields["needs"] = {role: identified(other) for role, other in run.needs.items()}
        return validate(RunSpec, fields | {"changed": run.changed | named})

    data.prepare(spec.pixels)
    spec = identified(spec)
    ALGORITHMS[spec.algorithm].check(spec)
    return spec


def held_out_of(data: Benchmark, hold_out: str | Sequence[str]) -> tuple[str, ...]:
    given = [hold_out] if isinstance(hold_out, str | int) else hold_out
    names = [tidy(str(name)) for name in given]
    if official := data.official_held_out:
        if set(names) - set(official):
            raise InputError(
                f"This benchmark has an official split, which holds out {', '.join(official)}. "
                "Leave out --hold-out."
            )
        return official
    for name in names:
        require_choice("domain", name, data.domains)
    if set(names) == set(data.domains):
        raise InputError("Every domain is held out. Leave one to train on.")
    return tuple(name for name in data.domains if name in names)


def setting_names(algorithm: type[Algorithm]) -> list[str]:
    """What `settings` may hold for `algorithm`, besides `generator.NAME`."""
    names = [*_spec_fields(algorithm), *algorithm.Hyperparameters.model_fields]
    others = {"generator": algorithm.classifies, "additions": algorithm.without_additions}
    return names + [name for name, applies in others.items() if applies]


def _spec_fields(algorithm: type[Algorithm]) -> list[str]:
    if not algorithm.classifies:
        return [*RUN_SETTINGS, *SPEED_SETTINGS]
    which_g = "transformation" if algorithm.uses_transformation else "validate_under"
    return [*RUN_SETTINGS, *SPEED_SETTINGS, "draw", "score_target", *NETWORK_SETTINGS, which_g]


def _resolve(
    data: Benchmark,
    algorithm: type[Algorithm],
    shared: dict[str, Any],
    settings: dict[str, Any],
    prefix: str = "",
) -> RunSpec:
    """`shared` has the fields that a run has in common with the runs that it needs."""
    nested = {k: settings.pop(k) for k in list(settings) if k.startswith(GENERATOR)}
    for name in settings:
        choices = [prefix + each for each in setting_names(algorithm)]
        require_choice(f"setting of {algorithm.name}", prefix + name, choices)
    chosen = settings.pop("generator", None)
    steering = {"draw": settings.get("draw", 0), "additions": settings.pop("additions", True)}
    which = validate(Steering, steering | {"trial": shared["trial"]})
    if not which.additions:
        own = algorithm.Hyperparameters.model_fields
        settings = {n: v for n, v in algorithm.without_additions.items() if n in own} | settings

    sections = [*algorithm.profile_sections, algorithm.name]
    ranges = profile_search(shared["profile"], data.families, sections, algorithm.search)
    drawn = draw_values(ranges, which.draw, which.trial)
    values = _defaults(data, algorithm, shared, settings) | drawn | settings
    fields = shared | {name: values.pop(name) for name in _spec_fields(algorithm) if name in values}
    for name in ("backbone", "transformation", "validate_under"):
        if not isinstance(fields.get(name, ""), str):
            raise InputError(f"plan takes the name of a {name}. Hand your own to fit.")
    hyperparameters = validate(algorithm.Hyperparameters, values, prefix)
    fields |= {"algorithm": algorithm.name, "hyperparameters": hyperparameters.model_dump()}
    if algorithm.__module__.partition(".")[0] not in ("mbdg_repro", "__main__"):
        fields["plugin"] = algorithm.__module__
    spec = validate(RunSpec, fields, prefix)
    _check_names(data, spec)

    usual = {name: field.default for name, field in RunSpec.model_fields.items()}
    usual |= algorithm.Hyperparameters().model_dump() | _defaults(data, algorithm, shared, {})
    final = dict(spec) | spec.hyperparameters
    changed = {
        name: final[name]
        for name in sorted(settings)
        if name not in ("draw", "score_target", "compile", "cuda_graphs")
        and (name in ranges or final[name] != usual[name])
    }
    needs, of_generator = _prerequisites(data, spec, shared, chosen, nested)
    generators = {role: needs.pop(role) for role in GENERATORS if role in needs}
    spec = spec.model_copy(update=generators | {"needs": needs, "changed": changed | of_generator})
    if spec.batch_size < algorithm.smallest_batch:
        raise InputError(
            f"{algorithm.name} needs {algorithm.smallest_batch} or more images of each domain in "
            f"a step, and would get {spec.batch_size}. Raise batch_size."
        )
    if chosen is None:  # A chosen generator can only be compared with a complete spec.
        algorithm.check(spec)
    return spec


def _defaults(
    data: Benchmark, algorithm: type[Algorithm], shared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    """The profile's values, fitted to the number of domains and to a changed backbone."""
    sections = [*algorithm.profile_sections, algorithm.name]
    values = profile_settings(shared["profile"], data.families, sections)
    if "images_per_step" in values:
        domains = len(data.sources(shared["held_out"]))
        values["batch_size"] = math.ceil(values.pop("images_per_step") / domains)
    if algorithm.uses_transformation:
        values.setdefault("transformation", "learned")
    if "backbone" in settings:
        if settings["backbone"] != values.get("backbone"):
            values.pop("frozen_stages", None)  # A stage is another size in each architecture.
        weights = "pretrained" if _is_timm(str(settings["backbone"])) else "random"
        if not (weights == "pretrained" and "backbone_weights" in values):
            values["backbone_weights"] = weights
    if "backbone_weights" in values:
        if settings.get("backbone_weights", values["backbone_weights"]) == "pretrained":
            values.setdefault("freeze_batch_norm", True)
        else:  # Random weights and statistics are not worth keeping.
            values |= {"freeze_batch_norm": False, "frozen_stages": 0}
    return values


def _prerequisites(
    data: Benchmark,
    parent: RunSpec,
    shared: dict[str, Any],
    chosen: RunSpec | str | None,
    nested: dict[str, Any],
) -> tuple[dict[str, RunSpec], dict[str, Value]]:
    """The runs that `parent` needs, by role, and what was changed about its first generator.

    That one is the `chosen` run, or the usual with `nested` on top.
    """
    needs = ALGORITHMS[parent.algorithm].needs(parent)
    if parent.validate_under == "learned":
        needs = needs | {"validation_generator": ("munit", {})}
    first = next((role for role in GENERATORS if role in needs), None)
    given = next(iter(nested), None if chosen is None else "generator")
    if given and first is None:
        raise InputError(f"{given} is set, but this run learns no generator. Leave it out.")
    if nested and chosen is not None:
        raise InputError(f"Set either generator or {given}, not both.")

    runs = {}
    for role, (name, settings) in needs.items():
        if role == first and chosen is not None:
            runs[role] = chosen if isinstance(chosen, RunSpec) else open_record(chosen).spec
            if runs[role].algorithm != name:
                raise InputError(f"generator must be a run of {name}, but {runs[role].key} is not.")
        else:
            own = {n.removeprefix(GENERATOR): v for n, v in nested.items() if role == first}
            runs[role] = _resolve(data, ALGORITHMS[name], shared, settings | own, GENERATOR)
    changed = {GENERATOR + n: v for n, v in runs[first].changed.items()} if first else {}
    return runs, {n: v for n, v in changed.items() if chosen is not None or n in nested}


def _is_timm(backbone: str) -> bool:
    return backbone != "convnet" and not backbone.startswith(OWN)


def _check_names(data: Benchmark, spec: RunSpec) -> None:
    if _is_timm(spec.backbone):
        require_timm_model(spec.backbone)
        require_stages(spec.backbone, spec.frozen_stages)
    elif spec.backbone_weights == "pretrained":
        raise InputError(f"Only a timm backbone has pretrained weights, and not {spec.backbone}.")
    elif spec.frozen_stages:
        raise InputError(f"frozen_stages needs a timm backbone, and not {spec.backbone}.")
    name = spec.validate_under if spec.transformation is None else spec.transformation
    if name is not None and not (spec.transformation or "").startswith(OWN):
        known = ["known"] if data.families[-1] in KNOWN else []
        require_choice("transformation", name, ["learned", *known, *FIXED])
