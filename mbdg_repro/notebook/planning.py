"""`reproduce --dry-run`: what the notebooks would train, and what that would cost."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.catalog import PUBLISHED, download_command
from mbdg_repro.experiments.datasets.outlines import Outline
from mbdg_repro.experiments.devices import USABLE_SHARE, Card
from mbdg_repro.experiments.sweeps.estimate import Cost, Estimator
from mbdg_repro.experiments.sweeps.jobs import unfinished
from mbdg_repro.experiments.system import bundled
from mbdg_repro.experiments.tables.tables import MISSING, Table
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.grids import Request
from mbdg_repro.notebook.parameters import declared_parameters

PLAN = "plan"
"""The tag of the cells that lead up to a notebook's runs. Nothing else is run to plan it."""
GIGABYTE = 1e9
MEMORY = "peak memory (GB)"


@dataclass(frozen=True)
class Plan:
    notebook: str
    requests: Sequence[Request]
    costs: Mapping[str, Cost]
    """Of each run that it would have to make, by name."""
    problem: str = ""
    """Why its cost is unknown."""

    @property
    def seconds(self) -> float:
        return sum(cost.seconds for cost in self.costs.values())

    @property
    def runs(self) -> set[str]:
        specs = [spec for request in self.requests for spec in request.specs]
        return {run.key for spec in specs for run in (spec, *spec.prerequisites)}

    @property
    def has_other_data(self) -> bool:
        """Whether its data is not that of the project's records, as a sample of PACS is not."""
        recorded = _recorded_data()
        complete = set(PUBLISHED) - {name for name, _ in recorded}
        return any(
            request.data.name not in complete
            and (request.data.name, request.data.fingerprint) not in recorded
            for request in self.requests
        )

    @property
    def missing_data(self) -> list[str]:
        return list(
            dict.fromkeys(r.data.name for r in self.requests if isinstance(r.data, Outline))
        )


@cache
def _recorded_data() -> set[tuple[str, str]]:
    folders = map(ResultsFolder, bundled("figures").glob("*/"))
    specs = [record.spec for folder in folders for record in folder.all_runs()]
    return {(spec.dataset, spec.fingerprint) for spec in specs}


def requests_of(notebook: Path, values: Mapping[str, Any]) -> list[Request]:
    """In this process, since a kernel for each notebook would take minutes to start."""
    variables: dict[str, Any] = declared_parameters(notebook) | dict(values) | {"dry_run": True}
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    sources = [
        "".join(cell["source"]) for cell in cells if PLAN in cell["metadata"].get("tags", [])
    ]
    with suppress(SystemExit), redirect_stdout(io.StringIO()):
        exec(compile("\n".join(sources), notebook.name, "exec"), variables)
    return variables["study"].requests


def plan_of(notebook: Path, values: Mapping[str, Any], estimator: Estimator) -> Plan:
    try:
        requests = requests_of(notebook, values)
    except InputError as error:
        raise InputError(f"{notebook.stem}: {error}") from None
    costs: dict[str, Cost] = {}
    for request in requests:
        try:
            costs |= estimator.costs(unfinished(request.unknown), request.data)
        except InputError as error:  # A backbone's description comes from the Hub.
            return Plan(notebook.stem, requests, {}, str(error))
    return Plan(notebook.stem, requests, costs)


def summary_of(plans: Sequence[Plan], profile: str, estimator: Estimator) -> Table:
    """In the order of `plans`. A run that notebooks share counts for the first of them."""
    rows = []
    counted: set[str] = set()
    for plan in plans:
        new = [cost for run, cost in plan.costs.items() if run not in counted]
        counted |= set(plan.costs)
        row: dict[str, Any] = {"notebook": plan.notebook, "runs": len(plan.runs)}
        row["to make"] = len(new)
        row["hours"] = sum(cost.seconds for cost in new) / 3600
        row["disk (GB)"] = sum(cost.bytes for cost in new) / GIGABYTE
        row[MEMORY] = max((cost.peak_bytes for cost in plan.costs.values()), default=0) / GIGABYTE
        rows.append(row)
    card = estimator.pace.card
    amounts = ["hours", *([MEMORY] if card else []), "disk (GB)"]
    numbers = pd.DataFrame(rows, columns=["notebook", "runs", "to make", *amounts])
    cells = numbers.set_index("notebook")
    cells = cells.astype(str).assign(**cells[amounts].map("{:,.2f}".format))
    cells["lacks"] = [", ".join(plan.missing_data) or MISSING for plan in plans]
    caption = f"Nothing was trained. The {profile} profile, in the order in which it is run."
    notes = [
        f"In all: {numbers['to make'].sum():,} runs to make, in about "
        f"{numbers['hours'].sum():,.1f} hours at {estimator.pace}.",
        f"They will take {numbers['disk (GB)'].sum():,.1f} GB under MBDG_HOME, and decoded images "
        f"up to {_cache_bytes(plans) / GIGABYTE:,.1f} GB more.",
        *(_about_memory(numbers, card) if card else []),
        *(f"{plan.notebook} is not counted: {plan.problem}" for plan in plans if plan.problem),
        *_downloads(plans),
    ]
    return Table(cells, numbers, caption, notes)


def _about_memory(numbers: pd.DataFrame, card: Card) -> list[str]:
    notes = [
        f"The card has {card.free_bytes / GIGABYTE:.3g} GB free. A step that would hold over "
        f"{card.room / GIGABYTE:.3g} GB is split into smaller passes, and the hours include that."
    ]
    for notebook, peak in numbers[["notebook", MEMORY]].itertuples(index=False):
        if peak * GIGABYTE > card.room:
            notes.append(f"{notebook} has a run that needs a card of {peak / USABLE_SHARE:.3g} GB.")
    return notes


def _cache_bytes(plans: Sequence[Plan]) -> int:
    """Image files are decoded once for each size. Two protocols of one folder share that."""
    arrays = set()
    for request in (request for plan in plans for request in plan.requests):
        for pixels in {run.pixels for spec in request.specs for run in (spec, *spec.prerequisites)}:
            arrays.add(request.data.decoded_bytes(pixels))
    return sum(arrays)


def _downloads(plans: Sequence[Plan]) -> list[str]:
    missing = [name for plan in plans for name in plan.missing_data]
    commands = dict.fromkeys(map(download_command, missing))
    return ["To get the data that is lacking:", *(f"  {c}" for c in commands)] if commands else []
