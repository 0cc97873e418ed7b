"""From a request to a fully resolved `RunSpec`. Everything is checked here, before any training."""

from collections.abc import Mapping, Sequence
from typing import Any

from mbdg_repro.algorithms import ALGORITHMS
from mbdg_repro.data import Benchmark
from mbdg_repro.data.listing import tidy
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.resolution import resolve
from mbdg_repro.spec import REVISION, RunSpec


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
    """
    settings = dict(settings or {})
    data.prepare(draft(data, algorithm, hold_out, profile, trial, settings).pixels)
    shared = _shared(data, hold_out, profile, trial)
    shared |= {"dataset": data.name, "fingerprint": data.fingerprint}
    return resolve(data, ALGORITHMS[algorithm], shared, settings)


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
    shared = _shared(data, hold_out, profile, trial) | {"dataset": "", "fingerprint": ""}
    settings = {name: value for name, value in settings.items() if name != "generator"}
    return resolve(data, ALGORITHMS[algorithm], shared, settings)


def _shared(
    data: Benchmark, hold_out: str | Sequence[str], profile: str, trial: int
) -> dict[str, Any]:
    """The fields that a run has in common with its generator."""
    held_out = held_out_of(data, hold_out)
    return {"revision": REVISION, "held_out": held_out, "trial": trial, "profile": profile}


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
