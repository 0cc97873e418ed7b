"""`table`: finding finished runs under some folders, and tabulating them."""

import gc
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.experiments.failures import unreadable
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.folder import PROGRESS, RunFolder
from mbdg_repro.experiments.store.progress import progress_in
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.system import PathLike
from mbdg_repro.experiments.tables import domainbed
from mbdg_repro.experiments.tables.accuracy import rows_among, tabulate, why_unscored
from mbdg_repro.experiments.tables.labels import rows_called
from mbdg_repro.experiments.tables.selection import (
    RULES,
    Experiment,
    Outcome,
    outcome_of,
    planned,
    rule_called,
)
from mbdg_repro.experiments.tables.tables import Table

log = logging.getLogger(__name__)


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
def table(
    folders: PathLike | Iterable[PathLike],
    selection: str | None = None,
    *,
    datasets: str | Sequence[str] = (),
    hold_out: str | Sequence[str] = (),
    rows: str | Sequence[str] = (),
    baseline: str | None = None,
) -> list[Table]:
    """The results of the finished runs under `folders`: a table for each dataset and profile.

    Args:
        folders: run stores, notebooks' folders under `figures`, or DomainBed's output folders.
        selection: the name of a rule. By default, every rule that makes a choice among the runs.
        datasets: the names of those to show. By default, all.
        hold_out: the domains to show. By default, all.
        rows: algorithms or labels to show, in this order. By default, all.
        baseline: the algorithm or label from which each row's paired difference is given.
    """
    rules = list(RULES.values()) if selection is None else [rule_called(selection)]
    datasets, hold_out, rows = (
        [x] if isinstance(x, str) else x for x in (datasets, hold_out, rows)
    )
    experiments, damaged = _experiments(folders, datasets)
    domains = [name for outcomes in experiments.values() for name in outcomes[0].domains]
    for name in hold_out:
        require_choice("domain", name, dict.fromkeys(domains))

    fitting = []
    objections = []
    for (experiment, outcomes), rule in product(experiments.items(), rules):
        objection = rule.objection(outcomes[0].domains)
        if not any(rule.reads(outcome.draw) for outcome in outcomes):
            objection = "no run has the default settings"
        if objection is None:
            fitting.append((experiment, rule, rows_among(outcomes, rule)))
        else:
            objections.append(f"{rule.name} does not fit {experiment.dataset}: {objection}.")
    known = [name for *_, own in fitting for row in own for name in (row.algorithm, row.label)]
    for name in rows if fitting else ():
        require_choice("row", name, dict.fromkeys(known))

    tables = []
    names = Counter((experiment.dataset, experiment.profile) for experiment in experiments)
    for experiment, rule, own in fitting:
        outcomes = experiments[experiment]
        targets = [name for name in outcomes[0].domains if name in hold_out]
        if (rows and not rows_called(rows, own)) or (hold_out and not targets):
            objections.append(f"{experiment.dataset} lacks those rows or domains.")
            continue
        result = tabulate(outcomes, rule, targets, rows, baseline, damaged)
        if names[experiment.dataset, experiment.profile] > 1:
            caption = f"{result.caption} Data: {experiment.fingerprint}."
            label = f"{result.label} {experiment.fingerprint}"
            result = replace(result, caption=caption, label=label)
        if selection or result.numbers["n"].any():
            tables.append(result)
    if not tables:
        unserved = "No run holds out one domain alone, so there is nothing to report."
        for run in (
            o
            for group in experiments.values()
            for o in group
            if o.evaluations and len(o.held_out) == 1
        ):
            lack = why_unscored(RULES["training-domain"], run)
            unserved = f"No rule can select a checkpoint: the runs lack {lack}. Try last-step."
        raise InputError(" ".join(objections) if selection or rows or hold_out else unserved)
    return tables


def _experiments(
    folders: PathLike | Iterable[PathLike], datasets: Sequence[str]
) -> tuple[dict[Experiment, Sequence[Outcome]], list[str]]:
    """The runs of each table, and the names of those whose files cannot be read."""
    found: dict[Experiment, list[Outcome]] = defaultdict(list)
    damaged: list[str] = []
    for folder in [folders] if isinstance(folders, str | os.PathLike) else folders:
        for outcome in read_outcomes(Path(folder).expanduser(), damaged):
            found[outcome.experiment].append(outcome)
    for name in datasets:
        require_choice("dataset", name, sorted({experiment.dataset for experiment in found}))
    experiments = {
        experiment: domainbed.told_apart(outcomes)
        if experiment.profile == domainbed.PROFILE
        else outcomes
        for experiment, outcomes in sorted(found.items())
        if not datasets or experiment.dataset in datasets
    }
    return experiments, damaged


def read_outcomes(folder: Path, damaged: list[str] | None = None) -> list[Outcome]:
    """The runs of a store, a notebook's records or DomainBed's output, with those that failed.

    Args:
        damaged: gains the name of each run or file that cannot be read.
    """
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    try:
        files = list(_record_files(folder))
    except OSError as error:
        raise unreadable(folder, error) from None
    outcomes: list[Outcome] = []
    unfinished = [progress_in(RunFolder(file.parent)) for file in files if file.name == PROGRESS]
    for file in (file for file in files if file.name != PROGRESS):
        try:
            outcomes += _read(file)
        except InputError:
            raise
        except (OSError, ValueError, TypeError) as error:
            reason = " ".join(str(getattr(error, "strerror", error)).split())[:200]
            log.warning("Leaving out %s, which cannot be read: %s.", file, reason.rstrip("."))
            if damaged is not None:
                damaged.append(file.name if file.parent.name == "records" else file.parent.name)
    tested = [outcome for outcome in outcomes if outcome.held_out]
    if not tested:
        raise InputError(
            f"{folder} holds no finished run with a held-out domain. Give MBDG_HOME, a notebook's "
            "folder under figures, or DomainBed's output folder."
        )
    return tested + _lacking([progress.spec for progress in unfinished if progress], tested)


def _lacking(specs: Sequence[RunSpec], finished: Sequence[Outcome]) -> list[Outcome]:
    """The classifiers that began and did not finish, and whose table has other runs."""
    if not specs:
        return []
    from mbdg_repro.core.methods import ALGORITHMS  # It loads torch.

    generators = {name for name, algorithm in ALGORITHMS.items() if not algorithm.classifies}
    domains = {outcome.experiment: outcome.domains for outcome in finished}
    titles = {outcome.method.algorithm: outcome.method.title for outcome in finished}
    lacking = []
    for spec in specs:
        experiment = Experiment(spec.dataset, spec.profile, spec.fingerprint)
        if spec.held_out and experiment in domains and spec.algorithm not in generators:
            lacking.append(planned(spec, domains[experiment], title=titles.get(spec.algorithm, "")))
    return lacking


def _record_files(folder: Path) -> Iterator[Path]:
    # A store's other folders hold datasets, with files by the hundred thousand.
    is_store = (folder / "runs").is_dir() and any(
        os.access(run / "record.json", os.F_OK) for run in (folder / "runs").iterdir()
    )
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
            has_begun = name == PROGRESS and "record.json" not in files
            is_a_list = name == domainbed.RESULTS or (kept and name.endswith(".jsonl"))
            if name == "record.json" or has_begun or is_a_list:
                yield Path(parent, name)


def _read(file: Path) -> list[Outcome]:
    if file.name == domainbed.RESULTS:
        return domainbed.read_runs(file)
    text = file.read_text(encoding="utf-8")
    parts = text.rstrip("\n").split("\n") if file.suffix == ".jsonl" else [text]
    records = [Record.parse(part, file) for part in parts]
    return [outcome_of(record) for record in records if record.evaluations]
