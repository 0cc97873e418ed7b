"""Commands that use a finished run."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import mbdg_repro
from mbdg_repro.cli.options import (
    Data,
    Device,
    Json,
    Plugins,
    Positive,
    Reading,
    RunName,
    Selection,
    Skip,
    White,
    load_plugins,
    reads_data,
    require_a_file_name,
)
from mbdg_repro.core.errors import InputError

if TYPE_CHECKING:
    from mbdg_repro.experiments.datasets import decoding


def checked_white(text: str | None) -> "decoding.White":
    from mbdg_repro.core.settings import validate
    from mbdg_repro.experiments.datasets.decoding import Scale

    return validate(Scale, {"white": text}).white


def predict(
    run: RunName,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    skip_unreadable: Skip = False,
    device: Device = "auto",
    selection: Selection = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Of every class.")] = False,
    white: White = None,
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    """Print each image's path, predicted label and its probability, as CSV."""
    from mbdg_repro.experiments.tables.tables import to_csv

    load_plugins(plugin)
    rows = mbdg_repro.open_run(run).predict(
        images,
        skip_unreadable=skip_unreadable,
        device=device,
        selection=selection,
        probabilities=probabilities,
        white=checked_white(white),
    )
    print(json.dumps(rows.to_dict("records")) if as_json else to_csv(rows).removesuffix("\n"))


def export(
    run: RunName,
    file: Annotated[
        Path, Argument(help="Ending in .onnx, in .pt2 for plain PyTorch, or in .safetensors for G.")
    ],
    selection: Selection = None,
    plugin: Plugins = None,
) -> None:
    """Write a run's classifier as one file, with its classes and preprocessing. Or write its G."""
    require_a_file_name(file)
    load_plugins(plugin)
    mbdg_repro.open_run(run).export(file, selection=selection)
    print(file)


@reads_data
def evaluate(
    reading: Reading,
    run: RunName,
    data: Data,
    positive: Positive = None,
    selection: Selection = None,
    skip_unreadable: Skip = False,
    device: Device = "auto",
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    """Score a run on labelled images that it never trained on, with 95% intervals."""
    from mbdg_repro.applied.shipping.scores import scores_table

    load_plugins(plugin)
    opened = mbdg_repro.open_run(run)
    benchmark = reading.load(data, skip_unreadable)
    scores = opened.evaluate(benchmark, device=device, selection=selection, positive=positive)
    if scores.empty:
        raise InputError(f"{run} may know all of these images, so none is scored. Give others.")
    print(scores.to_json(orient="records") if as_json else scores_table(scores))


@reads_data
def adapt(
    reading: Reading,
    run: RunName,
    folder: Annotated[Path, Argument(help="Images of the new site. They need no labels.")],
    labelled: Annotated[
        str | None, Option(metavar="DATA", help="A few labelled images of the same site.")
    ] = None,
    skip_unreadable: Skip = False,
    device: Device = "auto",
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    """Make a new run for one site. The old one stays as it is."""
    load_plugins(plugin)
    opened = mbdg_repro.open_run(run)
    examples = None if labelled is None else reading.load(labelled, skip_unreadable)
    adapted = opened.adapt(
        folder,
        examples,
        skip_unreadable=skip_unreadable,
        device=device,
        white=checked_white(reading.white),
    )
    found = {"run": adapted.record.spec.key, **(adapted.record.adaptation or {})}
    print(json.dumps(found) if as_json else f"{found['verdict']}\nThe new run is {found['run']}.")
