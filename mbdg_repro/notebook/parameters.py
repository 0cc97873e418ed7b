"""The project's notebooks, and checking their parameters, which papermill does not do."""

import ast
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from IPython.core.getipython import get_ipython
from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, PositiveInt

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.settings import Settings, validate
from mbdg_repro.experiments.assignments import parse_pairs
from mbdg_repro.experiments.system import bundled
from mbdg_repro.notebook.saving import PINNED

INJECTED = "# Parameters\n"
"""How the cell that papermill inserts begins."""
SMOKE_RUNS = "mbdg_repro_runs"
"""In a notebook's metadata. `make notebooks` writes it."""
RETRAIN = "MBDG_RETRAIN"
"""Set for the kernels of `reproduce --retrain`, which take no result from the records."""
FAILED = "mbdg_repro_failed"
"""In the metadata of the table of runs that failed. A batch that meets one has failed."""
FOLDED = "mbdg_repro_yours"
"""In the metadata of the table of a smoke check, which a batch does not print."""


Name = Annotated[str, BeforeValidator(str)]
"""papermill turns the domain 75 into a number."""


class Parameters(Settings):
    """Every parameter that a notebook may declare. A name means the same in all of them."""

    profile: Literal["smoke", "laptop", "foundation", "finetune", "scratch", "gpu", "paper"]
    device: str = "auto"
    output: str = ""
    dataset: str = ""
    held_out: Name = ""
    trial: NonNegativeInt = 0
    trials: NonNegativeInt = 0
    draws: NonNegativeInt = 0
    """For both, 0 leaves the number to the notebook and the profile."""
    executor: Literal["local", "slurm"] = "local"
    slurm: str = ""
    """Options of sbatch, such as "partition=gpu gpus=1"."""
    dry_run: bool = False
    """Print what the missing runs will cost, and stop."""
    steps: PositiveInt | None = None
    margin: NonNegativeFloat | None = None
    dual_step: NonNegativeFloat | Literal["auto"] | None = None
    """For these three, None leaves the value to the notebook and the profile."""
    settings: str = ""
    """Any others, such as "learning_rate=0.01 width=32". Each run takes those that it has."""

    @property
    def run_settings(self) -> dict[str, Any]:
        named = self.model_dump(include={"steps", "margin", "dual_step"}, exclude_none=True)
        return parse_pairs("settings", shlex.split(self.settings)) | named


def read_parameters(values: Mapping[str, Any]) -> Parameters:
    """papermill only warns of a name that the notebook lacks, and then trains with the default.

    So its inserted cell is looked up in the kernel's history, and such a name is refused. A line
    that a reader adds to the notebook's own parameters counts as one of its `settings`.
    """
    for name in ("dataset", "output"):
        if isinstance(values.get(name), int | float):
            raise InputError(
                f"{name}={values[name]} is a number. Give it as text: in quotes, or with "
                "papermill's -r in place of -p."
            )
    variables = _kernels_variables()
    for cell in variables.get("In", []):
        if cell.startswith(INJECTED):
            for name in _assigned_names(cell):
                require_choice("notebook parameter", name, values)
    cells = [cell for cell in variables.get("In", []) if not cell.startswith(INJECTED)]
    own = [cell for cell in cells if {"profile", "device", *values} <= set(_assigned_names(cell))]
    added = [name for cell in own[-1:] for name in _assigned_names(cell) if name not in values]
    if not added:
        return validate(Parameters, values)
    if "settings" not in values:
        raise InputError(f"This notebook trains nothing, so {added[0]} has no effect. Remove it.")
    pairs = [f"{name}={variables[name]}" for name in added if variables.get(name) is not None]
    settings = f"{values['settings']} {shlex.join(pairs)}".strip()
    return validate(Parameters, {**values, "settings": settings})


def as_typed(number: float, names: Sequence[str]) -> str:
    """The one of `names` that papermill's -p turns into `number`, or else that number as text."""
    fitting = [name for name in names if _as_number(name) == repr(number)]
    if len(fitting) > 1:
        raise InputError(
            f"held_out={number} may be {' or '.join(fitting)}. Give it as text: in quotes, or with "
            "papermill's -r in place of -p."
        )
    return fitting[0] if fitting else str(number)


def _as_number(text: str) -> str | None:
    for kind in (int, float):
        with suppress(ValueError):
            return repr(kind(text))
    return None


def require_unchanged(values: Mapping[str, Any]) -> None:
    """A reader may run the cell of parameters again, and skip the one that hands them over."""
    variables = _kernels_variables()
    for name, value in values.items():
        if variables.get(name, value) != value:
            raise InputError(
                f"{name} has changed. Run the cell under the parameters again, and then this one."
            )


def _kernels_variables() -> Mapping[str, Any]:
    return getattr(get_ipython(), "user_ns", {})


def _assigned_names(source: str) -> list[str]:
    """What a cell's own statements assign to. A misspelling such as `hold-out` counts."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return re.findall(r"(?m)^(\w[\w.-]*) = ", source)
    assignments = [statement for statement in statements if isinstance(statement, ast.Assign)]
    return [t.id for each in assignments for t in each.targets if isinstance(t, ast.Name)]


def find_notebooks(names: Sequence[str]) -> list[Path]:
    """The notebooks of names such as 00_quickstart, 00 or quickstart. No names gives all."""
    known = {path.stem: path for path in sorted(bundled("notebooks").glob("[0-9]*.ipynb"))}
    short = {part: stem for stem in known for part in stem.split("_", 1)}
    stems = [short.get(Path(name).stem, Path(name).stem) for name in names]
    for stem in stems:
        require_choice("notebook", stem, known)
    return [known[stem] for stem in stems or known]


def declared_parameters(notebook: Path) -> dict[str, Any]:
    """The names in the notebook's `parameters` cell, with their defaults."""
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    (cell,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", []))
    statements = ast.parse("".join(cell["source"])).body
    assignments = [statement for statement in statements if isinstance(statement, ast.Assign)]
    return {ast.unparse(line.targets[0]): ast.literal_eval(line.value) for line in assignments}


def recorded_parameters(notebook: Path) -> dict[str, Any]:
    pinned = json.loads(notebook.read_text(encoding="utf-8"))["metadata"].get(PINNED, {})
    return declared_parameters(notebook) | pinned


def smoke_runs(notebook: Path) -> list[str] | None:
    """The names of the runs that it makes unedited. They are unknown while it is being saved."""
    return json.loads(notebook.read_text(encoding="utf-8"))["metadata"].get(SMOKE_RUNS)
