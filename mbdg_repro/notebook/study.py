"""A notebook's link to its parameters, the run store and its recorded results."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from mbdg_repro.algorithms import ALGORITHMS, Algorithm
from mbdg_repro.data import Benchmark, load
from mbdg_repro.data.catalog import DIGITS, INSTALLED, PUBLISHED
from mbdg_repro.devices import choose_device
from mbdg_repro.errors import RunError
from mbdg_repro.locations import bundled, default_figures
from mbdg_repro.notebook.catalog import declared_parameters, find_notebooks
from mbdg_repro.notebook.example import EXAMPLE, example_folder
from mbdg_repro.notebook.parameters import Parameters, read_parameters
from mbdg_repro.notebook.results import Images, ResultsFolder
from mbdg_repro.notebook.sliders import Slider, has_a_reader, show_sliders
from mbdg_repro.planning import plan
from mbdg_repro.record import Record
from mbdg_repro.report.tables import Table
from mbdg_repro.report.theme import plain, use_theme
from mbdg_repro.runs import Run
from mbdg_repro.spec import RunSpec
from mbdg_repro.sweeps.launch import sweep
from mbdg_repro.training import train


class Study:
    """Created in the cell after `parameters`, which it checks.

    At the laptop and paper profiles, the `keep_*` methods write what they are given and return
    it. At the smoke profile they return the recorded laptop results instead. So the training code
    is always exercised, and a smoke number is never shown or saved.
    """

    def __init__(self, name: str, namespace: Mapping[str, Any]) -> None:
        (notebook,) = find_notebooks([name])
        defaults = declared_parameters(notebook)
        self.parameters: Parameters = read_parameters(namespace, list(defaults))
        self.device = str(choose_device(self.parameters.device))
        self.is_smoke = self.parameters.profile == "smoke"
        given = self.parameters
        root = Path(given.output).expanduser() if given.output else default_figures(given.profile)
        folder = Path(name) if self.is_smoke else Path(name, _variant(given, defaults))
        self._destination = None if root is None else ResultsFolder(root / folder)
        self._recorded = ResultsFolder(bundled("figures") / name)
        use_theme()

    @property
    def trials(self) -> range:
        """The trials to run. A smoke check needs only one."""
        return range(1 if self.is_smoke else self.parameters.trials)

    def load(self, dataset: str | None = None) -> Benchmark:
        """The notebook's dataset. The smoke profile uses an installed stand-in, and says so."""
        name = dataset or self.parameters.dataset
        if name == EXAMPLE:
            return load(example_folder())
        if not self.is_smoke:
            return load(name)
        if name not in (*DIGITS, *PUBLISHED):
            load(name)
        data = load(
            name.removesuffix(INSTALLED) + INSTALLED if name in DIGITS else example_folder()
        )
        print(f"Smoke check on {data.name}. The results shown are the recorded laptop ones.")
        return data

    def domain(self, data: Benchmark, name: str) -> str:
        """`name`, or the last domain of the folder that stands in for the dataset that has it."""
        stands_in = self.is_smoke and data.name == EXAMPLE != self.parameters.dataset
        return data.domains[-1] if stands_in else str(name)

    def plan(
        self,
        data: Benchmark,
        algorithm: str,
        hold_out: str | Sequence[str],
        trial: int = 0,
        **settings: Any,
    ) -> RunSpec:
        """`mbdg_repro.plan` at the notebook's profile. Notebooks draw the target's curve."""
        if algorithm in ALGORITHMS and issubclass(ALGORITHMS[algorithm], Algorithm):
            settings.setdefault("score_target", "always")
        profile = self.parameters.profile
        hold_out = self.domain(data, hold_out) if isinstance(hold_out, str | int) else hold_out
        return plan(data, algorithm, hold_out, profile=profile, trial=trial, settings=settings)

    def train(self, specs: Sequence[RunSpec], data: Benchmark) -> list[Run]:
        return [train(spec, data, device=self.device, progress=not self.is_smoke) for spec in specs]

    def sweep(
        self, data: Benchmark, algorithms: Sequence[str], selection: str, **settings: Any
    ) -> list[Record]:
        """`mbdg_repro.sweep` with the notebook's parameters. A smoke check never uses a cluster."""
        given = self.parameters
        options = dict(item.partition("=")[::2] for item in shlex.split(given.slurm))
        result = sweep(
            data,
            algorithms,
            selection,
            hold_out=self.domain(data, given.held_out) or (),
            profile=given.profile,
            draws=1 if self.is_smoke else given.draws,
            trials=len(self.trials),
            settings=settings,
            executor="local" if self.is_smoke else given.executor,
            slurm={} if self.is_smoke else options,
            device=given.device,
            progress=not self.is_smoke,
        )
        if result.failures:
            raise RunError("\n".join(map(str, result.failures)))
        return result.records

    def keep_runs(self, name: str, runs: Sequence[Run | Record]) -> list[Record]:
        if not self.is_smoke:
            self._source.write_runs(name, [r.record if isinstance(r, Run) else r for r in runs])
        return self._source.read_runs(name)

    def keep_frame(self, name: str, frame: pd.DataFrame) -> pd.DataFrame:
        if not self.is_smoke:
            self._source.write_frame(name, frame)
        return self._source.read_frame(name)

    def keep_images(self, name: str, **images: Tensor) -> Images:
        """Tensors in [0, 1], kept as 8-bit arrays."""
        if not self.is_smoke:
            arrays = {
                key: (255 * value).round().byte().cpu().numpy() for key, value in images.items()
            }
            self._source.write_images(name, arrays)
        return self._source.read_images(name)

    def show(self, name: str, figure: Figure, caption: str) -> None:
        """Caption a figure, save it if this profile saves, and display it."""
        self._finish(name, figure, caption)
        plt.show()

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
        if name not in ("profile", "device", "output", "executor", "slurm")
        and getattr(given, name) != getattr(standard, name)
    }
    readable = "_".join(f"{name}={value}" for name, value in changed.items())
    return re.sub(r"[^\w=+.-]+", "-", readable).strip("-")[:200]
