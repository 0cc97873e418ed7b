"""A notebook's link to its parameters, the run store, its recorded results and its reader."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure
from torch import Tensor

from mbdg_repro.notebook.parameters import (
    Parameters,
    declared_parameters,
    find_notebooks,
    read_parameters,
)
from mbdg_repro.notebook.plots import plain, use_theme
from mbdg_repro.notebook.results import Images, ResultsFolder
from mbdg_repro.notebook.runner import Runner
from mbdg_repro.report.tables import Table
from mbdg_repro.runs.record import Record
from mbdg_repro.runs.run import Run
from mbdg_repro.system import bundled, default_figures

SAME_RESULTS = ("profile", "device", "output", "executor", "slurm", "dry_run")
"""The parameters that need no folder of their own."""


@dataclass(frozen=True)
class Slider:
    label: str
    values: Sequence[float]
    start: float


def has_a_reader() -> bool:
    """JupyterLab offers to answer `input()`. papermill, nbclient and nbval do not."""
    request = getattr(get_ipython(), "parent_header", {})
    return bool(request.get("content", {}).get("allow_stdin"))


def show_sliders(redraw: Callable[..., None], sliders: Mapping[str, Slider]) -> None:
    controls = {
        name: ipywidgets.SelectionSlider(
            options=[(f"{value:g}", value) for value in slider.values],
            value=slider.start,
            description=slider.label,
            continuous_update=False,
        )
        for name, slider in sliders.items()
    }
    picture = ipywidgets.interactive_output(redraw, controls)
    display(ipywidgets.VBox([ipywidgets.HBox(list(controls.values())), picture]))


class Study(Runner):
    """Created in the cell after `parameters`, which it checks.

    At the laptop and paper profiles, the `keep_*` methods write what they are given and return
    it. At the smoke profile they return the recorded laptop results instead. So the training code
    is always exercised, and a smoke number is never shown or saved.
    """

    def __init__(self, name: str, namespace: Mapping[str, Any]) -> None:
        (notebook,) = find_notebooks([name])
        defaults = declared_parameters(notebook)
        super().__init__(read_parameters(namespace, list(defaults)))
        given = self.parameters
        root = Path(given.output).expanduser() if given.output else default_figures(given.profile)
        folder = Path(name) if self.is_smoke else Path(name, _variant(given, defaults))
        self._root = root
        self._keeps = not self.is_smoke and not given.dry_run
        self._destination = None if root is None or given.dry_run else ResultsFolder(root / folder)
        self._recorded = ResultsFolder(bundled("figures") / name)
        use_theme()

    def keep_runs(self, name: str, runs: Sequence[Run | Record]) -> list[Record]:
        """A smoke check gives no records if the project has none of this experiment."""
        if self._keeps:
            self._source.write_runs(name, [r.record if isinstance(r, Run) else r for r in runs])
        return self._source.runs_if_any(name)

    def results_of(self, notebook: str) -> ResultsFolder:
        """What another notebook keeps at this profile, with its default parameters."""
        (path,) = find_notebooks([notebook])
        root = bundled("figures") if self.is_smoke or self._root is None else self._root
        return ResultsFolder(root / path.stem)

    def keep_frame(self, name: str, frame: pd.DataFrame) -> pd.DataFrame:
        if self._keeps:
            self._source.write_frame(name, frame)
        return self._source.read_frame(name)

    def keep_images(self, name: str, **images: Tensor) -> Images:
        """Tensors in [0, 1], kept as 8-bit arrays."""
        if self._keeps:
            arrays = {
                key: (255 * value).round().byte().cpu().numpy() for key, value in images.items()
            }
            self._source.write_images(name, arrays)
        return self._source.read_images(name)

    def show(self, name: str, figure: Figure, caption: str) -> None:
        """Caption a figure, save it if this profile saves, and display it."""
        self._finish(name, figure, caption)
        plt.show()

    def show_samples(self, grids: Iterable[tuple[str, Figure, str]], prefix: str = "") -> None:
        """Grids of a dataset's own images. They go to a folder that is never committed.

        Those of a smoke check show only its stand-in, so they are drawn and dropped.
        """
        for name, figure, caption in grids:
            if self.is_smoke:
                plt.close(figure)
            else:
                self.show(f"samples/{prefix}{name}", figure, caption)

    def explore(
        self, name: str, draw: Callable[..., Figure], caption: str, **sliders: Slider
    ) -> None:
        """`show` what `draw` gives at the sliders' starts. A live reader can then move them."""
        starts = {key: slider.start for key, slider in sliders.items()}

        def redraw(**values: float) -> None:
            where = ", ".join(f"{sliders[key].label} = {value:g}" for key, value in values.items())
            self._finish(name if values == starts else None, draw(**values), f"{caption} {where}.")
            plt.show()

        if has_a_reader():
            show_sliders(redraw, sliders)
        else:
            redraw(**starts)

    def _finish(self, name: str | None, figure: Figure, caption: str) -> None:
        figure.supxlabel(plain(caption), fontsize="small", color="0.3", wrap=True)
        if name is not None and self._destination is not None:
            self._destination.write_figure(name, figure)

    def table(self, name: str, cells: pd.DataFrame, numbers: pd.DataFrame, caption: str) -> Table:
        """Save a table if this profile saves, and return it for display."""
        return self.keep_table(name, Table(cells, numbers, caption))

    def keep_table(self, name: str, table: Table) -> Table:
        if self._destination is not None:
            self._destination.write_table(name, table)
        return table

    @property
    def _source(self) -> ResultsFolder:
        return self._recorded if self.is_smoke or self._destination is None else self._destination


def _variant(given: Parameters, defaults: Mapping[str, Any]) -> str:
    """A subfolder for changed parameters, so that they never overwrite the recorded results."""
    standard = Parameters.model_validate(defaults)
    changed = {
        name: getattr(given, name)
        for name in defaults
        if name not in SAME_RESULTS and getattr(given, name) != getattr(standard, name)
    }
    readable = "_".join(f"{name}={value}" for name, value in changed.items())
    return re.sub(r"[^\w=+.-]+", "-", readable).strip("-")[:200]
