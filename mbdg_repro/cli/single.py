"""Commands on one dataset."""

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
    Skip,
    Trial,
    load_plugins,
    reads_data,
)
from mbdg_repro.experiments.assignments import parse_pairs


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
    from mbdg_repro.experiments.tables.labels import label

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
    summary["skipped"] = summary["skipped"] and f"{len(summary['skipped'])} (`inspect` lists them)"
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
    from mbdg_repro.applied.images import inspection

    report = inspection.inspect(reading.load(data, skip_unreadable=True))
    print(json.dumps(report) if as_json else inspection.describe(report))


def download(
    name: Annotated[str, Argument(help="mnist, pacs, vlcs, camelyon17, fmow-wilds, blood-cells.")],
    archive: Annotated[
        Path | None, Option(help="Install from this zip, tar or parquet file instead.")
    ] = None,
    url: Annotated[str | None, Option(help="Fetch such a file from this address instead.")] = None,
) -> None:
    """Put a dataset under MBDG_DATA, and print its folder. An interrupted download resumes."""
    from mbdg_repro.experiments.datasets.download import download

    print(download(name, archive, url))
