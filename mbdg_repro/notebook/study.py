"""A notebook's link to its parameters, the run store, its recorded results and its reader."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure
from torch import Tensor

from mbdg_repro.algorithms import ALGORITHMS
from mbdg_repro.data import Benchmark
from mbdg_repro.errors import InputError, require_choice
from mbdg_repro.notebook.beside import is_an_edit, side_by_side
from mbdg_repro.notebook.display import Slider, has_a_reader, is_unattended, show_sliders
from mbdg_repro.notebook.parameters import (
    RETRAIN,
    YOURS,
    Parameters,
    declared_parameters,
    find_notebooks,
    read_parameters,
    recorded_parameters,
)
from mbdg_repro.notebook.plots import plain, use_theme
from mbdg_repro.notebook.results import Images, ResultsFolder
from mbdg_repro.notebook.runner import Runner
from mbdg_repro.report.tables import Table, counted
from mbdg_repro.runs.plan import GENERATOR, setting_names
from mbdg_repro.runs.record import Record
from mbdg_repro.runs.run import Run
from mbdg_repro.runs.store import store_log
from mbdg_repro.spec import RunSpec
from mbdg_repro.system import bundled, committed_figures, default_figures

SAME_RESULTS = ("profile", "device", "output", "executor", "slurm", "dry_run")
"""The parameters that leave the experiment as it is."""


class Study(Runner):
    """Created in the cell after `parameters`, which it checks.

    The `keep_*` methods return what they are given, and at any profile but smoke they write it.
    Only an unedited smoke check gets the recorded results back instead. From the first of them on,
    each caption begins with "Recorded" or with "Your run".

    Args:
        varies: settings that the notebook's rows differ in, so that the reader cannot fix them.
        runs_of: the notebook that records this one's runs, if another does.
    """

    def __init__(
        self,
        name: str,
        namespace: Mapping[str, Any],
        varies: Collection[str] = (),
        runs_of: str = "",
    ) -> None:
        (notebook,) = find_notebooks([name])
        self._name, self._namespace, self._varies = name, namespace, varies
        self._declared = list(declared_parameters(notebook))
        self._standard = Parameters.model_validate(recorded_parameters(notebook))
        self._recorded = ResultsFolder(bundled("figures") / name)
        self._runs_of = ResultsFolder(bundled("figures") / (runs_of or name))
        self._adopt(read_parameters(namespace, self._declared))
        use_theme()

    def follow_parameters(self) -> None:
        if (given := read_parameters(self._namespace, self._declared)) == self.parameters:
            return
        if (given.profile, given.dataset) != (self.parameters.profile, self.parameters.dataset):
            raise InputError(
                "profile or dataset has changed since the data was loaded. Run the cell under "
                "the parameters again, and then this one."
            )
        self._adopt(given)

    def _adopt(self, given: Parameters) -> None:
        choices = {name for each in ALGORITHMS.values() for name in setting_names(each, True)}
        for name in given.run_settings:
            require_choice("setting", name.removeprefix(GENERATOR), sorted(choices))
            if name in self._varies:
                raise InputError(
                    f"This notebook varies {name}. Edit its experiment's cell instead."
                )
        self.parameters, own = (
            given,
            given.model_dump(include=set(self._declared) - set(SAME_RESULTS)),
        )
        self.changed = {n: value for n, value in own.items() if value != getattr(self._standard, n)}
        self._edited, self._has_results, self._reused = bool(self.changed), False, False
        # nbval compares a cell's output, so a check must print the same whatever the store holds.
        store_log.disabled = is_unattended() and not self.shows_progress
        # A subfolder for changed parameters, so that they never overwrite the usual results.
        readable = "_".join(f"{name}={value}" for name, value in self.changed.items())
        variant = re.sub(r"[^\w=+.-]+", "-", readable).strip("-")[:200]
        self._root = (
            Path(given.output).expanduser() if given.output else default_figures(given.profile)
        )
        folder = ResultsFolder(self._root / self._name / variant) if self._root else None
        self._destination = None if given.dry_run else folder
        self._earlier = None if self.is_smoke or os.environ.get(RETRAIN) else folder
        self.known, self.measured = {}, set()
        if self._root and self._earlier:
            folders = [*map(ResultsFolder, sorted(self._root.glob("*/"))), self._earlier]
            self.known = {run.spec.key: run for folder in folders for run in folder.all_runs()}
            self.measured = self._earlier.measured_runs()

    def notice(self, specs: Sequence[RunSpec]) -> None:
        """A reader may also edit the code that asks for the runs."""
        self.follow_parameters()
        self._reused |= any(spec.key in self.known for spec in specs)
        self._edited |= self.is_smoke and any(is_an_edit(s, self._recorded_runs) for s in specs)
        if self._edited and self.is_smoke and self._root == committed_figures():
            self._destination = None

    @cached_property
    def _recorded_runs(self) -> list[Record]:
        return self._runs_of.all_runs()

    @property
    def shows_records(self) -> bool:
        """Whether what follows is the project's recorded result, and not the reader's."""
        return not self._edited and (self.is_smoke or self._root == committed_figures())

    @property
    def _replays(self) -> bool:
        self._has_results = True
        return self.is_smoke and not self._edited

    def keep_runs(self, name: str, runs: Sequence[Run | Record]) -> list[Record]:
        """A smoke check gives no records if the project has none of this experiment."""
        records = [run.record if isinstance(run, Run) else run for run in runs]
        self.show_yours(records)
        if self._replays:
            return self._recorded.runs_if_any(name)
        if self._destination is not None and not self.is_smoke:
            self._destination.write_runs(name, records)
        return records

    def show_yours(self, records: Sequence[Record]) -> None:
        """Beside the recorded runs. Of an unedited smoke check, it starts folded."""
        self.notice([record.spec for record in records])
        if not records or (self.shows_records and not self.is_smoke):
            return
        table = side_by_side(records, self._recorded_runs, self.parameters.run_settings)
        html = table._repr_html_()
        if self.shows_records:
            runs = counted(len(records), "run")
            title = f"Your own {runs} at the smoke profile, too short to learn. Open this to see."
            html = f"<details><summary>{title}</summary>{html}</details>"
        shown = {"text/html": html, "text/plain": repr(table)}
        display(shown, raw=True, metadata={YOURS: self.shows_records})

    def results_of(self, notebook: str) -> ResultsFolder:
        """What another notebook keeps at this profile, with its default parameters."""
        (path,) = find_notebooks([notebook])
        root = bundled("figures") if self._replays or self._root is None else self._root
        return ResultsFolder(root / path.stem)

    def keep_frame(self, name: str, frame: pd.DataFrame) -> pd.DataFrame:
        if self._replays:
            return self._recorded.read_frame(name)
        if self._destination is None or self.is_smoke:
            return frame.reset_index(drop=True)
        self._destination.write_frame(name, frame)
        return self._destination.read_frame(name)

    def measure(
        self,
        name: str,
        specs: Sequence[RunSpec],
        data: Benchmark,
        function: Callable[[list[Run]], pd.DataFrame],
    ) -> pd.DataFrame:
        """`keep_frame` of `function`, whose rows name their "run". Recorded rows are reused."""
        order = {spec.key: place for place, spec in enumerate(specs)}
        earlier = self._earlier.frame_if_any(name) if self._earlier else pd.DataFrame()
        parts = [earlier[earlier["run"].isin(order)]] if len(earlier) else []
        if missing := [spec for spec in specs if spec.key not in set(earlier.get("run", []))]:
            self.make(missing, data)
            parts.append(function(self.train(missing, data)))
        frame = pd.concat(parts).sort_values("run", key=lambda runs: runs.map(order), kind="stable")
        return self.keep_frame(name, frame)

    def keep_images(self, name: str, **images: Tensor) -> Images:
        """Tensors in [0, 1], kept as 8-bit arrays."""
        if self._replays:
            return self._recorded.read_images(name)
        arrays = {key: (255 * value).round().byte().cpu().numpy() for key, value in images.items()}
        if self._destination is not None and not self.is_smoke:
            self._destination.write_images(name, arrays)
        return arrays

    def show(self, name: str, figure: Figure, caption: str) -> None:
        """Caption a figure, save it if this profile saves, and display it."""
        self._finish(name, figure, caption)
        plt.show()
        if (recorded := self._to_compare(f"{name}.png")) is not None:
            display(Image(recorded.read_bytes(), width=int(figure.get_figwidth() * figure.dpi)))

    def show_samples(self, grids: Iterable[tuple[str, Figure, str]], prefix: str = "") -> None:
        """Grids of a dataset's own images. They go to a folder that is never committed.

        Those of a smoke check show only its stand-in, so they are drawn and dropped.
        """
        if self._reused:
            print("The sample grids need weights, which records lack. --retrain draws them.")
            return
        for name, figure, caption in grids:
            if self._replays:
                plt.close(figure)
            else:
                self.show(f"samples/{prefix}{name}", figure, caption)

    def explore(
        self, name: str, draw: Callable[..., Figure], caption: str, **sliders: Slider
    ) -> None:
        """`show` what `draw` gives at the sliders' starts. A live reader can then move them."""
        starts = {key: slider.start for key, slider in sliders.items()}

        def captioned(**values: float) -> Figure:
            where = ", ".join(f"{sliders[key].label} = {value:g}" for key, value in values.items())
            figure = draw(**values)
            self._finish(name if values == starts else None, figure, f"{caption} {where}.")
            return figure

        if has_a_reader():
            show_sliders(captioned, sliders)
        else:
            captioned(**starts)
            plt.show()

    def table(self, name: str, cells: pd.DataFrame, numbers: pd.DataFrame, caption: str) -> Table:
        """Save a table if this profile saves, and return it for display."""
        return self.keep_table(name, Table(cells, numbers, caption))

    def keep_table(self, name: str, table: Table) -> Table:
        table = replace(table, caption=self._labelled(table.caption))
        if self._destination is not None:
            self._destination.write_table(name, table)
        if (recorded := self._to_compare(f"{name}.md")) is not None:
            display(Markdown(recorded.read_text(encoding="utf-8")))
        return table

    def _finish(self, name: str | None, figure: Figure, caption: str) -> None:
        figure.supxlabel(plain(self._labelled(caption)), fontsize="small", color="0.3", wrap=True)
        if name is not None and self._destination is not None:
            self._destination.write_figure(name, figure)

    def _labelled(self, caption: str) -> str:
        whose = "Recorded" if self.shows_records else "Your run"
        return f"{whose}. {caption}" if self._has_results else caption

    def _to_compare(self, file: str) -> Path | None:
        """The recorded figure or table, to stand beside the reader's own."""
        wanted = self._has_results and not self.shows_records
        return path if wanted and (path := self._recorded.path / file).is_file() else None
