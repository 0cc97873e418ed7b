"""Figures with sliders for a reader, which are plain pictures in a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import display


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
