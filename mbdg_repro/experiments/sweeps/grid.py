"""The runs that a selection rule needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.settings import Settings, validate
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.datasets.catalog import is_users_own
from mbdg_repro.experiments.profiles import profile_settings
from mbdg_repro.experiments.runs.plan import (
    draft,
    held_out_of,
    learns_a_generator,
    plan,
    supported_g,
)
from mbdg_repro.experiments.runs.settings import (
    require_taken,
    share_of,
)
from mbdg_repro.experiments.spec import OOD_VALIDATION, RunSpec
from mbdg_repro.experiments.sweeps.jobs import is_finished
from mbdg_repro.experiments.tables.selection import Rule, rule_called


class Size(Settings):
    draws: PositiveInt
    trials: PositiveInt
    first_trial: NonNegativeInt = 0


@dataclass(frozen=True)
class Grid:
    rule: Rule
    targets: tuple[str, ...]
    classifiers: list[RunSpec]


def plan_grid(
    data: Benchmark,
    algorithms: str | Sequence[str],
    selection: str,
    hold_out: str | Sequence[str],
    profile: str,
    size: Mapping[str, int | None],
    settings: Mapping[str, Any],
) -> Grid:
    """Whole trials come one after another, so that a sweep stopped early still fills its table."""
    names = list(dict.fromkeys([algorithms] if isinstance(algorithms, str) else algorithms))
    if not names:
        raise InputError("Name at least one algorithm.")
    classifiers = [name for name, algorithm in ALGORITHMS.items() if algorithm.classifies]
    for name in names:
        require_choice("algorithm", name, sorted(classifiers))
    rule = rule_called(selection)
    targets = _targets(data, hold_out)
    objection = rule.objection(data.domains)
    if objection is not None:
        raise InputError(f"{selection} does not fit this dataset: {objection}.")
    if rule.uses_pairs and data.sources(()) != data.domains:
        raise InputError(f"{selection} would select on a domain that has only val or test images.")
    asked = {name: value for name, value in size.items() if value is not None}
    if not rule.uses_draws and asked.setdefault("draws", 1) != 1:
        raise InputError(f"{selection} chooses among no draws. Leave them out, or name a rule.")
    counts = validate(Size, profile_settings(profile, ["all", *data.families], ["sweep"]) | asked)

    shares = _share_out(data, names, rule, profile, settings)
    needed = dict.fromkeys(
        domains for target in targets for domains in rule.needs(target, data.domains)
    )
    trials = range(counts.first_trial, counts.first_trial + counts.trials)
    if not {"transformation", "validate_under"} & set(settings):
        splits = list(product(trials, needed))
        for name, share in shares.items():
            share |= _common_g(data, name, profile, share, splits)
    specs = []
    for trial, draw, name, held_out in product(trials, range(counts.draws), names, needed):
        own = shares[name] | {"draw": draw}
        specs.append(plan(data, name, [*held_out], profile=profile, trial=trial, settings=own))
    return Grid(rule, targets, [_or_fuller(spec) for spec in specs])


def _common_g(
    data: Benchmark,
    algorithm: str,
    profile: str,
    settings: Mapping[str, Any],
    splits: Sequence[tuple[int, frozenset[str]]],
) -> dict[str, str]:
    """A row of a table has one G: the links of the default that every split's images support.

    Args:
        splits: each trial, with the domains that it holds out.
    """
    if profile == "smoke" or not is_users_own(data):
        return {}
    drafts = [draft(data, algorithm, [*held], profile, trial, settings) for trial, held in splits]
    usual = drafts[0].name_of_g
    if usual is None:
        return {}
    common = usual
    for spec in drafts:
        common = supported_g(data, spec, common)
    setting = "transformation" if drafts[0].transformation else "validate_under"
    return {} if common == usual else {setting: common}


def fully_scored(spec: RunSpec) -> RunSpec:
    """The same training, with its target scored at every checkpoint. That serves any rule."""
    return spec.model_copy(update={"score_target": "always"})


def _or_fuller(spec: RunSpec) -> RunSpec:
    fuller = fully_scored(spec)
    return fuller if fuller != spec and is_finished(fuller) else spec


def _targets(data: Benchmark, hold_out: str | Sequence[str]) -> tuple[str, ...]:
    if len(data.domains) < 2:
        raise InputError("A sweep holds out a domain, and this data has only one. Use train.")
    if OOD_VALIDATION in data.domains and not data.official_held_out:
        raise InputError(f"A domain called {OOD_VALIDATION} would be taken for WILDS'. Rename it.")
    names = [hold_out] if isinstance(hold_out, str | int) else hold_out
    named = {domain for name in names for domain in held_out_of(data, name)}
    return data.official_held_out or tuple(d for d in data.domains if d in named or not named)


def _share_out(
    data: Benchmark,
    algorithms: Sequence[str],
    rule: Rule,
    profile: str,
    settings: Mapping[str, Any],
) -> dict[str, dict[str, Any]]:
    """Each algorithm gets the settings that it has. One that none of them has is refused."""
    for name in {"draw", "generator"} & set(settings):
        raise InputError(f"{name} differs between the runs of a sweep, so it cannot be set.")
    given = dict(settings)
    if rule.uses_pairs and given.setdefault("score_target", "always") != "always":
        raise InputError(f"{rule.name} reads every checkpoint. Leave out score_target.")
    if rule.name == "transformed-validation":
        usual = profile_settings(profile, data.families, ["classifier"]) | given
        given.setdefault("validate_under", usual.get("transformation", "learned"))
    shares = {
        name: share_of(name, given, partial(learns_a_generator, data, name, profile))
        for name in algorithms
    }
    serves_the_rule = ["transformation"] if rule.name == "transformed-validation" else []
    require_taken([n for n in settings if n not in serves_the_rule], shares.values(), algorithms)
    return shares
