"""Showing the library's source, checking a notebook's own step against it, and sliders."""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
import torch
from IPython.core.getipython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer
from torch import nn

from mbdg_repro.core.batch import Batch
from mbdg_repro.core.errors import InputError
from mbdg_repro.core.methods import Algorithm
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.datasets import Sources, load
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.runs.plan import plan
from mbdg_repro.experiments.runs.trainer import Trainer
from mbdg_repro.experiments.system import PACKAGE


def show_source(*definitions: Any) -> None:
    """The code that really runs, so that a notebook and the library cannot drift apart.

    A definition may be given by its file and its name, as in "munit:Decoder".
    JupyterLab colours it to suit its theme. As Markdown, a full line would not fit 1280 pixels.
    """
    formatter = HtmlFormatter(prestyles="margin: 0; font-size: 12px; white-space: pre")
    for wanted in definitions:
        found = _definition(wanted) if isinstance(wanted, str) else wanted
        file = f"{found.__module__.replace('.', '/')}.py"
        code = textwrap.dedent(inspect.getsource(found))
        title = f'<p><code>{found.__qualname__}</code>, from <a href="../{file}">{file}</a>:</p>'
        html = title + highlight(code, PythonLexer(), formatter)
        display({"text/html": html, "text/plain": code}, raw=True)


def _definition(place: str) -> Any:
    module, _, name = place.partition(":")
    for file in sorted(PACKAGE.rglob(f"{module.rpartition('.')[2]}.py")):
        parts = file.relative_to(PACKAGE).with_suffix("").parts
        with suppress(AttributeError):
            return resolve_name(f"mbdg_repro.{'.'.join(parts)}:{name}")
    raise InputError(f"The package has no {place}. Give a file and a name, as in munit:Decoder.")


@dataclass(frozen=True)
class Slider:
    label: str
    values: Sequence[float]
    start: float


def has_a_reader() -> bool:
    """JupyterLab offers to answer `input()`. papermill, nbclient and nbval do not."""
    request = getattr(get_ipython(), "parent_header", {}).get("content", {})
    return bool(request.get("allow_stdin"))


def show_sliders(draw: Callable[..., Figure], sliders: Mapping[str, Slider]) -> None:
    """The picture is an ordinary output that they update, so a saved notebook keeps it."""
    controls = {
        name: ipywidgets.SelectionSlider(
            options=[(f"{value:g}", value) for value in slider.values],
            value=slider.start,
            description=slider.label,
            continuous_update=False,
        )
        for name, slider in sliders.items()
    }

    def drawn() -> Figure:
        figure = draw(**{name: control.value for name, control in controls.items()})
        plt.close(figure)
        return figure

    row = ipywidgets.HBox(list(controls.values()))._repr_mimebundle_()
    display(row | {"text/plain": "Run this cell for its sliders."}, raw=True)
    picture = display(drawn(), display_id=True)
    for control in controls.values():
        control.observe(lambda _: picture.update(drawn()), "value")


def untrained(dataset: str, algorithm: str, **settings: Any) -> tuple[Algorithm, list[Batch]]:
    """The library's smallest learner and three batches, in float64 so that rounding hides nothing.

    They start at step 1, since step 0 also sets a decoder's output to the images' mean colour.
    """
    data = load(dataset)
    spec = plan(data, algorithm, data.domains[-1], profile="smoke", settings=settings)
    trainer = Trainer(data, CPU)
    learner = trainer.untrained(inputs_of(spec)).double().train()
    if spec.generator is not None:
        learner.transformation = (
            trainer.untrained(inputs_of(spec.generator)).double().as_transformation()
        )
    domains = [data.domain(name, 0, spec.pixels) for name in learner.task.sources]
    batches = (Sources(domains, 0, partners=True).batch(step, 4) for step in (1, 2, 3))
    return learner, [b._map(lambda t: t.double() if t.is_floating_point() else t) for b in batches]


def assert_same_steps(
    step: Callable[[Batch], object],
    weights: Iterable[torch.Tensor],
    learner: Algorithm,
    batches: Iterable[Batch],
) -> str:
    """`step` trains `weights`, which start as the learner's. Both get the same random draws."""
    ours = list(weights)
    theirs = [weight for weight in learner.parameters() if weight.requires_grad]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(theirs).detach(), ours)
    start = nn.utils.parameters_to_vector(theirs)
    for batch in batches:
        for take in (step, learner.update):
            with seeded(batch.step):
                take(batch)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)
    assert not start.equal(nn.utils.parameters_to_vector(ours)), "nothing was trained"
    return f"All {len(start):,} weights equal the library's after each step."
