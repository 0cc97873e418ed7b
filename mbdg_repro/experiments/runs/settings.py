"""One run's own settings: the algorithm's defaults, the profile, a draw, and then the user's."""

import math
import os
from collections.abc import Mapping
from typing import Any

from pydantic import Field, NonNegativeInt

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.methods import Algorithm
from mbdg_repro.core.search import draw_values, ranges_of
from mbdg_repro.core.transformations.registry import links_of
from mbdg_repro.experiments.backbones.by_name import kind_of
from mbdg_repro.experiments.backbones.sources import is_the_network, locate
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.profiles import read_profile
from mbdg_repro.experiments.spec import NETWORK_SETTINGS, RunSpec, Settings, validate

RUN_SETTINGS = ("pixels", "steps", "batch_size", "evaluate_every", "validation_share")
SPEED_SETTINGS = ("precision", "compile", "cuda_graphs")
G_SETTINGS = ("strength", "stored_draws")
SAME_ROW = ("draw", "score_target", "compile", "cuda_graphs", "keep_every_checkpoint")
"""The settings that do not keep runs apart in a table."""
OF_GENERATOR = "generator."
"""How the name of a setting begins if it is for the run that learns G."""


class Steering(Settings, extra="ignore"):
    """The values that decide the other settings."""

    trial: NonNegativeInt
    draw: NonNegativeInt = 0
    additions: bool = True


class Storing(Settings, extra="ignore"):
    stored_features: bool = False


class Cropping(Settings, extra="ignore"):
    crop: float = Field(gt=0, le=1)


def setting_names(algorithm: type[Algorithm], validates_under_g: bool = False) -> list[str]:
    """What `settings` may hold for `algorithm`, besides `generator.NAME`."""
    names = [*_spec_fields(algorithm), *algorithm.Hyperparameters.model_fields]
    names += G_SETTINGS if algorithm.uses_transformation or validates_under_g else ()
    others = {"generator": algorithm.classifies, "additions": algorithm.without_additions}
    return names + [name for name, applies in others.items() if applies]


def _spec_fields(algorithm: type[Algorithm]) -> list[str]:
    if not algorithm.classifies:
        return [*RUN_SETTINGS, *SPEED_SETTINGS, *algorithm.network_settings]
    which_g = "transformation" if algorithm.uses_transformation else "validate_under"
    return [*RUN_SETTINGS, *SPEED_SETTINGS, "draw", "score_target", *NETWORK_SETTINGS, which_g]


def resolve_settings(
    data: Benchmark,
    algorithm: type[Algorithm],
    shared: Mapping[str, Any],
    asked: Mapping[str, Any],
    prefix: str,
) -> RunSpec:
    """A spec that still lacks the runs it needs.

    Args:
        shared: the fields that a run has in common with those runs.
        prefix: what stands before a setting's name in a message.
    """
    _require_known(algorithm, asked, prefix)
    steering = validate(Steering, {**asked, "trial": shared["trial"]})
    asked = {name: value for name, value in asked.items() if name != "additions"}
    if not steering.additions:
        known = algorithm.Hyperparameters.model_fields
        off = {name: value for name, value in algorithm.without_additions.items() if name in known}
        asked = off | asked
    located = {}
    if "backbone" in asked:
        located = locate(os.fspath(asked["backbone"]))
        asked["backbone"] = located["backbone"]

    sections = [*algorithm.profile_sections, algorithm.name]
    sizes = read_profile(shared["profile"], data.families, sections, ranges_of(algorithm))
    domains = len(data.sources(shared["held_out"]))
    defaults = _fitted(sizes.settings, algorithm, domains, asked | located)
    values = defaults | draw_values(sizes.search, steering.draw, steering.trial) | asked
    of_spec = [name for name in (*_spec_fields(algorithm), *G_SETTINGS) if name in values]
    fields = {**shared, **located, **{name: values.pop(name) for name in of_spec}}
    fields["algorithm"] = algorithm.name
    fields["hyperparameters"] = validate(algorithm.Hyperparameters, values, prefix).model_dump()
    spec = validate(RunSpec, fields, prefix)

    usual = {name: field.default for name, field in RunSpec.model_fields.items()}
    with_this_g = {name: defaults.get(name, usual[name]) for name in G_SETTINGS}
    usual |= algorithm.Hyperparameters().model_dump()
    usual |= _fitted(sizes.settings, algorithm, domains, {}) | with_this_g
    final = dict(spec) | spec.hyperparameters
    changed = {
        name: final[name]
        for name in sorted(asked)
        if name not in SAME_ROW and (name in sizes.search or final[name] != usual[name])
    }
    return spec.model_copy(update={"changed": changed})


def _require_known(algorithm: type[Algorithm], asked: Mapping[str, Any], prefix: str) -> None:
    choices = [prefix + name for name in setting_names(algorithm, "validate_under" in asked)]
    for name in asked:
        require_choice(f"setting of {algorithm.name}", prefix + name, choices)
    for name in {"backbone", "transformation", "validate_under"} & set(asked):
        if not isinstance(asked[name], (str, os.PathLike) if name == "backbone" else str):
            raise InputError(f"plan takes the name of a {name}. Hand your own to fit.")


def _fitted(
    profile: Mapping[str, Any], algorithm: type[Algorithm], domains: int, asked: Mapping[str, Any]
) -> dict[str, Any]:
    """The profile's values, fitted to the number of domains, to G and to a changed backbone."""
    values = dict(profile)
    if "images_per_step" in values:
        values["batch_size"] = math.ceil(values.pop("images_per_step") / domains)
    usual_g = values.pop("transformation", "learned")
    strengths = values.pop("strength", {})
    if algorithm.uses_transformation:
        values["transformation"] = usual_g
    wanted = {**values, **asked}
    links = links_of(wanted.get("transformation") or wanted.get("validate_under"))
    if links:
        values["strength"] = next((strengths[link] for link in links if link in strengths), 1.0)
        values["stored_draws"] = int(validate(Storing, wanted).stored_features)
    if "crop" in asked:  # The backbone gets as many pixels as it would without a crop.
        values["pixels"] = round(values["pixels"] / validate(Cropping, asked).crop)
    if "backbone" in asked:
        folder = asked.get("backbone_folder")
        if not is_the_network(values.get("backbone"), asked["backbone"], folder):
            # A stage is another size in each architecture.
            values.pop("frozen_stages", None)
            values.pop("dropped_stages", None)
        if kind_of(asked["backbone"]) in ("timm", "hub"):
            values.setdefault("backbone_weights", "pretrained")
        else:
            values["backbone_weights"] = "random"
    if "backbone_weights" in values:
        if asked.get("backbone_weights", values["backbone_weights"]) == "pretrained":
            values.setdefault("freeze_batch_norm", True)
        else:  # Random weights and statistics are not worth keeping.
            values |= {"freeze_batch_norm": False, "frozen_stages": 0}
    return values
