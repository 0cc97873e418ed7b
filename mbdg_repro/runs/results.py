"""Finished runs as the rows of a table: their labels, and finding them under a folder."""

import gc
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.report import domainbed
from mbdg_repro.report.results import tabulate, why_unscored
from mbdg_repro.report.selection import RULES, Evaluation, Experiment, Method, Outcome
from mbdg_repro.report.tables import Table
from mbdg_repro.runs.record import Record
from mbdg_repro.spec import WITHOUT_ADDITIONS, RunSpec
from mbdg_repro.system import PathLike

log = logging.getLogger(__name__)


IN_THE_LABEL = (
    "transformation",
    "constraint",
    "reading",
    "pretrained",
    "extrapolation",
    "keep_detail",
)
"""The settings that `label` puts into words."""


def title_of(algorithm: str) -> str:
    from mbdg_repro.algorithms import ALGORITHMS  # It loads torch, which new records spare a table.

    return ALGORITHMS[algorithm].title if algorithm in ALGORITHMS else algorithm


def has_our_additions(spec: RunSpec) -> bool:
    """Whether it is a DDG with anything turned on that is not in the paper."""
    given = spec.hyperparameters
    return "reading" in given and any(given.get(n, v) != v for n, v in WITHOUT_ADDITIONS.items())


def label(spec: RunSpec, title: str = "") -> str:
    """The name of a run's row in a table, and of its line in a plot."""
    given, notes = spec.hyperparameters, []
    if spec.transformation is not None:
        name = spec.transformation.split(":")[0]
        notes.append("known G: prior knowledge" if spec.uses_prior_knowledge else f"{name} G")
    if given.get("constraint") == "per-domain":
        notes.append("per-domain")
    if given.get("reading") == "printed":
        notes.append("as printed")
    if has_our_additions(spec):
        notes.append("with our additions")
    elif given.get("reading") == "partner":
        notes.append("partner reading")
    if "reading" in given and spec.stored_features:
        notes.append("decoding features")
    if given.get("pretrained"):
        notes.append("frozen generator")
    if (stretch := given.get("extrapolation", 1)) != 1:
        notes.append(f"swaps ×{stretch}")
    if given.get("keep_detail"):
        notes.append("detail kept")
    title = title or title_of(spec.algorithm)
    return f"{title} ({', '.join(notes)})" if notes else title


def outcome_of(record: Record) -> Outcome:
    domains = record.domains or sorted({*record.evaluations[-1].validation, *record.spec.held_out})
    started = record.environments[0].started
    return planned(record.spec, domains, record.evaluations, started, record.title)


def planned(
    spec: RunSpec,
    domains: Sequence[str],
    evaluations: Sequence[Evaluation] = (),
    started: str = "",
    title: str = "",
) -> Outcome:
    """The outcome of a run, which may be unfinished."""
    ours, said = has_our_additions(spec), {*IN_THE_LABEL, "validate_under"}
    if "reading" in spec.hyperparameters and not ours:
        said |= set(WITHOUT_ADDITIONS)
    changed = {name: value for name, value in spec.changed.items() if name not in said}
    of_validation = [name for name in changed if name.startswith("generator.")]
    under = [f"{name}={changed.pop(name)}" for name in of_validation if spec.generator is None]
    settings = [f"{name}={value}" for name, value in changed.items()]
    if ":" in (spec.transformation or ""):
        settings.append(f"transformation={spec.transformation}")
    size = f"{spec.backbone}, {spec.pixels} pixels, {spec.steps} steps, revision {spec.revision}"
    method = Method(
        spec.algorithm,
        ", ".join([label(spec, title), *settings]),
        ", ".join([size, *(f"{kind} code {digest}" for kind, digest in spec.code.items())]),
        spec.transformation in (None, "learned") and not (ours or spec.stored_features),
    )
    prior = ": prior knowledge" if spec.validate_under == "known" else ""
    return Outcome(
        spec.key,
        Experiment(spec.dataset, spec.profile, spec.fingerprint),
        method,
        tuple(domains),
        frozenset(spec.held_out),
        spec.trial,
        spec.draw,
        evaluations,
        spec.validate_under and ", ".join([f"{spec.validate_under} G{prior}", *under]),
        started,
        spec.select_by == "balanced_accuracy",
    )


def chosen_step(
    spec: RunSpec, domains: Sequence[str], evaluations: Sequence[Evaluation], rule: str
) -> int | None:
    """The step that a rule takes from one run's own scores, if the run has them."""
    scored = RULES[rule].candidates(planned(spec, domains, evaluations), {})
    best = max(scored, key=lambda each: (each[0], -each[1].step), default=None)
    return None if best is None else best[1].step


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Records form no cycles, and searching millions of new objects for some doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_cycle_collection()
def table(folders: PathLike | Iterable[PathLike], selection: str | None = None) -> list[Table]:
    """The results of the finished runs under `folders`: a table for each dataset and profile.

    Args:
        folders: run stores, notebooks' folders under `figures`, or DomainBed's output folders.
        selection: the name of a rule. By default, every rule that the runs allow.
    """
    if selection is not None:
        require_choice("selection rule", selection, RULES)
    experiments: dict[Experiment, list[Outcome]] = defaultdict(list)
    for folder in [folders] if isinstance(folders, str | os.PathLike) else folders:
        for outcome in read_outcomes(Path(folder).expanduser()):
            experiments[outcome.experiment].append(outcome)

    tables, objections = [], []
    names = Counter((each.dataset, each.profile) for each in experiments)
    for experiment, given in sorted(experiments.items()):
        outcomes = domainbed.told_apart(given)
        for rule in [RULES[selection]] if selection else RULES.values():
            if (objection := rule.objection(outcomes[0].domains)) is not None:
                objections.append(f"{rule.name} does not fit {experiment.dataset}: {objection}.")
                continue
            result = tabulate(outcomes, rule)
            if names[experiment.dataset, experiment.profile] > 1:
                caption = f"{result.caption} Data: {experiment.fingerprint}."
                result = replace(result, caption=caption)
            if selection or result.numbers["n"].any():
                tables.append(result)
    if not tables:
        unserved = "No run holds out one domain alone, so there is nothing to report."
        for run in (o for each in experiments.values() for o in each if len(o.held_out) == 1):
            lack = why_unscored(RULES["training-domain"], run)
            unserved = f"No rule can select a checkpoint: the runs lack {lack}."
        raise InputError(" ".join(objections) if selection else unserved)
    return tables


def read_outcomes(folder: Path) -> list[Outcome]:
    """Of a run store, a notebook's records or DomainBed's output. Damaged files are reported."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    outcomes: list[Outcome] = []
    for file in _record_files(folder):
        try:
            outcomes += _read(file)
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError) as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            log.warning("Leaving out %s, which cannot be read (%s).", file, reason)
    if not (tested := [outcome for outcome in outcomes if outcome.held_out]):
        raise InputError(
            f"{folder} holds no finished run with a held-out domain. Give MBDG_HOME, a notebook's "
            "folder under figures, or DomainBed's output folder."
        )
    return tested


def _record_files(folder: Path) -> Iterator[Path]:
    # A store's other folders hold datasets, with files by the hundred thousand.
    is_store = (folder / "runs").is_dir() and any(folder.glob("runs/*/record.json"))
    visited = set()
    for parent, folders, files in os.walk(
        folder / "runs" if is_store else folder, followlinks=True
    ):
        place = os.stat(parent)  # noqa: PTH116  (a Path for each of 10,000 folders is slow)
        if (place.st_dev, place.st_ino) in visited:
            folders.clear()
            continue
        visited.add((place.st_dev, place.st_ino))
        folders.sort()
        kept = parent.endswith("records")
        for name in sorted(files):
            if name in ("record.json", domainbed.RESULTS) or (kept and name.endswith(".jsonl")):
                yield Path(parent, name)


def _read(file: Path) -> list[Outcome]:
    if file.name == domainbed.RESULTS:
        return domainbed.read_runs(file)
    text = file.read_text(encoding="utf-8")
    parts = text.rstrip("\n").split("\n") if file.suffix == ".jsonl" else [text]
    records = [Record.parse(part, file) for part in parts]
    return [outcome_of(record) for record in records if record.evaluations]
