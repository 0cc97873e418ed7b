"""The arguments that several commands share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import update_wrapper
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import mbdg_repro
from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.assignments import parse_pairs

if TYPE_CHECKING:
    from mbdg_repro.experiments.datasets import Benchmark

Data = Annotated[
    str,
    Argument(
        help="A folder, a manifest, or a name: colored-mnist or rotated-mnist (add -5k "
        "for the installed digits), pacs, vlcs, camelyon17, camelyon17-wilds, fmow-wilds."
    ),
]
Profile = Annotated[str, Option(help="smoke, laptop, foundation, finetune, scratch, gpu or paper.")]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
ClassMap = Annotated[
    list[str] | None,
    Option("--map-class", metavar="OLD=NEW", help="Rename a class. OLD may be DOMAIN/CLASS."),
]
Skip = Annotated[bool, Option("--skip-unreadable", help="Leave out images that cannot be read.")]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=NAME",
        help="For path, label, domain, split or group.",
    ),
]
Pool = Annotated[
    bool, Option("--pool-splits", help="Ignore the data's train, val and test, and split it anew.")
]
GroupsByDomain = Annotated[
    bool, Option("--groups-by-domain", help="Each domain numbers its patients or slides anew.")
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
    Option(metavar="KEY=VALUE", help="An option of sbatch, such as gpus=1 or exclusive."),
]
RunName = Annotated[str, Argument(help="The name or the folder of a finished run.")]
Selection = Annotated[
    str | None, Option(help="The rule that picks the checkpoint. Default: the last step.")
]
Plugins = Annotated[
    list[str] | None,
    Option("--plugin", metavar="FILE_OR_MODULE", help="Your own algorithm, G or backbone."),
]
Positive = Annotated[
    str | None, Option(metavar="CLASS", help="Of two classes: the one that is looked for.")
]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a report there too.")]


def load_plugins(plugins: list[str] | None) -> None:
    for plugin in plugins or []:
        mbdg_repro.load_plugin(plugin)


def names_in(*lists: list[str] | None) -> list[str]:
    return [name for texts in lists for text in texts or [] for name in text.split(",")]


def require_a_file_name(path: Path | None) -> None:
    """Refuse a folder as the file to write, before any work is done."""
    if path is not None and path.expanduser().is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")


@dataclass(frozen=True)
class Reading:
    """How DATA is read. Each field is an option of every command that takes DATA."""

    class_map: ClassMap = None
    column: Columns = None
    layout: Layout = None
    white: White = None
    pool_splits: Pool = False
    groups_by_domain: GroupsByDomain = False

    def load(self, data: str, skip_unreadable: bool) -> "Benchmark":
        columns = parse_pairs("--column", self.column)
        if any(text.count("=") > 1 for text in self.class_map or []) and Path(data).exists():
            from mbdg_repro.applied.images.layouts.classes import split_renames
            from mbdg_repro.applied.images.opening import own_table

            renames = split_renames(self.class_map or [], own_table(data, columns, self.layout))
        else:
            renames = parse_pairs("--map-class", self.class_map)
        options: dict[str, Any] = vars(self) | {"class_map": renames, "columns": columns}
        del options["column"]
        return mbdg_repro.load(data, skip_unreadable=skip_unreadable, **options)


def reads_data(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `Reading` in place of the command's first parameter."""
    shared = signature(Reading).parameters
    _, *others = signature(command).parameters.values()

    def with_options(**arguments: Any) -> None:
        reading = Reading(**{name: arguments.pop(name) for name in shared})
        command(reading, **arguments)

    update_wrapper(with_options, command, assigned=("__name__", "__doc__"))
    parameters = [*others, *shared.values()]
    with_options.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {
        parameter.name: parameter.annotation for parameter in parameters
    }
    return with_options
