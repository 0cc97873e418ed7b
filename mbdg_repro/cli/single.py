"""Commands on one dataset or one run."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import mbdg_repro
from mbdg_repro.cli.options import (
    Data,
    Device,
    Json,
    Plugins,
    Profile,
    Reading,
    RunName,
    Selection,
    Skip,
    Trial,
    load_plugins,
    reads_data,
    require_a_file_name,
)
from mbdg_repro.errors import parse_pairs


@reads_data
def train(
    reading: Reading,
    data: Data,
    algorithm: Annotated[str, Option(help="Such as erm, mbdg or ddg-aug.")],
    hold_out: Annotated[
        list[str] | None, Option(help="The domain to test on, such as --hold-out=-90%.")
    ] = None,
    profile: Profile = "laptop",
    trial: Trial = 0,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Such as steps=500 or transformation=known."),
    ] = None,
    skip_unreadable: Skip = False,
    device: Device = "auto",
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    """Train one run. A finished run is reused, and an interrupted one resumes."""
    from mbdg_repro.report.labels import label

    load_plugins(plugin)
    settings = parse_pairs("--set", assignments)
    benchmark = reading.load(data, skip_unreadable)
    spec = mbdg_repro.plan(
        benchmark, algorithm, hold_out or (), profile=profile, trial=trial, settings=settings
    )
    run = mbdg_repro.train(spec, benchmark, device=device)
    summary = run.record.summary() | {"method": label(spec), "path": str(run.path)}
    if as_json:
        print(json.dumps(summary | {"warnings": run.warnings}))
        return
    summary["skipped"] = summary["skipped"] and f"{len(summary['skipped'])} (see record.json)"
    for name, value in summary.items():
        if value is not None:
            shown = f"{value:.1%}" if name.endswith("accuracy") else value
            print(f"{name.replace('_', ' '):<26}{shown}")


@reads_data
def inspect(
    reading: Reading,
    data: Data,
    as_json: Json = False,
) -> None:
    """Count a dataset's images, list unreadable and repeated ones, and warn of uneven classes."""
    from mbdg_repro.data import inspection

    report = inspection.inspect(reading.load(data, skip_unreadable=True))
    print(json.dumps(report) if as_json else inspection.describe(report))


def predict(
    run: RunName,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    skip_unreadable: Skip = False,
    device: Device = "auto",
    selection: Selection = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Of every class.")] = False,
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    """Print each image's path, predicted label and its probability, as CSV."""
    from mbdg_repro.report.tables import to_csv

    load_plugins(plugin)
    rows = mbdg_repro.open_run(run).predict(
        images,
        skip_unreadable=skip_unreadable,
        device=device,
        selection=selection,
        probabilities=probabilities,
    )
    print(json.dumps(rows.to_dict("records")) if as_json else to_csv(rows).removesuffix("\n"))


def export(
    run: RunName,
    file: Annotated[Path, Argument(help="Ending in .onnx, or in .pt2 for plain PyTorch.")],
    selection: Selection = None,
    plugin: Plugins = None,
) -> None:
    """Write a run's classifier as one file, with its classes and its preprocessing."""
    require_a_file_name(file)
    load_plugins(plugin)
    mbdg_repro.open_run(run).export(file, selection=selection)
    print(file)


def download(
    name: Annotated[
        str, Argument(help="mnist, pacs, vlcs, camelyon17, fmow-wilds or blood-cells.")
    ],
    archive: Annotated[
        Path | None, Option(help="Install from this zip, tar or parquet file instead.")
    ] = None,
    url: Annotated[str | None, Option(help="Fetch such a file from this address instead.")] = None,
) -> None:
    """Put a dataset under MBDG_DATA, and print its folder. An interrupted download resumes."""
    from mbdg_repro.data.download import download

    print(download(name, archive, url))
