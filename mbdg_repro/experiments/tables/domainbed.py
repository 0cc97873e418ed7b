"""Reading the run folders that DomainBed's sweeps write.

Runs that share one results.jsonl are told apart by their arguments. A fork's own arguments give a
row for each value, except those like job_id. A fork that changes the file's form, as SWAD does, is
reported and left out.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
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
    if not (file.parent / "done").exists():
        log.warning("%s is not marked done. Its last step may not be the final one.", file.parent)
    return found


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
    return Outcome(
        run=name,
        experiment=Experiment(dataset, PROFILE),
        method=Row(algorithm.lower().replace("_", "-"), algorithm, size=", ".join(changed)),
        domains=tuple(domains),
        held_out=held_out,
        trial=int(arguments["trial_seed"]),
        draw=int(arguments["hparams_seed"]),
        evaluations=[_evaluation(steps[step], domains, held_out) for step in sorted(steps)],
        arguments={
            key: str(value)
            for key, value in arguments.items()
            if key not in (*IDENTITY, *SETTINGS, *UNIMPORTANT)
        },
    )


def told_apart(outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
    """With a row for each value of a fork's own arguments."""
    values: dict[str, set[str | None]] = {name: set() for o in outcomes for name in o.arguments}
    for name, found in values.items():
        found.update(outcome.arguments.get(name) for outcome in outcomes)
    varying = sorted(
        (name for name in values if len(values[name]) > 1), key=lambda n: len(values[n])
    )

    def places(names: Sequence[str]) -> int:
        return len(
            {
                (o.method, o.held_out, o.trial, o.draw, *map(o.arguments.get, names))
                for o in outcomes
            }
        )

    used = [name for name in varying if not BOOKKEEPING.search(name)]
    for name in varying:
        used += [name] if places([*used, name]) > places(used) else []

    def labelled(outcome: Outcome) -> Outcome:
        found = [f"{name}={outcome.arguments[name]}" for name in used if name in outcome.arguments]
        size = ", ".join(filter(None, [outcome.method.size, *found]))
        return replace(outcome, method=replace(outcome.method, size=size))

    return list(map(labelled, outcomes)) if used else outcomes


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
