"""Reading the run folders that DomainBed's sweeps write.

Runs that share one results.jsonl are told apart by their arguments. A fork's own arguments give a
row for each value, except those like job_id, and so do the hyperparameters that no search drew.
Runs that differ in --seed alone are further trials. A fork that changes the file's form, as SWAD
does, is reported and left out.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mbdg_repro.experiments.store.record import Evaluation
from mbdg_repro.experiments.tables.labels import Row
from mbdg_repro.experiments.tables.selection import Experiment, Outcome

log = logging.getLogger(__name__)

RESULTS = "results.jsonl"
PROFILE = "DomainBed"
DATASETS = {
    "ColoredMNIST": ("colored-mnist", "+90% +80% -90%"),
    "RotatedMNIST": ("rotated-mnist", "0 15 30 45 60 75"),
    "PACS": ("pacs", "art_painting cartoon photo sketch"),
    "VLCS": ("vlcs", "Caltech101 LabelMe SUN09 VOC2007"),
    "WILDSCamelyon": ("camelyon17", "hospital-0 hospital-1 hospital-2 hospital-3 hospital-4"),
    "OfficeHome": ("OfficeHome", "Art Clipart Product Real"),
    "TerraIncognita": ("TerraIncognita", "L100 L38 L43 L46"),
    "DomainNet": ("DomainNet", "clipart infograph painting quickdraw real sketch"),
}
"""Our name for each, and its domains in DomainBed's order. Any other's are env0, env1, …"""
SETTINGS = {
    "steps": None,
    "hparams": None,
    "holdout_fraction": 0.2,
    "uda_holdout_fraction": 0,
    "task": "domain_generalization",
}
"""The arguments that make runs differ in kind, with their defaults."""
IDENTITY = ("algorithm", "dataset", "test_envs", "hparams_seed", "trial_seed", "seed")
UNIMPORTANT = (
    "data_dir",
    "output_dir",
    "checkpoint_freq",
    "skip_model_save",
    "save_model_every_checkpoint",
)
NEVER_SEARCHED = re.compile(
    r"resnet(18|50\w*)|vit\w*|dinov2|freeze_bn|data_augmentation|\w*classifier|class_balanced"
)
"""The hyperparameters that choose the network or the data, and are the same in every draw."""
BOOKKEEPING = re.compile(
    r"(^|_)(dir|path|root|name|id|gpus?|device|workers|log|wandb|time|timestamp|seed|port)($|_)"
)
"""A fork's argument of such a name only separates runs that nothing else does."""


def read_runs(file: Path) -> list[Outcome]:
    """Raises `ValueError`, with the reason, if `file` is not DomainBed's."""
    form = "it is not in DomainBed's form, which forks such as SWAD change"
    try:
        return _read_runs(file)
    except KeyError as error:
        raise ValueError(f"{form}: a line lacks {error}") from None
    except (IndexError, TypeError, AttributeError):
        raise ValueError(f"{form}: its arguments or scores are of another kind") from None


def _read_runs(file: Path) -> list[Outcome]:
    """DomainBed appends, so runs that shared an output folder share the file.

    A restarted run appends its steps again, and the later ones replace the earlier.
    """
    lines = [line for line in file.read_text(encoding="utf-8").splitlines() if line.strip()]
    runs: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for row in _rows(lines, file):
        arguments = {name: value for name, value in row["args"].items() if name not in UNIMPORTANT}
        runs[json.dumps(arguments, sort_keys=True)][row["step"]] = row
    if not runs:
        raise ValueError("it has no checkpoint")
    marks = [f"#{n}" for n in range(1, len(runs) + 1)] if len(runs) > 1 else [""]
    found = [_outcome(file.parent.name + m, s) for m, s in zip(marks, runs.values(), strict=True)]
    if (file.parent / "done").exists():
        return found
    log.warning("%s is not marked done. Its last step may not be the final one.", file.parent)
    return [replace(outcome, is_done=False) for outcome in found]


def _outcome(name: str, steps: dict[int, dict[str, Any]]) -> Outcome:
    first = steps[min(steps)]
    arguments = first["args"]
    count = sum(bool(re.fullmatch(r"env\d+_out_acc", key)) for key in first)
    dataset, names = DATASETS.get(arguments["dataset"], (str(arguments["dataset"]), ""))
    domains = names.split() if len(names.split()) == count else [f"env{i}" for i in range(count)]
    held_out = frozenset(domains[index] for index in arguments["test_envs"])
    changed = [
        f"{n}={arguments[n]}" for n, usual in SETTINGS.items() if arguments.get(n, usual) != usual
    ]
    algorithm = str(arguments["algorithm"])
    draw = int(arguments["hparams_seed"])
    return Outcome(
        run=name,
        experiment=Experiment(dataset, PROFILE),
        method=Row(algorithm.lower().replace("_", "-"), algorithm, size=", ".join(changed)),
        domains=tuple(domains),
        held_out=held_out,
        trial=int(arguments["trial_seed"]),
        draw=draw,
        evaluations=[_evaluation(steps[step], domains, held_out) for step in sorted(steps)],
        arguments={
            key: str(value)
            for key, value in arguments.items()
            if key not in (*IDENTITY, *SETTINGS, *UNIMPORTANT)
        },
        hyperparameters={
            key: str(value)
            for key, value in first.get("hparams", {}).items()
            if not BOOKKEEPING.search(key) and (draw == 0 or NEVER_SEARCHED.fullmatch(key))
        },
        seed=str(arguments.get("seed", "")),
    )


def told_apart(outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
    """The runs, each in a place of its own, in a row whose runs have the same settings."""
    methods: dict[Row, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        methods[outcome.method].append(outcome)
    rows = [_by_hyperparameters(_without_crashes(runs)) for runs in methods.values()]
    return _by_seed(_by_arguments([outcome for runs in rows for outcome in runs]))


def _without_crashes(runs: Sequence[Outcome]) -> list[Outcome]:
    """A run that stopped before the others of its row is lacking, unless it was made again."""
    last = max(run.evaluations[-1].step for run in runs)
    finished = [run for run in runs if run.is_done or run.evaluations[-1].step == last]
    made = {(*_place(run), run.seed) for run in finished}
    crashed = [run for run in runs if (*_place(run), run.seed) not in made]
    return finished + [replace(run, evaluations=()) for run in crashed]


def _by_hyperparameters(runs: Sequence[Outcome]) -> list[Outcome]:
    """DomainBed's defaults have changed over the years, so a row's runs may have two networks."""
    values: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        for name, value in run.hyperparameters.items():
            values[name].add(value)
    varying = sorted(name for name in values if len(values[name]) > 1)
    return [_labelled(run, run.hyperparameters, varying) for run in runs]


def _by_seed(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The second seed of a trial becomes a trial after the last, and so on."""
    seeds: dict[object, set[str]] = defaultdict(set)
    for outcome in outcomes:
        seeds[_place(outcome)].add(outcome.seed)
    trials = 1 + max(outcome.trial for outcome in outcomes)
    return [
        replace(run, trial=run.trial + trials * sorted(seeds[_place(run)]).index(run.seed))
        for run in outcomes
    ]


def _place(run: Outcome) -> tuple[object, ...]:
    return run.method, run.held_out, run.trial, run.draw


def _labelled(run: Outcome, values: Mapping[str, str], names: Sequence[str]) -> Outcome:
    found = [f"{name}={values[name]}" for name in names if name in values]
    size = ", ".join(filter(None, [run.method.size, *found]))
    return replace(run, method=replace(run.method, size=size))


def _by_arguments(outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
    """The runs, with a row for each value of a fork's own arguments."""
    values: dict[str, set[str | None]] = {name: set() for o in outcomes for name in o.arguments}
    for name, found in values.items():
        found.update(outcome.arguments.get(name) for outcome in outcomes)
    varying = sorted(
        (name for name in values if len(values[name]) > 1), key=lambda n: len(values[n])
    )

    def places(names: Sequence[str]) -> int:
        return len({(*_place(o), o.seed, *map(o.arguments.get, names)) for o in outcomes})

    used = [name for name in varying if not BOOKKEEPING.search(name)]
    for name in varying:
        used += [name] if places([*used, name]) > places(used) else []
    return [_labelled(outcome, outcome.arguments, used) for outcome in outcomes]


def _rows(lines: list[str], file: Path) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            rows.append(json.loads(line))
        except ValueError:
            log.warning("Leaving out line %d of %s, which is cut off or damaged.", number, file)
    return rows


def _evaluation(row: dict[str, Any], domains: list[str], held_out: frozenset[str]) -> Evaluation:
    return Evaluation(
        step=row["step"],
        validation={name: row[f"env{i}_out_acc"] for i, name in enumerate(domains)},
        target={name: row[f"env{i}_in_acc"] for i, name in enumerate(domains) if name in held_out},
    )
