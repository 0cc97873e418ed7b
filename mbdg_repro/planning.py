"""From a request to a fully resolved `RunSpec`. Everything is checked here, before any training."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mbdg_repro.algorithms import ALGORITHMS, Algorithm, Learner
from mbdg_repro.data import Benchmark
from mbdg_repro.data.listing import tidy
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.networks.backbones import require_timm_model
from mbdg_repro.profiles import profile_settings
from mbdg_repro.spec import NETWORK_SETTINGS, OWN, REVISION, RunSpec
from mbdg_repro.store import open_record
from mbdg_repro.transformations.fixed import FIXED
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
    settings = dict(settings or {})
    data.prepare(draft(data, algorithm, hold_out, profile, trial, settings).pixels)
    shared = _shared(data, hold_out, profile, trial)
    shared |= {"dataset": data.name, "fingerprint": data.fingerprint}
    return _resolve(data, ALGORITHMS[algorithm], shared, settings)


def draft(
    data: Benchmark,
    algorithm: str,
    hold_out: str | Sequence[str],
    profile: str,
    trial: int,
    settings: Mapping[str, Any],
) -> RunSpec:
    """The spec without its data's identity. Mistakes show here, before any image is read."""
    require_choice("algorithm", algorithm, ALGORITHMS)
    shared = _shared(data, hold_out, profile, trial) | {"dataset": "", "fingerprint": ""}
    settings = {name: value for name, value in settings.items() if name != "generator"}
    return _resolve(data, ALGORITHMS[algorithm], shared, settings)


def _shared(
    data: Benchmark, hold_out: str | Sequence[str], profile: str, trial: int
) -> dict[str, Any]:
    """The fields that a run has in common with its generator."""
    held_out = _held_out(data, hold_out)
    return {"revision": REVISION, "held_out": held_out, "trial": trial, "profile": profile}


def _held_out(data: Benchmark, hold_out: str | Sequence[str]) -> tuple[str, ...]:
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


def _resolve(
    data: Benchmark,
    learner: type[Learner],
    shared: dict[str, Any],
    settings: dict[str, Any],
    prefix: str = "",
) -> RunSpec:
    nested = {k: settings.pop(k) for k in list(settings) if k.startswith(GENERATOR)}
    spec_fields = [*RUN_SETTINGS, *(NETWORK_SETTINGS if issubclass(learner, Algorithm) else ())]
    spec_fields += ["transformation"] if learner.uses_transformation else []
    own = [*spec_fields, *learner.Hyperparameters.model_fields]
    own += ["generator"] if learner.accepts_generator else []
    for name in settings:
        require_choice(f"setting of {learner.name}", prefix + name, [prefix + n for n in own])

    values = _defaults(data, learner, shared, settings) | settings
    chosen = values.pop("generator", None)
    fields = shared | {name: values.pop(name) for name in spec_fields if name in values}
    for name in ("backbone", "transformation"):
        if not isinstance(fields.get(name, ""), str):
            raise InputError(f"plan takes the name of a {name}. Hand your own to fit.")
    hyperparameters = validate(learner.Hyperparameters, values, prefix)
    fields |= {"algorithm": learner.name, "hyperparameters": hyperparameters.model_dump()}
    spec = validate(RunSpec, fields, prefix)
    _check_names(data, spec)

    generator = _generator(data, spec, shared, chosen, nested)
    spec = validate(RunSpec, fields | {"generator": generator}, prefix)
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
        weights = "pretrained" if _is_timm(str(settings["backbone"])) else "random"
        if not (weights == "pretrained" and "backbone_weights" in values):
            values["backbone_weights"] = weights
    if "backbone_weights" in values:
        # Frozen at their initial values, the statistics would normalise nothing.
        weights = settings.get("backbone_weights", values["backbone_weights"])
        values["freeze_batch_norm"] = weights == "pretrained" and values.get(
            "freeze_batch_norm", True
        )
    return values


def _is_timm(backbone: str) -> bool:
    return backbone != "convnet" and not backbone.startswith(OWN)


def _check_names(data: Benchmark, spec: RunSpec) -> None:
    if _is_timm(spec.backbone):
        require_timm_model(spec.backbone)
    elif spec.backbone_weights == "pretrained":
        raise InputError(f"Only a timm backbone has pretrained weights, and not {spec.backbone}.")
    if spec.transformation is not None and not spec.transformation.startswith(OWN):
        known = ["known"] if data.families[-1] in KNOWN else []
        require_choice("transformation", spec.transformation, ["learned", *known, *FIXED])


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
