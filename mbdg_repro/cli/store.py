"""`runs`: listing the store, and removing from it."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Typer

import mbdg_repro
from mbdg_repro.cli.options import Json

if TYPE_CHECKING:
    import pandas as pd

WATCHED = ("loss", "multiplier")
runs = Typer(rich_markup_mode=None)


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
    """Of one that is unfinished."""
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
