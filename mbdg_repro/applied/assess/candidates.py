"""The short list that `compare` tries, and the runs behind each entry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.profiles import require_fit
from mbdg_repro.experiments.runs.plan import draft, learns_a_generator, plan, supported_g
from mbdg_repro.experiments.runs.settings import (
    require_taken,
    share_of,
)
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.tables.labels import label

MOST_FOLDS = 5
NETWORKS = ("foundation", "finetune")
"""Profiles, from the simplest on: a frozen backbone, and a fine-tuned one."""
FOR_ALL = {"validation_share": 0, "evaluate_every": 0}
"""The folds do the validating, so every run trains on all of its images."""
SHORT_LIST = [("erm", "foundation"), ("erm", "finetune"), ("mbdg", "finetune"), ("mbdg", "scratch")]
"""There is no MBDG on stored features: each fold's G would need the backbone's work again."""
USUAL_G = "colour+zoom"
FOR_PROFILE = {"finetune": "colour+hue+zoom"}
"""As far as the training images support them."""


@dataclass(frozen=True)
class Candidate:
    title: str
    folds: list[RunSpec]
    """Each holds out some of the source domains too, and is scored on those."""
    final: RunSpec
    """Trained on all of them."""


def plan_candidates(
    data: Benchmark,
    algorithms: Sequence[str],
    profiles: Sequence[str],
    held_out: tuple[str, ...],
    trial: int,
    settings: Mapping[str, Any],
) -> list[Candidate]:
    """What `compare` tries, from the simplest on: ERM, and then the others in the order given."""
    sources = data.sources(held_out)
    if data.official_held_out:
        raise InputError("This benchmark has an official split and its own rule. Use sweep.")
    if len(sources) < 2:
        raise InputError(
            "compare scores each candidate on a domain that it did not train on, so it needs two "
            f"or more besides any held out, and has only {sources[0]!r}. Add one, or use train."
        )
    folds = [sources[start::MOST_FOLDS] for start in range(min(MOST_FOLDS, len(sources)))]
    candidates = {}
    for name, profile, own in _requests(data, algorithms, profiles, settings):
        planned = partial(plan, data, name, profile=profile, trial=trial)
        if "transformation" in own and "transformation" not in settings:
            # The folds score the G that is shipped, whatever their own images would support.
            drafted = draft(data, name, held_out, profile, trial, own)
            own["transformation"] = supported_g(data, drafted, own["transformation"])
        final = planned(held_out, settings=own)
        inner = [planned([*held_out, *fold], settings=own) for fold in folds]
        candidates[final.key] = Candidate(_title(final), inner, final)
    return list(candidates.values())


def _requests(
    data: Benchmark, algorithms: Sequence[str], profiles: Sequence[str], asked: Mapping[str, Any]
) -> list[tuple[str, str, dict[str, Any]]]:
    images = data.families[0] == "images"
    for name in algorithms:
        require_choice("algorithm", name, sorted(n for n, a in ALGORITHMS.items() if a.classifies))
    for profile in profiles:
        require_fit(profile, data.families)
    names = sorted(dict.fromkeys(algorithms or ("erm", "mbdg")), key=lambda name: name != "erm")
    pairs = list(product(names, profiles or (NETWORKS if images else ["laptop"])))
    if images and not (algorithms or profiles):
        pairs = SHORT_LIST
    elif not profiles:
        pairs = [(n, p) for n, p in pairs if not (ALGORITHMS[n].needs_pixels and p == "foundation")]
    requests = []
    for name, profile in pairs:
        usual: dict[str, Any] = dict(FOR_ALL)
        if images:
            usual |= {"balance_classes": True, "transformation": FOR_PROFILE.get(profile, USUAL_G)}
        learns = partial(learns_a_generator, data, name, profile)
        requests.append((name, profile, share_of(name, usual | dict(asked), learns)))
    require_taken(asked, [share for _, _, share in requests], names)
    for _, _, share in requests:
        share.pop("select_by", None)  # It scores the candidates, and changes no run.
    return requests


def _title(spec: RunSpec) -> str:
    how = "fine-tuned" if spec.backbone_weights == "pretrained" else "from scratch"
    if spec.stored_features:
        how = "frozen"
    return f"{label(spec)}, {spec.backbone} {how}, {spec.cropped_pixels} px"
