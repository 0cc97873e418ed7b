"""The `mbdg-repro` command: a thin layer over the Python API.

Results go to standard output and progress to standard error. Heavy imports wait inside the
commands, so that `--help` answers at once.
"""

import json
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import mbdg_repro
from mbdg_repro.errors import InputError, RunError

app = typer.Typer(
    help="Train and reproduce MBDG and DDG. Data is read from MBDG_DATA; runs go to MBDG_HOME.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Profile = Annotated[str, Option(help="smoke, laptop or paper.")]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]


@app.command()
def train(
    data: Annotated[str, Argument(help="colored-mnist or rotated-mnist; add -5k for no download.")],
    algorithm: Annotated[str, Option(help="Such as erm or mbdg.")],
    hold_out: Annotated[
        list[str] | None, Option(help="The domain to test on, such as --hold-out=-90%.")
    ] = None,
    profile: Profile = "laptop",
    trial: Annotated[int, Option(help="Decides the data, the splits and every draw.")] = 0,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Such as steps=500 or transformation=known."),
    ] = None,
    device: Device = "auto",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Train one run. A finished run is reused, and an interrupted one resumes."""
    settings = _parse_assignments(assignments or [])
    benchmark = mbdg_repro.load(data)
    spec = mbdg_repro.plan(
        benchmark, algorithm, hold_out or (), profile=profile, trial=trial, settings=settings
    )
    run = mbdg_repro.train(spec, benchmark, device=device)
    summary = run.record.summary() | {"path": str(run.path)}
    if as_json:
        print(json.dumps(summary))
        return
    for name, value in summary.items():
        if value is not None:
            shown = f"{value:.1%}" if name.endswith("accuracy") else value
            print(f"{name.replace('_', ' '):<21}{shown}")


@app.command()
def reproduce(
    notebooks: Annotated[
        list[str] | None,
        Argument(metavar="[NOTEBOOK]...", help="Names or numbers, such as 00. Default: all."),
    ] = None,
    profile: Profile = "smoke",
    output: Annotated[
        Path | None,
        Option(help="One folder for everything written. Default: outputs/PROFILE and figures/."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A notebook parameter, such as trials=1."),
    ] = None,
    device: Device = "auto",
) -> None:
    """Run notebooks through papermill. smoke redraws the recorded results; the others train."""
    from mbdg_repro.notebook.batch import reproduce_all

    parameters = _parse_assignments(assignments or []) | {"profile": profile, "device": device}
    if not reproduce_all(notebooks or [], parameters, output):
        raise typer.Exit(1)


def _parse_assignments(assignments: list[str]) -> dict[str, str]:
    for assignment in assignments:
        if "=" not in assignment:
            raise InputError(f"--set takes KEY=VALUE, such as steps=500, not {assignment!r}.")
    pairs = (assignment.split("=", 1) for assignment in assignments)
    return {name.strip(): value.strip() for name, value in pairs}


def main() -> None:
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    try:
        app(prog_name="mbdg-repro")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
