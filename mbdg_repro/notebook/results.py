"""What a notebook draws from, and draws on: the project's recorded results, or the reader's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.system import bundled
from mbdg_repro.experiments.tables.labels import row_for
from mbdg_repro.experiments.tables.tables import Table, counted
from mbdg_repro.notebook.display import Slider, has_a_reader, show_sliders
from mbdg_repro.notebook.folder import Images, ResultsFolder
from mbdg_repro.notebook.parameters import find_notebooks
from mbdg_repro.notebook.plots import plain
from mbdg_repro.notebook.samples import Captioned

RECORDED, YOURS = "Recorded", "Your run"


class Page:
    """Captions figures and tables, shows them, and saves them if it has a `destination`.

    Args:
        whose: what each caption begins with.
        beside: where the recorded figure or table is, if that is to stand beside each.
    """

    def __init__(
        self,
        destination: ResultsFolder | None,
        whose: str = "",
        beside: ResultsFolder | None = None,
    ) -> None:
        self._destination = destination
        self._whose = whose
        self._beside = beside
        self.failures: dict[str, FailedRun] = {}

    def show(self, name: str, figure: Figure, caption: str) -> None:
        self._finish(name, figure, caption)
        plt.show()
        recorded = self._to_compare(f"{name}.png")
        if recorded is not None:
            display(Markdown("**The recorded figure, for comparison:**"))
            display(Image(recorded.read_bytes(), width=int(figure.get_figwidth() * figure.dpi)))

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
        """Return it from a cell to show it."""
        return self.keep_table(name, Table(cells, numbers, caption))

    def keep_table(self, name: str, table: Table) -> Table:
        notes = [*table.notes, *failure_notes(self.failures.values())]
        table = replace(table, caption=self._labelled(table.caption), notes=notes)
        if self._destination is not None:
            label = f"{self._destination.path.name} {name}"
            self._destination.write_table(name, replace(table, label=label))
        recorded = self._to_compare(f"{name}.md")
        if recorded is not None:
            _, start, rest = recorded.read_text(encoding="utf-8").partition(f"{RECORDED}. ")
            display(Markdown(start + rest))
        return table

    def _finish(self, name: str | None, figure: Figure, caption: str) -> None:
        figure.supxlabel(plain(self._labelled(caption)), fontsize="small", color="0.3", wrap=True)
        if name is not None and self._destination is not None:
            self._destination.write_figure(name, figure, self._labelled(caption))

    def _labelled(self, caption: str) -> str:
        return f"{self._whose}. {caption}" if self._whose else caption

    def _to_compare(self, file: str) -> Path | None:
        if self._beside is None or not (self._beside.path / file).is_file():
            return None
        return self._beside.path / file


class Results(Page, ABC):
    """One source of runs, frames and images, which names itself in every caption."""

    root: Path
    """Where the other notebooks keep their results of this source."""

    @property
    def is_recorded(self) -> bool:
        return self._whose == RECORDED

    @abstractmethod
    def runs(self, name: str) -> list[Record]: ...

    @abstractmethod
    def frame(self, name: str) -> pd.DataFrame: ...

    @abstractmethod
    def images(self, name: str) -> Images: ...

    @abstractmethod
    def show_samples(self, grids: Iterable[Captioned], prefix: str = "") -> None:
        """Grids of a dataset's own images."""

    def of_notebook(self, notebook: str) -> ResultsFolder:
        (path,) = find_notebooks([notebook])
        return ResultsFolder(self.root / path.stem)


class Recorded(Results):
    """The project's results, from `figures/`. Loading them trains nothing."""

    def __init__(self, notebook: str, destination: ResultsFolder | None) -> None:
        super().__init__(destination, RECORDED)
        self.root = bundled("figures")
        self.folder = ResultsFolder(self.root / notebook)

    def runs(self, name: str) -> list[Record]:
        """There are none of an experiment that the project could not run."""
        return self.folder.runs_if_any(name)

    def frame(self, name: str) -> pd.DataFrame:
        return self.folder.read_frame(name)

    def images(self, name: str) -> Images:
        return self.folder.read_images(name)

    def show_samples(self, grids: Iterable[Captioned], prefix: str = "") -> None:
        """The project records none. Those of a smoke check are drawn, and then dropped."""
        for _, figure, _ in grids:
            plt.close(figure)


class Yours(Results):
    """What this very notebook has trained and measured, and then kept."""

    def __init__(
        self, root: Path, destination: ResultsFolder | None, whose: str, recorded: ResultsFolder
    ) -> None:
        super().__init__(destination, whose, recorded if whose == YOURS else None)
        self.root = root
        self.kept: dict[tuple[str, str], Any] = {}

    def runs(self, name: str) -> list[Record]:
        return self.kept["runs", name]

    def frame(self, name: str) -> pd.DataFrame:
        return self.kept["frame", name]

    def images(self, name: str) -> Images:
        return self.kept["images", name]

    def show_samples(self, grids: Iterable[Captioned], prefix: str = "") -> None:
        """Show the grids, and save them to a folder that is never committed."""
        for name, figure, caption in grids:
            self.show(f"samples/{prefix}{name}", figure, caption)


@dataclass(frozen=True)
class FailedRun:
    spec: RunSpec
    cause: str


def failure_table(failed: Iterable[FailedRun]) -> Table:
    numbers = pd.DataFrame(
        {
            "label": row_for(run.spec).label,
            "run": run.spec.key,
            "held out": ", ".join(run.spec.held_out),
            "trial": run.spec.trial,
            "cause": run.cause,
        }
        for run in failed
    )
    caption = (
        "These runs failed. The notebook goes on without them, and tries them again next time."
    )
    return Table(numbers.set_index("label"), numbers, caption)


def failure_notes(failed: Collection[FailedRun]) -> list[str]:
    """A note for each row that lacks runs."""
    if not failed:
        return []
    rows = failure_table(failed).numbers.groupby("label", sort=False)
    return [
        f"{label} lacks {counted(len(runs), 'run')} that failed, with "
        f"{'; '.join(runs['held out'].unique())} held out. {runs['cause'].iloc[0]}"
        for label, runs in rows
    ]
