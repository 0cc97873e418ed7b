"""The arguments that several commands share."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import mbdg_repro
from mbdg_repro.pairs import parse_pairs

if TYPE_CHECKING:
    from mbdg_repro.data import Benchmark

Data = Annotated[
    str,
    Argument(
        help="A folder, a CSV or TSV manifest, or a name: colored-mnist or rotated-mnist (add -5k "
        "for the installed digits), pacs, vlcs, camelyon17, camelyon17-wilds, fmow-wilds."
    ),
]
Profile = Annotated[str, Option(help="smoke, laptop or paper.")]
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
