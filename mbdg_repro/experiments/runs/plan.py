"""From a request to a fully resolved `RunSpec`. Everything is checked here, before any training."""

from collections.abc import Mapping, Sequence
from typing import Any

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.methods import ALGORITHMS, Algorithm
from mbdg_repro.core.settings import GENERATOR, Value, validate
from mbdg_repro.core.transformations.registry import OWN
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.datasets.catalog import is_users_own, opened
from mbdg_repro.experiments.datasets.table import tidy
from mbdg_repro.experiments.failures import explaining_memory
from mbdg_repro.experiments.plugins import code_fields
from mbdg_repro.experiments.profiles import require_fit
from mbdg_repro.experiments.runs.checks import check_algorithm, check_settings
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.runs.revisions import revision_of
from mbdg_repro.experiments.runs.saved_g import may_know_the_target
from mbdg_repro.experiments.runs.settings import OF_GENERATOR, inherited, resolve_settings
from mbdg_repro.experiments.runs.transformations import learning, roles_of_g
from mbdg_repro.experiments.spec import VALIDATION_GENERATOR, RunSpec
from mbdg_repro.experiments.store.folder import open_record
from mbdg_repro.experiments.system import PathLike

UPRIGHT = ("pacs", "vlcs")
"""The named datasets whose classes have an up and a down."""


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

    Your own images are augmented only if you set `augmentation`. The profile's G is used only as
    far as the training images show that it keeps the class. One that you name is used as it is.

    Args:
        data: what `load` returned, or a name or path for it.
        algorithm: a name such as "erm" or "mbdg".
        hold_out: the domain or domains that training never sees.
        profile: the name of a profile, such as "smoke", "laptop" or "gpu".
        trial: decides the data, the splits, the initial weights and the batches.
        settings: fields of the spec and hyperparameters, by name. `generator.NAME` reaches the
            run that learns G; `generator` itself takes the spec or name of a finished one.
            `draw` takes the hyperparameters from that draw of the random search.
            `additions=False` turns off everything that we add to DDG.
    """
    data = opened(data)
    spec = supported(data, algorithm, hold_out, profile, trial, settings or {})
    return complete(spec, data, {})


def supported(
    data: Benchmark,
    algorithm: str,
    hold_out: str | Sequence[str] | None,
    profile: str,
    trial: int,
    settings: Mapping[str, Any],
) -> RunSpec:
    """A draft whose default augmentation and G are safe for its data."""
    spec = draft(data, algorithm, hold_out, profile, trial, settings)
    with explaining_memory():
        instead = _unsupported(data, spec, settings)
    if not instead:
        return spec
    spec = draft(data, algorithm, hold_out, profile, trial, instead | dict(settings))
    # A default is no change of the user's, and insisting on the profile's value is one.
    changed = {name: value for name, value in spec.changed.items() if name not in instead}
    changed |= {name: getattr(spec, name) for name in instead if name in settings}
    return spec.model_copy(update={"changed": changed})


def supported_g(data: Benchmark, spec: RunSpec, wanted: str) -> str:
    """The links of the default G `wanted` that the training images of a draft support."""
    if not is_users_own(data):
        return wanted
    from mbdg_repro.applied.images.shortcut_tests import Evidence

    return Evidence(data, spec).transformation(wanted)


def _unsupported(data: Benchmark, spec: RunSpec, asked: Mapping[str, Any]) -> dict[str, str]:
    """The profile's settings in a draft that may destroy a class, each with its replacement.

    A mirror can swap two classes, as it does left and right gloves, and no test of the images
    rules that out. The smoke profile only checks the code, and is left as it is.
    """
    if spec.profile == "smoke":
        return {}
    safer = {}
    turns_upright_images = spec.augmentation == "turns" and data.families[-1] in UPRIGHT
    if "augmentation" not in spec.changed and (is_users_own(data) or turns_upright_images):
        safer["augmentation"] = "none"
    names_g = any(name.startswith(("transformation", GENERATOR)) for name in asked)
    if spec.transformation and not names_g:
        safer["transformation"] = supported_g(data, spec, spec.transformation)
    return {name: value for name, value in safer.items() if value != getattr(spec, name)}


def learns_a_generator(
    data: Benchmark, algorithm: str, profile: str, settings: Mapping[str, Any]
) -> bool:
    needs = draft(data, algorithm, (), profile, 0, settings).needs
    return GENERATOR in needs or VALIDATION_GENERATOR in needs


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


def complete(spec: RunSpec, data: Benchmark, own_names: Mapping[str, str]) -> RunSpec:
    """A draft with its data's identity, and with the names of the user's own backbone and G."""

    def identified(run: RunSpec) -> RunSpec:
        if run.fingerprint:  # A finished run, which the user chose.
            return run
        named = {field: name for field, name in own_names.items() if getattr(run, field) == OWN}
        fields: dict[str, Any] = dict(run) | named | code_fields(run)
        fields["dataset"] = data.name
        fields["fingerprint"] = data.fingerprint
        fields["needs"] = {role: identified(other) for role, other in run.needs.items()}
        fields["changed"] = run.changed | named
        fields["g_may_know_the_target"] = may_know_the_target(validate(RunSpec, fields), data)
        return validate(RunSpec, fields)

    with explaining_memory():
        data.prepare(spec.pixels)
    spec = identified(spec)
    check_algorithm(spec)
    if ALGORITHMS[spec.algorithm].classifies:  # A G needs no labels, and is not scored.
        data.require_fit(spec)
    return spec


def held_out_of(data: Benchmark, hold_out: str | Sequence[str] | None) -> tuple[str, ...]:
    listed = [hold_out] if isinstance(hold_out, str | int) else hold_out or ()
    names = [tidy(str(name)) for name in listed]
    official = data.official_held_out
    if official:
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


def _resolve(
    data: Benchmark,
    algorithm: type[Algorithm],
    shared: dict[str, Any],
    settings: Mapping[str, Any],
    prefix: str = "",
) -> RunSpec:
    """A run's settings, and then those of the runs that it needs."""
    nested = {name: value for name, value in settings.items() if name.startswith(OF_GENERATOR)}
    asked = {name: value for name, value in settings.items() if name not in nested}
    chosen = asked.pop(GENERATOR, None) if algorithm.classifies else None
    spec = resolve_settings(data, algorithm, shared, asked, prefix)
    check_settings(data, spec, prefix)
    needs, of_generator = _prerequisites(data, spec, shared, chosen, nested)
    changed = spec.changed | of_generator
    spec = spec.model_copy(update={"needs": needs, "changed": changed})
    spec = spec.model_copy(update={"revision": revision_of(spec, data)})
    if chosen is None:  # A chosen generator can only be compared with a complete spec.
        check_algorithm(spec)
    return spec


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
    of_links = learning(parent.name_of_g, parent.pixels)
    requests = {role: of_links[link] for link, role in roles_of_g(parent).items()}
    requests = ALGORITHMS[parent.algorithm].needs(parent) | requests
    shared = shared | {"validation_share": parent.validation_share}
    if parent.shares_generators:
        shared["trial"] = 0
    first = next((role for role in (GENERATOR, VALIDATION_GENERATOR) if role in requests), None)
    names = [*nested, *([] if chosen is None else [GENERATOR])]
    if names and first is None:
        raise InputError(f"{names[0]} is set, but this run learns no generator. Leave it out.")
    if nested and chosen is not None:
        raise InputError(f"Set either generator or {names[0]}, not both.")

    runs = {}
    for role, (algorithm, settings) in requests.items():
        if role == first and chosen is not None:
            runs[role] = _chosen_generator(chosen, algorithm)
            continue
        settings = inherited(ALGORITHMS[algorithm], parent) | settings
        if role == first:
            settings = settings | {n.removeprefix(OF_GENERATOR): v for n, v in nested.items()}
        runs[role] = _resolve(data, ALGORITHMS[algorithm], shared, settings, OF_GENERATOR)
    runs |= inputs_of(parent).needs(data)
    changed = {OF_GENERATOR + n: v for n, v in runs[first].changed.items()} if first else {}
    return runs, {n: v for n, v in changed.items() if chosen is not None or n in nested}


def _chosen_generator(chosen: RunSpec | str, algorithm: str) -> RunSpec:
    run = chosen if isinstance(chosen, RunSpec) else open_record(chosen).spec
    if run.algorithm != algorithm:
        raise InputError(f"generator must be a run of {algorithm}, but {run.key} is not.")
    return run
