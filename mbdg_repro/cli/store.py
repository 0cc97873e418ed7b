"""`runs`: listing the store, and removing from it."""

import json
from typing import Annotated

from typer import Argument, Context, Typer

import mbdg_repro
from mbdg_repro.cli.options import Json

runs = Typer(rich_markup_mode=None)


@runs.callback(invoke_without_command=True)
def listed(context: Context, as_json: Json = False) -> None:
    """List the runs in MBDG_HOME, or remove some."""
    if context.invoked_subcommand is not None:
        return
    rows = mbdg_repro.list_runs()
    if as_json:
        print(json.dumps(rows.to_dict("records")))
        return
    if len(rows):
        sizes = [f"{size / 1e6:,.1f}" for size in rows["bytes"]]
        shown = rows.drop(columns=["algorithm", "bytes"]).map(lambda v: "" if v is None else v)
        print(shown.assign(MB=sizes).to_string(index=False))
    print(f"Runs: {len(rows)}, in {rows['bytes'].sum() / 1e6:,.1f} MB.")


@runs.command()
def remove(names: Annotated[list[str], Argument(metavar="RUN...")]) -> None:
    """Delete runs. One that another run needs is refused, unless that is removed with it."""
    mbdg_repro.remove_runs(names)
