"""Commands on one dataset, and `runs`, which lists the store and removes from it."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option, Typer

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

if TYPE_CHECKING:
    import pandas as pd

WATCHED = ("loss", "multiplier")
runs = Typer(rich_markup_mode=None)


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


@runs.callback(invoke_without_command=True)
def listed(context: Context, as_json: Json = False) -> None:
    """List the runs and the caches in MBDG_HOME, or remove some."""
    if context.invoked_subcommand is not None:
        return
    rows = mbdg_repro.list_runs()
    if as_json:
        print(json.dumps(rows.to_dict("records")))
        return
    if len(rows):
        progress = list(map(_progress, rows.to_dict("records")))
        shown = rows.drop(columns=["algorithm", "step", "steps", "terms"])
        print(_shown(shown.assign(progress=progress) if any(progress) else shown))
    print(f"Runs: {len(rows)}, in {rows['bytes'].sum() / 1e6:,.1f} MB.")
    caches = mbdg_repro.list_caches()
    if len(caches):
        print(f"\n{_shown(caches.drop(columns='folder'))}")
        size = caches["bytes"].sum() / 1e6
        print(f"Caches: {len(caches)}, in {size:,.1f} MB. `mbdg-repro runs clear` deletes them.")


def _progress(run: dict[str, Any]) -> str:
    """The step and the latest terms of an unfinished run."""
    if run["terms"] is None:
        return ""
    terms = [f"{name} {run['terms'][name]:.3g}" for name in WATCHED if name in run["terms"]]
    return ", ".join([f"step {run['step']:,} of {run['steps']:,}", *terms])


def _shown(rows: "pd.DataFrame") -> str:
    sizes = [f"{size / 1e6:,.1f}" for size in rows["bytes"]]
    cells = rows.drop(columns="bytes").map(lambda value: "" if value is None else value)
    return cells.assign(MB=sizes).to_string(index=False)


@runs.command()
def remove(names: Annotated[list[str], Argument(metavar="RUN...")]) -> None:
    """Delete runs. One that another run needs is refused, unless that is removed with it."""
    mbdg_repro.remove_runs(names)


@runs.command()
def clear() -> None:
    """Delete the caches, which hold copies of your images. Every run is kept."""
    mbdg_repro.clear_caches()
