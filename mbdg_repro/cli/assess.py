"""Commands that choose a model, and that probe one."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import mbdg_repro
from mbdg_repro.cli.models import checked_white
from mbdg_repro.cli.options import (
    Assignments,
    Data,
    Device,
    Executor,
    Json,
    Plugins,
    Positive,
    Reading,
    Report,
    Selection,
    Skip,
    Slurm,
    Trial,
    Workers,
    load_plugins,
    names_in,
    reads_data,
    require_a_file_name,
)
from mbdg_repro.experiments.assignments import parse_flags, parse_pairs

if TYPE_CHECKING:
    from mbdg_repro.applied.assess.comparison import Comparison
    from mbdg_repro.applied.assess.findings import Audit
    from mbdg_repro.experiments.datasets import Benchmark


@reads_data
def compare(
    reading: Reading,
    data: Data,
    more: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    algorithm: Annotated[list[str] | None, Option(help="Default: erm and mbdg.")] = None,
    hold_out: Annotated[
        list[str] | None, Option(help="A domain to report. It has no part in the choice.")
    ] = None,
    profile: Annotated[
        list[str] | None, Option(help="A network to try, such as foundation or finetune.")
    ] = None,
    trial: Trial = 0,
    assignments: Assignments = None,
    sensitivity: Annotated[
        float | None, Option(help="The share of the --positive class to find, such as 0.95.")
    ] = None,
    positive: Positive = None,
    report: Report = None,
    executor: Executor = "local",
    workers: Workers = None,
    slurm: Slurm = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the cost, and stop.")] = False,
    skip_unreadable: Skip = False,
    device: Device = "auto",
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    """Try a few models on domains that they did not train on, and train the one to ship."""
    require_a_file_name(report)
    load_plugins(plugin)
    result = mbdg_repro.compare(
        reading.load(data, skip_unreadable),
        names_in(algorithm, more),
        hold_out=hold_out,
        profiles=names_in(profile),
        trial=trial,
        settings=parse_pairs("--set", assignments),
        sensitivity=sensitivity,
        positive=positive,
        executor=executor,
        workers=workers,
        slurm=parse_flags(slurm),
        device=device,
        dry_run=dry_run,
    )
    if result is not None:
        _deliver(result, report, as_json)


@reads_data
def audit(
    reading: Reading,
    model: Annotated[str, Argument(metavar="RUN_OR_MODEL", help="A run, or an exported file.")],
    data: Data,
    transformation: Annotated[
        list[str] | None,
        Option(help="A G. Default: the run's own, hue, colour, stain, b+c and ra-geom."),
    ] = None,
    images: Annotated[int, Option(help="The most to draw from each domain.")] = 200,
    selection: Selection = None,
    report: Report = None,
    skip_unreadable: Skip = False,
    device: Device = "auto",
    plugin: Plugins = None,
    as_json: Json = False,
) -> None:
    """Measure how often each transformation G flips a prediction. A flat folder needs no labels."""
    from mbdg_repro.applied.images.opening import Unlabelled, is_flat

    require_a_file_name(report)
    load_plugins(plugin)
    if is_flat(data):
        benchmark: Benchmark = Unlabelled(data, skip_unreadable, checked_white(reading.white))
    else:
        benchmark = reading.load(data, skip_unreadable)
    result = mbdg_repro.audit(
        model,
        benchmark,
        names_in(transformation),
        images=images,
        selection=selection,
        device=device,
    )
    _deliver(result, report, as_json)


def _deliver(result: "Comparison | Audit", report: Report, as_json: bool) -> None:
    print(json.dumps(result.summary()) if as_json else result, flush=True)
    if report is not None:
        result.report(report)
        print(f"The report is in {report.expanduser().absolute()}", file=sys.stderr)
