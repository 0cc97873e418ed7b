"""The `mbdg-repro` command: a thin layer over the Python API.

Results go to standard output and progress to standard error. Heavy imports wait inside the
commands, so that `--help` answers at once.
"""

import io
import logging
import sys
from typing import Annotated

import typer

from mbdg_repro import __version__
from mbdg_repro.cli.assess import audit, compare
from mbdg_repro.cli.models import adapt, evaluate, export, predict
from mbdg_repro.cli.single import download, inspect, runs, train
from mbdg_repro.cli.tables import reproduce, sweep, table
from mbdg_repro.core.errors import InputError, RunError

app = typer.Typer(
    help="Train and reproduce MBDG and DDG. Data is read from MBDG_DATA; runs go to MBDG_HOME.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
ON_YOUR_IMAGES = (inspect, compare, train, evaluate, audit, adapt, predict, export)
for command in (*ON_YOUR_IMAGES, sweep, table, download, reproduce):
    app.command()(command)
app.add_typer(runs, name="runs")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mbdg-repro {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    try:
        app(prog_name="mbdg-repro")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if error.filename is None:
            raise
        print(f"Error: Cannot use {error.filename}: {error.strerror}.", file=sys.stderr)
        sys.exit(1)
