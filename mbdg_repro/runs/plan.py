"""From a request to a fully resolved `RunSpec`. Everything is checked here, before any training."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import NonNegativeInt

from mbdg_repro.algorithms import ALGORITHMS, Algorithm
from mbdg_repro.algorithms.base import learning_g
from mbdg_repro.data import Benchmark
from mbdg_repro.data.catalog import opened
from mbdg_repro.data.table import tidy
from mbdg_repro.errors import InputError, explaining_memory, require_choice
from mbdg_repro.networks.backbones import kind_of
from mbdg_repro.networks.sources import locate
from mbdg_repro.plugins import code_fields
from mbdg_repro.profiles import profile_search, profile_settings, require_fit
from mbdg_repro.runs import features
from mbdg_repro.runs.checks import check_settings
from mbdg_repro.runs.revisions import revision_of
from mbdg_repro.runs.store import open_record
from mbdg_repro.search import draw_values
from mbdg_repro.spec import NETWORK_SETTINGS, OWN, RunSpec, Settings, Value, validate
from mbdg_repro.system import PathLike

RUN_SETTINGS = ("pixels", "steps", "batch_size", "evaluate_every", "validation_share")
SPEED_SETTINGS = ("precision", "compile", "cuda_graphs")
G_SETTINGS = ("strength", "stored_draws")
GENERATOR = "generator."
GENERATORS = ("generator", "validation_generator")
"""The roles that have a field of their own in a spec."""


class Steering(Settings):
    """The values that decide the other settings."""

    draw: NonNegativeInt
    trial: NonNegativeInt
    additions: bool


class Storing(Settings, extra="ignore"):
    stored_features: bool = False


def plan(
    data: Benchmark | PathLike,
    algorithm: str,
    hold_out: str | Sequence[str] | None = (),
    *,
    profile: str = "laptop",
    trial: int = 0,
    settings: Mapping[str, Any] | None = None,
) -> RunSpec:
    """Resolve a run: the algorithm's defaults, then the profile, the draw and `settings`.

    Args:
        data: what `load` returned, or a name or path for it.
        algorithm: a name such as "erm" or "mbdg".
        hold_out: the domain or domains that training never sees.
        profile: "smoke", "laptop", "foundation", "scratch" or "paper".
        trial: decides the data, the splits, the initial weights and the batches.
        settings: fields of the spec and hyperparameters, by name. `generator.NAME` reaches the
            run that learns G; `generator` itself takes the spec or name of a finished one.
            `draw` takes the hyperparameters from that draw of the random search.
            `additions=False` turns off everything that we add to DDG.
    """
    data = opened(data)
    return complete(draft(data, algorithm, hold_out, profile, trial, settings or {}), data, {})


def draft(
    data: Benchmark,
    algorithm: str,
    hold_out: str | Sequence[str] | None,
    profile: str,
    trial: int,
    settings: Mapping[str, Any],
) -> RunSpec:
    """The spec without its data's identity. Mistakes show here, before any image is read."""
    require_choice("algorithm", algorithm, sorted(ALGORITHMS))
    require_fit(profile, data.families)
    shared: dict[str, Any] = {
        "revision": 1,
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
        return validate(RunSpec, fields | code_fields(run) | {"changed": run.changed | named})

    with explaining_memory():
        data.prepare(spec.pixels)
    spec = identified(spec)
    ALGORITHMS[spec.algorithm].check(spec)
    data.require_fit(spec)
    return spec


def held_out_of(data: Benchmark, hold_out: str | Sequence[str] | None) -> tuple[str, ...]:
    given = [hold_out] if isinstance(hold_out, str | int) else hold_out or ()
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
    if not data.sources(names):
        raise InputError(
            "No domain that is left has images for training: they are all marked val or test. To "
            "train on those all the same, give --pool-splits."
        )
    return tuple(name for name in data.domains if name in names)


def setting_names(algorithm: type[Algorithm], validates_under_g: bool = False) -> list[str]:
    """What `settings` may hold for `algorithm`, besides `generator.NAME`."""
    names = [*_spec_fields(algorithm), *algorithm.Hyperparameters.model_fields]
    names += G_SETTINGS if algorithm.uses_transformation or validates_under_g else ()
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
    choices = [prefix + each for each in setting_names(algorithm, "validate_under" in settings)]
    for name in settings:
        require_choice(f"setting of {algorithm.name}", prefix + name, choices)
    for name in {"backbone", "transformation", "validate_under"} & set(settings):
        if not isinstance(settings[name], (str, os.PathLike) if name == "backbone" else str):
            raise InputError(f"plan takes the name of a {name}. Hand your own to fit.")
    located = locate(os.fspath(settings["backbone"])) if "backbone" in settings else {}
    settings |= {"backbone": located["backbone"]} if located else {}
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
    of_spec = [name for name in (*_spec_fields(algorithm), *G_SETTINGS) if name in values]
    fields = shared | located | {name: values.pop(name) for name in of_spec}
    hyperparameters = validate(algorithm.Hyperparameters, values, prefix)
    fields |= {"algorithm": algorithm.name, "hyperparameters": hyperparameters.model_dump()}
    spec = validate(RunSpec, fields, prefix)
    spec = spec.model_copy(update={"revision": revision_of(spec, data)})
    check_settings(data, spec, prefix)

    usual = {name: field.default for name, field in RunSpec.model_fields.items()}
    usual |= algorithm.Hyperparameters().model_dump() | _defaults(data, algorithm, shared, {})
    with_this_g = _defaults(data, algorithm, shared, settings)
    usual |= {
        name: with_this_g.get(name, RunSpec.model_fields[name].default) for name in G_SETTINGS
    }
    final = dict(spec) | spec.hyperparameters
    changed = {
        name: final[name]
        for name in sorted(settings)
        if name not in ("draw", "score_target", "compile", "cuda_graphs", "keep_every_checkpoint")
        and (name in ranges or final[name] != usual[name])
    }
    needs, of_generator = _prerequisites(data, spec, shared, chosen, nested)
    generators = {role: needs.pop(role) for role in GENERATORS if role in needs}
    spec = spec.model_copy(update=generators | {"needs": needs, "changed": changed | of_generator})
    if spec.stored_features:
        spec = spec.model_copy(update={"needs": needs | features.runs_for(spec, data)})
    if chosen is None:  # A chosen generator can only be compared with a complete spec.
        algorithm.check(spec)
    return spec


def _defaults(
    data: Benchmark, algorithm: type[Algorithm], shared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    """The profile's values, fitted to the number of domains, to G and to a changed backbone."""
    sections = [*algorithm.profile_sections, algorithm.name]
    values = profile_settings(shared["profile"], data.families, sections)
    if "images_per_step" in values:
        domains = len(data.sources(shared["held_out"]))
        values["batch_size"] = math.ceil(values.pop("images_per_step") / domains)
    usual_g, strengths = values.pop("transformation", "learned"), values.pop("strength", {})
    if algorithm.uses_transformation:
        values["transformation"] = usual_g
    given = values | settings
    if name_of_g := given.get("transformation") or given.get("validate_under"):
        values["strength"] = strengths.get(name_of_g, 1.0)
        values["stored_draws"] = int(validate(Storing, given).stored_features)
    if "backbone" in settings:
        if settings["backbone"] != values.get("backbone"):
            values.pop("frozen_stages", None)  # A stage is another size in each architecture.
        weights = "pretrained" if kind_of(settings["backbone"]) in ("timm", "hub") else "random"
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
    needs = needs | learning_g("validation_generator", parent.validate_under, parent)
    shared = shared | {"validation_share": parent.validation_share}
    if parent.stored_features:  # All trials share G's stored draws, and so G.
        shared = shared | {"trial": 0}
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
