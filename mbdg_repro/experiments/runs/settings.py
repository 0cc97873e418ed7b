"""One run's own settings: the algorithm's defaults, the profile, a draw, and then the user's."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from pydantic import Field, NonNegativeInt

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.methods import Algorithm
from mbdg_repro.core.methods.base import ALGORITHMS
from mbdg_repro.core.settings import Settings, draw_values, ranges_of, validate
from mbdg_repro.core.transformations.registry import links_of
from mbdg_repro.experiments.backbones.by_name import kind_of
from mbdg_repro.experiments.backbones.sources import is_the_network, locate
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.profiles import read_profile
from mbdg_repro.experiments.runs.saved_g import is_saved, name_and_file
from mbdg_repro.experiments.spec import Mark, RunSpec, marked

KINDS = {Mark.PLANNED, Mark.EVERY_RUN, Mark.FEATURIZER, Mark.WHICH_G, Mark.OF_G}
OF_A_CLASSIFIER = [
    name for name in RunSpec.model_fields if not any(name in marked(k) for k in KINDS)
]
G_SETTINGS = marked(Mark.OF_G)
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


def share_of(
    algorithm: str,
    settings: Mapping[str, Any],
    learns_a_generator: Callable[[dict[str, Any]], bool],
) -> dict[str, Any]:
    """The settings that this algorithm has, of those that were given to several."""
    names = setting_names(ALGORITHMS[algorithm], "validate_under" in settings)
    own = {name: value for name, value in settings.items() if name in names}
    nested = {name: value for name, value in settings.items() if name.startswith(OF_GENERATOR)}
    return own | nested if nested and learns_a_generator(own) else own


def require_taken(
    settings: Iterable[str], shares: Collection[Mapping[str, Any]], algorithms: Sequence[str]
) -> None:
    """Refuse a setting that is in none of the shares of `algorithms`."""
    for name in settings:
        if any(name in share for share in shares):
            continue
        if name.startswith(OF_GENERATOR):
            raise InputError(f"None of these runs learns a generator, so leave out {name}.")
        choices = (choice for each in algorithms for choice in setting_names(ALGORITHMS[each]))
        require_choice(f"setting of {', '.join(algorithms)}", name, dict.fromkeys(choices))


def inherited(algorithm: type[Algorithm], parent: RunSpec) -> dict[str, Any]:
    """The settings that a run takes from the `parent` that needs it."""
    if not algorithm.shares_the_featurizer:
        return {}
    names = marked(Mark.FEATURIZER) + (OF_A_CLASSIFIER if algorithm.classifies else [])
    values = parent.model_dump(include=set(names) - {"draw", "score_target"})
    return values | {"backbone": parent.backbone_folder or parent.backbone}


def _spec_fields(algorithm: type[Algorithm]) -> list[str]:
    names = marked(Mark.EVERY_RUN)
    if algorithm.classifies or algorithm.shares_the_featurizer:
        names += marked(Mark.FEATURIZER)
    if algorithm.classifies:
        names += OF_A_CLASSIFIER
        names.append("transformation" if algorithm.uses_transformation else "validate_under")
    return names


def _sections(algorithm: type[Algorithm]) -> list[str]:
    """The algorithm's sections of a profile, from general to specific."""
    lineage = [base.name for base in reversed(algorithm.__mro__) if "name" in vars(base)]  # type: ignore[attr-defined]
    return ["classifier", *lineage] if algorithm.classifies else lineage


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

    for name in marked(Mark.WHICH_G):
        if is_saved(asked.get(name)):
            asked[name], located["transformation_file"] = name_and_file(asked[name])

    sizes = read_profile(
        shared["profile"], data.families, _sections(algorithm), ranges_of(algorithm)
    )
    domains = len(data.sources(shared["held_out"]))
    defaults = _fitted(sizes.settings, algorithm, domains, asked | located)
    values = defaults | draw_values(sizes.search, steering.draw, steering.trial) | asked
    of_spec = [name for name in (*_spec_fields(algorithm), *G_SETTINGS) if name in values]
    fields = {**shared, **located, **{name: values.pop(name) for name in of_spec}}
    fields["algorithm"] = algorithm.name
    hyperparameters = validate(algorithm.Hyperparameters, values, prefix)
    fields["hyperparameters"] = hyperparameters.model_dump()
    spec = validate(RunSpec, fields, prefix)

    usual = {name: field.default for name, field in RunSpec.model_fields.items()}
    with_this_g = {name: defaults.get(name, usual[name]) for name in G_SETTINGS}
    usual |= dict(algorithm.Hyperparameters())
    usual |= _fitted(sizes.settings, algorithm, domains, {}) | with_this_g
    final = dict(spec) | dict(hyperparameters)
    changed = {
        name: final[name]
        for name in sorted(asked)
        if name not in marked(Mark.SAME_ROW)
        and (name in sizes.search or final[name] != usual[name])
    }
    return spec.model_copy(update={"changed": changed})


def _require_known(algorithm: type[Algorithm], asked: Mapping[str, Any], prefix: str) -> None:
    choices = [prefix + name for name in setting_names(algorithm, "validate_under" in asked)]
    for name in asked:
        require_choice(f"setting of {algorithm.name}", prefix + name, choices)
    for name in {"backbone", "transformation", "validate_under"} & set(asked):
        is_a_g = name != "backbone" and is_saved(asked[name])
        if not (is_a_g or isinstance(asked[name], str | os.PathLike)):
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
