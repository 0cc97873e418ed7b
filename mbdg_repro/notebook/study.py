"""A notebook's link to its parameters, to the run store and to its results."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import nbformat
import pandas as pd
import torch
from IPython.core.getipython import get_ipython
from IPython.display import display
from torch import Tensor

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.runs.settings import OF_GENERATOR, setting_names
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.system import committed_figures, default_figures, staging_folder
from mbdg_repro.experiments.tables.labels import label
from mbdg_repro.experiments.tables.tables import counted
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.frames import last_steps
from mbdg_repro.notebook.parameters import (
    FOLDED,
    RETRAIN,
    Parameters,
    as_typed,
    find_notebooks,
    read_parameters,
    recorded_parameters,
    smoke_runs,
)
from mbdg_repro.notebook.plots import use_theme
from mbdg_repro.notebook.results import RECORDED, YOURS, Page, Recorded, Yours
from mbdg_repro.notebook.runner import Runner

SAME_RESULTS = ("profile", "device", "output", "executor", "slurm", "dry_run")
"""The parameters that leave the experiment as it is."""
TOO_SHORT = 'At the smoke profile a run is too short to learn. To compare, set profile = "laptop".'
NO_WINDOW = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")
NOT_SAVED = "At the smoke profile, figures are shown and not saved. To save them, set `output`."


class Study(Runner, Page):
    """Created in the cell after `parameters`, whose values it is given and checks.

    It trains, and the `keep_*` methods put what was trained into `yours`. `recorded` has the
    project's results. The notebook chooses between the two. A figure that needs neither goes
    through the study's own `show`.

    Args:
        varies: settings that the notebook's rows differ in, so that the reader cannot fix them.
        runs_of: the notebook that records this one's runs, if another does.
    """

    def __init__(
        self,
        name: str,
        *,
        varies: Collection[str] = (),
        runs_of: str = "",
        **values: Any,
    ) -> None:
        (notebook,) = find_notebooks([name])
        parameters = read_parameters(values)
        _require_settings(parameters, varies)
        usual = Parameters.model_validate(recorded_parameters(notebook))
        left_open = {
            key: getattr(usual, key) for key in ("dataset", "held_out") if values.get(key) == ""
        }
        parameters = parameters.model_copy(update=left_open)
        experiment = parameters.model_dump(include=set(values) - set(SAME_RESULTS))
        changed = {key: value for key, value in experiment.items() if value != getattr(usual, key)}
        if parameters.settings != values.get("settings", ""):
            changed["settings"] = parameters.settings
        Runner.__init__(self, parameters, values, changed)

        output = parameters.output
        root = Path(output).expanduser() if output else default_figures(parameters.profile)
        heading = _heading_of(notebook)
        folder = ResultsFolder(root / name / _subfolder(changed), heading) if root else None
        into_figures = root == committed_figures()
        becomes_the_record = into_figures and not changed and not self.is_smoke
        destination = ResultsFolder(staging_folder(name), heading) if becomes_the_record else folder
        destination = None if parameters.dry_run else destination
        Page.__init__(self, destination)
        self._records_to = None if self.is_smoke else destination
        self._earlier = None if self.is_smoke or os.environ.get(RETRAIN) else folder
        if root and self._earlier:
            self.reuse([*map(ResultsFolder, sorted(root.glob("*/"))), self._earlier])

        self._usual_runs = smoke_runs(notebook)
        self.recorded = Recorded(name, destination)
        self._recorded_runs = self.recorded.of_notebook(runs_of or name)
        self.yours = Yours(
            root or self.recorded.root,
            None if into_figures and self.is_smoke else destination,
            RECORDED if becomes_the_record else YOURS,
            self.recorded.folder,
        )
        self.yours.failures = self.failures
        if root is None and not parameters.dry_run and get_ipython() is not None:
            print(NOT_SAVED)
        _show_figures_inline()
        use_theme()

    def domain(self, data: Benchmark, name: str) -> str:
        """The domain of that name. papermill's number 1 may have been typed as the domain 01."""
        given = self._values.get("held_out")
        if isinstance(given, int | float) and str(given) == str(name):
            name = as_typed(given, data.domains)
        return super().domain(data, name)

    def is_only_a_check(self, runs: Sequence[Run | Record] = ()) -> bool:
        """Whether these are the notebook's own smoke runs, with no parameter or setting changed.

        Such runs are too short to learn, so a notebook then goes on with the recorded ones.
        """
        names = {record.spec.key for record in _records(runs)}
        is_unedited = self._usual_runs is None or names <= set(self._usual_runs)
        return self.is_smoke and is_unedited and not (self.changed or self.failures)

    def keep_runs(self, name: str, runs: Sequence[Run | Record]) -> None:
        records = _records(runs)
        self.yours.kept["runs", name] = records
        if self._records_to is not None:
            self._records_to.write_runs(name, records)
        self.show_yours(records, name)

    def keep_frame(self, name: str, frame: pd.DataFrame) -> None:
        if self._records_to is not None:
            self._records_to.write_frame(name, frame)
            frame = self._records_to.read_frame(name)  # Rounded, as it will be when it is redrawn.
        self.yours.kept["frame", name] = frame.reset_index(drop=True)

    def keep_images(self, name: str, **images: Tensor) -> None:
        """Tensors in [0, 1], kept as 8-bit arrays."""
        arrays = {key: (255 * value).round().byte().cpu().numpy() for key, value in images.items()}
        self.yours.kept["images", name] = arrays
        if self._records_to is not None:
            self._records_to.write_images(name, arrays)

    def measure(
        self,
        name: str,
        specs: Sequence[RunSpec],
        data: Benchmark,
        function: Callable[[list[Run]], pd.DataFrame],
    ) -> None:
        """`keep_frame` of `function`, whose rows name their "run". Earlier rows are reused."""
        order = {spec.key: place for place, spec in enumerate(specs)}
        earlier = self._earlier.frame_if_any(name) if self._earlier else pd.DataFrame()
        parts = [earlier[earlier["run"].isin(order)]] if len(earlier) else []
        missing = [spec for spec in specs if spec.key not in set(earlier.get("run", []))]
        if missing:
            self.make(missing, data)
            made = [spec for spec in missing if spec.key not in self.failures]
            parts.append(function(self.train(made, data)))
        frame = pd.concat(parts).sort_values("run", key=lambda runs: runs.map(order), kind="stable")
        if {"algorithm", "label"} <= set(frame):  # An earlier row has the label of its day.
            frame["label"] = frame["run"].map({spec.key: label(spec) for spec in specs})
        self.keep_frame(name, frame)

    def draw(
        self,
        name: str,
        specs: Sequence[RunSpec],
        data: Benchmark,
        function: Callable[[Run], Tensor],
    ) -> None:
        """`keep_images` of `function`, under each run's name. Earlier images are reused."""
        earlier = self._earlier.images_if_any(name) if self._earlier else {}
        images = {key: torch.from_numpy(array) / 255 for key, array in earlier.items()}
        missing = [spec for spec in specs if spec.key not in images]
        for run in self.train(missing, data):
            images[run.record.spec.key] = function(run)
        self.keep_images(name, **{spec.key: images[spec.key] for spec in specs})

    def show_yours(self, records: Sequence[Record], name: str = "classifiers") -> None:
        """Show the runs' last step beside the recorded runs'. A mere check is folded away."""
        if not records or self.yours.is_recorded:
            return
        if self.is_only_a_check(records):
            table = last_steps(records, "Smoke")
            title = f"A check of the code in {counted(len(records), 'run')}, too short to learn."
            html = f"<details><summary>{title}</summary>{table._repr_html_()}</details>"
            display(
                {"text/html": html, "text/plain": repr(table)}, raw=True, metadata={FOLDED: True}
            )
            return
        yours = last_steps(records, YOURS)
        if self.is_smoke:
            yours = replace(yours, notes=[TOO_SHORT])
        algorithms = {record.spec.algorithm for record in records}
        recorded = [
            r for r in self._recorded_runs.runs_if_any(name) if r.spec.algorithm in algorithms
        ]
        display(yours)
        if recorded:
            display(last_steps(recorded, RECORDED))


def _heading_of(notebook: Path) -> str:
    title = nbformat.read(notebook, 4).cells[0].source.splitlines()[0]
    return (
        f"{title}\n\nThis table is from [{notebook.stem}](../../notebooks/{notebook.name}), and "
        "[terms.md](../../docs/terms.md) defines its words.\n\n"
    )


def _show_figures_inline() -> None:
    """A server may set MPLBACKEND=Agg, under which a kernel would show no figure."""
    shell = get_ipython()
    if hasattr(shell, "kernel") and matplotlib.get_backend().lower() in NO_WINDOW:
        shell.run_line_magic("matplotlib", "inline")  # type: ignore[union-attr]


def _records(runs: Sequence[Run | Record]) -> list[Record]:
    return [run.record if isinstance(run, Run) else run for run in runs]


def _require_settings(parameters: Parameters, varies: Collection[str]) -> None:
    choices = {name for algorithm in ALGORITHMS.values() for name in setting_names(algorithm, True)}
    for name in parameters.run_settings:
        require_choice("setting", name.removeprefix(OF_GENERATOR), sorted(choices))
        if name in varies:
            raise InputError(f"This notebook varies {name}. Edit its experiment's cell instead.")


def _subfolder(changed: Mapping[str, Any]) -> str:
    """A folder's name, so that a changed parameter never overwrites the usual results."""
    readable = "_".join(f"{name}={value}" for name, value in changed.items())
    return re.sub(r"[^\w=+.-]+", "-", readable).strip("-")[:200]
