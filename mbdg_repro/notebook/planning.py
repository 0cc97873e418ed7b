"""`reproduce --dry-run`: what the notebooks would train, and what that would cost."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.datasets.catalog import PUBLISHED, download_command
from mbdg_repro.experiments.datasets.outlines import Outline
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.sweeps.estimate import Estimator
from mbdg_repro.experiments.sweeps.jobs import unfinished
from mbdg_repro.experiments.system import bundled
from mbdg_repro.experiments.tables.tables import MISSING, Table
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.grids import Request
from mbdg_repro.notebook.parameters import declared_parameters

PLAN = "plan"
"""The tag of the cells that lead up to a notebook's runs. Nothing else is run to plan it."""
GIGABYTE = 1e9
MEMORY = "memory (GB)"


@dataclass(frozen=True)
class Plan:
    notebook: str
    requests: Sequence[Request]

    @property
    def missing(self) -> list[tuple[RunSpec, Benchmark]]:
        """The runs that it would have to make."""
        return [(run, each.data) for each in self.requests for run in unfinished(each.unknown)]

    @property
    def size(self) -> int:
        """The pixels that it would train on, by which a batch orders its notebooks."""
        return sum(run.steps * run.batch_size * run.pixels**2 for run, _ in self.missing)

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
    """The runs that a notebook asks for. Its cells run here, since kernels are slow to start."""
    variables: dict[str, Any] = declared_parameters(notebook) | dict(values) | {"dry_run": True}
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    sources = [
        "".join(cell["source"]) for cell in cells if PLAN in cell["metadata"].get("tags", [])
    ]
    with suppress(SystemExit), redirect_stdout(io.StringIO()):
        exec(compile("\n".join(sources), notebook.name, "exec"), variables)
    return variables["study"].requests


def plan_of(notebook: Path, values: Mapping[str, Any]) -> Plan:
    try:
        return Plan(notebook.stem, requests_of(notebook, values))
    except InputError as error:
        raise InputError(f"{notebook.stem}: {error}") from None


def summary_of(
    plans: Sequence[Plan], profile: str, estimator: Estimator, gigabytes: float | None
) -> Table:
    """A row for each of `plans`. A run that notebooks share counts for the first of them."""
    rows = []
    problems = []
    counted: set[str] = set()
    for plan in plans:
        try:
            costs = {run.key: estimator.cost(run, data) for run, data in plan.missing}
        except InputError as error:  # A backbone's description comes from the Hub.
            problems.append(f"{plan.notebook} is not counted: {error}")
            costs = {}
        new = [cost for run, cost in costs.items() if run not in counted]
        counted |= set(costs)
        row: dict[str, Any] = {"notebook": plan.notebook, "runs": len(plan.runs)}
        row["to make"] = len(new)
        row["hours"] = sum(cost.seconds for cost in new) / 3600
        row[MEMORY] = max((cost.memory_bytes for cost in costs.values()), default=0) / GIGABYTE
        row["disk (GB)"] = sum(cost.disk_bytes for cost in new) / GIGABYTE
        rows.append(row)
    amounts = ["hours", MEMORY, "disk (GB)"]
    numbers = pd.DataFrame(rows, columns=["notebook", "runs", "to make", *amounts])
    cells = numbers.set_index("notebook")
    cells = cells.astype(str).assign(**cells[amounts].map("{:,.2f}".format))
    cells["lacks"] = [", ".join(plan.missing_data) or MISSING for plan in plans]
    caption = f"Nothing was trained. The {profile} profile, in the order in which it is run."
    notes = [
        f"In all: {numbers['to make'].sum():,} runs to make, in about "
        f"{numbers['hours'].sum():,.1f} hours at {estimator.pace}. Their weights will take "
        f"{numbers['disk (GB)'].sum():,.1f} GB under MBDG_HOME.",
        "These figures are rough. The memory is that of a whole step in float32.",
    ]
    too_large = numbers["notebook"][numbers[MEMORY] > (gigabytes or math.inf)]
    if len(too_large):
        notes.append(
            f"Some steps of {', '.join(too_large)} may not fit {gigabytes:g} GB. A step that runs "
            "out of memory is split into smaller passes, which adds about a third to its time."
        )
    missing = [name for plan in plans for name in plan.missing_data]
    commands = [f"  {command}" for command in dict.fromkeys(map(download_command, missing))]
    downloads = ["To get the data that is lacking:", *commands] if commands else []
    return Table(cells, numbers, caption, [*notes, *problems, *downloads])
