"""Filling in a spec: defaults, the profile, a draw, the given settings and the generators."""

import math
from typing import Any

from pydantic import NonNegativeInt

from mbdg_repro.algorithms import ALGORITHMS, Algorithm, Learner
from mbdg_repro.data import Benchmark
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.networks.backbones import require_stages, require_timm_model
from mbdg_repro.profiles import profile_search, profile_settings
from mbdg_repro.search import draw_values
from mbdg_repro.spec import NETWORK_SETTINGS, OWN, RunSpec, Value
from mbdg_repro.store import open_record
from mbdg_repro.transformations.fixed import FIXED
from mbdg_repro.transformations.known import KNOWN
from mbdg_repro.validation import Settings, validate

RUN_SETTINGS = ("pixels", "steps", "batch_size", "evaluate_every", "compile")
GENERATOR = "generator."


class Draw(Settings):
    draw: NonNegativeInt
    trial: NonNegativeInt


def setting_names(learner: type[Learner]) -> list[str]:
    """What `settings` may hold for `learner`, besides `generator.NAME`."""
    names = [*_spec_fields(learner), *learner.Hyperparameters.model_fields]
    return names + ["generator"] * (learner.accepts_generator or "validate_under" in names)


def _spec_fields(learner: type[Learner]) -> list[str]:
    if not issubclass(learner, Algorithm):
        return list(RUN_SETTINGS)
    which_g = "transformation" if learner.uses_transformation else "validate_under"
    return [*RUN_SETTINGS, "draw", "score_target", "precision", *NETWORK_SETTINGS, which_g]


def resolve(
    data: Benchmark,
    learner: type[Learner],
    shared: dict[str, Any],
    settings: dict[str, Any],
    prefix: str = "",
) -> RunSpec:
    nested = {k: settings.pop(k) for k in list(settings) if k.startswith(GENERATOR)}
    for name in settings:
        choices = [prefix + each for each in setting_names(learner)]
        require_choice(f"setting of {learner.name}", prefix + name, choices)
    chosen = settings.pop("generator", None)

    sections = [*learner.profile_sections, learner.name]
    ranges = profile_search(shared["profile"], data.families, sections, learner.search)
    which = validate(Draw, {"draw": settings.get("draw", 0), "trial": shared["trial"]})
    drawn = draw_values(ranges, which.draw, which.trial)
    values = _defaults(data, learner, shared, settings) | drawn | settings
    fields = shared | {name: values.pop(name) for name in _spec_fields(learner) if name in values}
    for name in ("backbone", "transformation", "validate_under"):
        if not isinstance(fields.get(name, ""), str):
            raise InputError(f"plan takes the name of a {name}. Hand your own to fit.")
    hyperparameters = validate(learner.Hyperparameters, values, prefix)
    fields |= {"algorithm": learner.name, "hyperparameters": hyperparameters.model_dump()}
    spec = validate(RunSpec, fields, prefix)
    _check_names(data, spec)

    usual = {name: field.default for name, field in RunSpec.model_fields.items()}
    usual |= learner.Hyperparameters().model_dump() | _defaults(data, learner, shared, {})
    final = dict(spec) | spec.hyperparameters
    changed = {
        name: final[name]
        for name in sorted(settings)
        if name not in ("draw", "score_target", "compile")
        and (name in ranges or final[name] != usual[name])
    }
    generators, of_generator = _generators(data, spec, shared, chosen, nested)
    spec = validate(RunSpec, fields | generators | {"changed": changed | of_generator}, prefix)
    if spec.batch_size < learner.smallest_batch:
        raise InputError(
            f"{learner.name} needs {learner.smallest_batch} or more images of each domain in a "
            f"step, and would get {spec.batch_size}. Raise batch_size."
        )
    learner.check(spec)
    return spec


def _defaults(
    data: Benchmark, learner: type[Learner], shared: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    """The profile's values, fitted to the number of domains and to a changed backbone."""
    sections = [*learner.profile_sections, learner.name]
    values = profile_settings(shared["profile"], data.families, sections)
    if "images_per_step" in values:
        domains = len(data.sources(shared["held_out"]))
        values["batch_size"] = math.ceil(values.pop("images_per_step") / domains)
    if learner.uses_transformation:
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


def _generators(
    data: Benchmark,
    parent: RunSpec,
    shared: dict[str, Any],
    chosen: RunSpec | str | None,
    nested: dict[str, Any],
) -> tuple[dict[str, RunSpec], dict[str, Value]]:
    """The generator runs that `parent` needs, by field, and what was changed about the first.

    That one is the `chosen` run, or the usual with `nested` on top.
    """
    learner = ALGORITHMS[parent.algorithm]
    needs = {}
    if (own := learner.generator_for(parent)) is not None:
        needs["generator"] = own, learner.settings_for_generator(parent)
    if parent.validate_under == "learned":
        needs["validation_generator"] = "munit", {}
    given = next(iter(nested), None if chosen is None else "generator")
    if given and not needs:
        raise InputError(f"{given} is set, but this run learns no generator. Leave it out.")
    if nested and chosen is not None:
        raise InputError(f"Set either generator or {given}, not both.")

    generators: dict[str, RunSpec] = {}
    changed: dict[str, Value] = {}
    for field, (needed, handed_down) in needs.items():
        if chosen is None:
            settings = handed_down | {n.removeprefix(GENERATOR): v for n, v in nested.items()}
            spec = resolve(data, ALGORITHMS[needed], shared, settings, GENERATOR)
        else:
            spec = chosen if isinstance(chosen, RunSpec) else open_record(chosen).spec
        if spec.algorithm != needed:
            raise InputError(f"generator must be a run of {needed}, but {spec.key} is not.")
        generators[field] = spec
        of_this = {GENERATOR + name: value for name, value in spec.changed.items()}
        changed |= {n: v for n, v in of_this.items() if chosen is not None or n in nested}
        chosen, nested = None, {}
    return generators, changed
