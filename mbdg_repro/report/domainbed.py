"""Reading the run folders that DomainBed's sweeps write."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from mbdg_repro.report.selection import Evaluation, Experiment, Method, Outcome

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
SETTINGS = {"steps": None, "hparams": None, "holdout_fraction": 0.2, "uda_holdout_fraction": 0}
"""The arguments that make runs differ in kind, with their defaults."""


def read_run(file: Path) -> Outcome:
    """Raises `ValueError`, `LookupError` or `TypeError` if `file` is not DomainBed's."""
    lines = [line for line in file.read_text(encoding="utf-8").splitlines() if line.strip()]
    # A restarted run appends its steps again. The later ones replace the earlier.
    steps = {row["step"]: row for row in _rows(lines, file)}
    if not steps:
        raise ValueError("it has no checkpoint")
    first = steps[min(steps)]
    arguments = first["args"]
    count = sum(bool(re.fullmatch(r"env\d+_out_acc", name)) for name in first)
    dataset, names = DATASETS.get(arguments["dataset"], (str(arguments["dataset"]), ""))
    domains = names.split() if len(names.split()) == count else [f"env{i}" for i in range(count)]
    held_out = frozenset(domains[index] for index in arguments["test_envs"])
    if not (file.parent / "done").exists():
        log.warning("%s is not marked done. Its last step may not be the final one.", file.parent)

    changed = [
        f"{n}={arguments[n]}" for n, usual in SETTINGS.items() if arguments.get(n, usual) != usual
    ]
    algorithm = str(arguments["algorithm"])
    return Outcome(
        run=file.parent.name,
        experiment=Experiment(dataset, PROFILE),
        method=Method(algorithm.lower().replace("_", "-"), algorithm, ", ".join(changed)),
        domains=tuple(domains),
        held_out=held_out,
        trial=int(arguments["trial_seed"]),
        draw=int(arguments["hparams_seed"]),
        evaluations=[_evaluation(steps[step], domains, held_out) for step in sorted(steps)],
    )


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
