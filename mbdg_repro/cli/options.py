"""The arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import mbdg_repro
from mbdg_repro.errors import InputError, parse_pairs

if TYPE_CHECKING:
    from mbdg_repro.data import Benchmark

Data = Annotated[
    str,
    Argument(
        help="A folder, a manifest, or a name: colored-mnist or rotated-mnist (add -5k "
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
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="ROLE=NAME", help="A manifest's column for path, label or domain."),
]
Layout = Annotated[
    str | None, Option(help="What each level of folders is, such as domain/split/class.")
]
White = Annotated[
    str | None, Option(help="The value that is white in 16-bit images, or own for each one's.")
]
Trial = Annotated[int, Option(help="Decides the data, the splits and every draw.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Fix a setting, for the algorithms that have it."),
]
Executor = Annotated[str, Option(help="local or slurm.")]
Workers = Annotated[int | None, Option(help="The most runs at once.")]
Slurm = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="An option of sbatch, such as gpus=1 or time=120."),
]
RunName = Annotated[str, Argument(help="The name or the folder of a finished run.")]
Selection = Annotated[
    str | None, Option(help="The rule that picks the checkpoint. Default: the last step.")
]
Plugins = Annotated[
    list[str] | None,
    Option("--plugin", metavar="FILE_OR_MODULE", help="Your own algorithm, G or backbone."),
]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a report there too.")]


def load_plugins(plugins: list[str] | None) -> None:
    for plugin in plugins or []:
        mbdg_repro.load_plugin(plugin)


def names_in(*lists: list[str] | None) -> list[str]:
    return [name for given in lists for each in given or [] for name in each.split(",")]


def require_a_file_name(path: Path | None) -> None:
    """Before the work, and not after it."""
    if path is not None and path.expanduser().is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")


def load_data(
    data: str,
    class_map: ClassMap,
    skip_unreadable: bool,
    column: Columns,
    layout: Layout,
    white: White,
) -> "Benchmark":
    renames, columns = parse_pairs("--map-class", class_map), parse_pairs("--column", column)
    if class_map and any(text.count("=") > 1 for text in class_map) and Path(data).exists():
        from mbdg_repro.data.catalog import own_listing
        from mbdg_repro.data.listing import split_renames

        renames = split_renames(class_map, own_listing(data, columns, layout))
    how: dict[str, Any] = {"columns": columns, "layout": layout, "white": white}
    return mbdg_repro.load(data, class_map=renames, skip_unreadable=skip_unreadable, **how)
