"""Commands on one dataset or one run, and the arguments that all commands share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import mbdg_repro
from mbdg_repro.errors import parse_pairs

if TYPE_CHECKING:
    from mbdg_repro.data import Benchmark

Data = Annotated[
    str,
    Argument(
        help="A folder, a CSV or TSV manifest, or a name: colored-mnist or rotated-mnist (add -5k "
        "for the installed digits), pacs, vlcs, camelyon17, camelyon17-wilds, fmow-wilds."
    ),
]
Profile = Annotated[str, Option(help="smoke, laptop, foundation, scratch or paper.")]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
ClassMap = Annotated[
    list[str] | None,
    Option("--map-class", metavar="OLD=NEW", help="Rename a class. OLD may be DOMAIN/CLASS."),
]
Skip = Annotated[bool, Option("--skip-unreadable", help="Leave out images that cannot be read.")]


def load_data(data: str, class_map: list[str] | None, skip_unreadable: bool) -> "Benchmark":
    renames = parse_pairs("--map-class", class_map)
    return mbdg_repro.load(data, class_map=renames, skip_unreadable=skip_unreadable)


def train(
    data: Data,
    algorithm: Annotated[str, Option(help="Such as erm, mbdg or ddg-aug.")],
    hold_out: Annotated[
        list[str] | None, Option(help="The domain to test on, such as --hold-out=-90%.")
    ] = None,
    profile: Profile = "laptop",
    trial: Annotated[int, Option(help="Decides the data, the splits and every draw.")] = 0,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Such as steps=500 or transformation=known."),
    ] = None,
    class_map: ClassMap = None,
    skip_unreadable: Skip = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Train one run. A finished run is reused, and an interrupted one resumes."""
    from mbdg_repro.runs.results import label

    settings = parse_pairs("--set", assignments)
    benchmark = load_data(data, class_map, skip_unreadable)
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


def inspect(data: Data, class_map: ClassMap = None, as_json: Json = False) -> None:
    """Count a dataset's images, and list unreadable ones and those found in two domains."""
    from mbdg_repro.data import images

    report = images.inspect(load_data(data, class_map, skip_unreadable=True))
    print(json.dumps(report) if as_json else images.describe(report))


def predict(
    run: Annotated[str, Argument(help="The name or the folder of a finished run.")],
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    skip_unreadable: Skip = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Print each image's path, predicted label and its probability, as CSV."""
    from mbdg_repro.report.tables import to_csv

    rows = mbdg_repro.open_run(run).predict(images, skip_unreadable=skip_unreadable, device=device)
    print(json.dumps(rows.to_dict("records")) if as_json else to_csv(rows).removesuffix("\n"))


def download(
    name: Annotated[str, Argument(help="mnist, pacs, vlcs, camelyon17 or fmow-wilds.")],
    archive: Annotated[
        Path | None, Option(help="Install from this zip, tar or parquet file instead.")
    ] = None,
    url: Annotated[str | None, Option(help="Fetch such a file from this address instead.")] = None,
) -> None:
    """Put a dataset under MBDG_DATA, and print its folder. An interrupted download resumes."""
    from mbdg_repro.data.download import download

    print(download(name, archive, url))
