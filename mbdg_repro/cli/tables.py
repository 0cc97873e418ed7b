"""Commands that produce tables and figures."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import mbdg_repro
from mbdg_repro.cli.options import (
    Assignments,
    Data,
    Device,
    Executor,
    Plugins,
    Profile,
    Reading,
    Skip,
    Slurm,
    Workers,
    load_plugins,
    names_in,
    reads_data,
)
from mbdg_repro.core.errors import InputError, RunError, require_choice
from mbdg_repro.experiments.assignments import parse_flags, parse_pairs

if TYPE_CHECKING:
    import pandas as pd

    from mbdg_repro.experiments.tables.tables import Table

RULES = (
    "last-step, training-domain, leave-one-domain-out, oracle, transformed-validation, or for the "
    "-wilds datasets ood-validation."
)
FORMATS = ("markdown", "csv", "latex")
Format = Annotated[str, Option("--format", help="markdown, csv or latex.")]


@reads_data
def sweep(
    reading: Reading,
    data: Data,
    algorithm: Annotated[list[str], Option(help="One or more, such as erm irm mbdg.")],
    selection: Annotated[str, Option(help=RULES)],
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    hold_out: Annotated[
        list[str] | None, Option(help="A domain to report. Default: each in its turn.")
    ] = None,
    profile: Profile = "laptop",
    draws: Annotated[int | None, Option(help="Of hyperparameters. Default: the profile's.")] = None,
    trials: Annotated[int | None, Option(help="Default: the profile's.")] = None,
    first_trial: Annotated[int, Option(help="Such as 100, to develop settings on.")] = 0,
    assignments: Assignments = None,
    executor: Executor = "local",
    workers: Workers = None,
    slurm: Slurm = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs and their time.")] = False,
    form: Format = "markdown",
    skip_unreadable: Skip = False,
    device: Device = "auto",
    plugin: Plugins = None,
) -> None:
    """Make the runs that a selection rule needs, and print the table. Nothing is run twice."""
    require_choice("format", form, FORMATS)
    load_plugins(plugin)
    result = mbdg_repro.sweep(
        reading.load(data, skip_unreadable),
        names_in(algorithm, more),
        selection,
        hold_out=hold_out or (),
        profile=profile,
        draws=draws,
        trials=trials,
        first_trial=first_trial,
        settings=parse_pairs("--set", assignments),
        executor=executor,
        workers=workers,
        slurm=parse_flags(slurm),
        device=device,
        dry_run=dry_run,
    )
    if dry_run:
        _print_plan(result.runs, result.pace)
        return
    _print_tables([result.table], form)
    if result.failures:
        raise RunError(f"{len(result.failures)} of the runs failed. Launch again to retry them.")


def table(
    folders: Annotated[
        list[Path],
        Argument(metavar="DIR...", help="MBDG_HOME, a folder of figures, or DomainBed's output."),
    ],
    selection: Annotated[str | None, Option(help=f"{RULES} Default: all but last-step.")] = None,
    dataset: Annotated[list[str] | None, Option(help="One to show. Default: all.")] = None,
    hold_out: Annotated[list[str] | None, Option(help="A domain to show. Default: all.")] = None,
    row: Annotated[
        list[str] | None, Option(help="An algorithm or a label to show. Default: all.")
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="ROW", help="Give each row's paired difference from this one.")
    ] = None,
    form: Format = "markdown",
) -> None:
    """Print the results of finished runs: a table for each dataset and profile."""
    require_choice("format", form, FORMATS)
    tables = mbdg_repro.table(
        folders,
        selection,
        datasets=dataset or (),
        hold_out=hold_out or (),
        rows=row or (),
        baseline=baseline,
    )
    _print_tables(tables, form)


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
    dry_run: Annotated[
        bool, Option("--dry-run", help="Train nothing, and print what the missing runs will cost.")
    ] = False,
    speed: Annotated[
        float | None, Option(metavar="TFLOPS", help="For --dry-run: plan for a device this fast.")
    ] = None,
    memory: Annotated[
        float | None, Option(metavar="GB", help="For --dry-run: plan for a GPU of this size.")
    ] = None,
    retrain: Annotated[
        bool, Option("--retrain", help="Take no run from the records. The store still serves.")
    ] = False,
) -> None:
    """Run notebooks. smoke redraws the records. laptop trains what they lack, into figures/."""
    from mbdg_repro.notebook.reproduce import plan_all, reproduce_all

    parameters = {"profile": profile, "device": device} | parse_pairs("--set", assignments)
    if dry_run:
        print(plan_all(notebooks or [], parameters, output, retrain, speed, memory))
    elif speed is not None or memory is not None:
        raise InputError("--speed and --memory only change an estimate. Give --dry-run too.")
    elif not reproduce_all(notebooks or [], parameters, output, retrain):
        raise typer.Exit(1)


def _print_tables(tables: list["Table"], form: str) -> None:
    import pandas as pd

    from mbdg_repro.experiments.tables.tables import to_csv

    if form == "csv":
        print(to_csv(pd.concat([table.numbers for table in tables])), end="")
    else:
        print(*(getattr(table, f"to_{form}")() for table in tables), sep="\n", end="")


def _print_plan(runs: "pd.DataFrame", pace: str) -> None:
    from mbdg_repro.experiments.tables.tables import duration

    times = [duration(seconds) if seconds else "" for seconds in runs["seconds"]]
    print(runs.drop(columns="seconds").assign(estimate=times).to_string(index=False))
    missing = int((runs["state"] != "done").sum())
    print(f"\n{len(runs)} runs: {(runs['state'] == 'done').sum()} done, {missing} to make.")
    if missing:
        total = duration(runs["seconds"].sum())
        print(f"Rough time: {total} at {pace}. The workers share it.")
