"""Every G by its name, ours and a plug-in's alike. Names that are joined by + form a chain."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from .. import BUILT_IN, announce
from ..errors import InputError, require_choice
from .base import Chain, Transformation
from .function import ImageFunction, OwnTransformation

OWN = "own:"
"""How the name of a user's own G or backbone begins."""
FILE = "file:"
"""How the name of a G from a file begins."""
Definition = TypeVar("Definition", bound=Callable[..., Any])


@dataclass(frozen=True)
class Kind:
    """What planning must know of a G. See `register_transformation`."""

    definition: Any = None
    learned_by: str | None = None
    learned_at_run_size: bool = False
    aims: bool = False
    strength: str | None = None
    benchmarks: tuple[str, ...] = ()
    does: str = "is your own"


TRANSFORMATIONS: dict[str, Kind] = {}


def register_transformation(
    name: str,
    *,
    learned_by: str | None = None,
    learned_at_run_size: bool = False,
    aims: bool = False,
    strength: str | None = None,
    benchmarks: tuple[str, ...] = (),
    does: str = Kind.does,
) -> Callable[[Definition], Definition]:
    """Decorates an `ImageFunction`, or a subclass of `Transformation` that takes no argument.

    Args:
        learned_by: the algorithm whose run gives this G, through its `as_transformation`.
        learned_at_run_size: whether that run takes the classifier's `pixels`.
        aims: whether it has `codes_towards`, which per-domain constraints need.
        strength: if it has `at_strength`, what that means.
        benchmarks: the only ones that it fits. It is then a function of the dataset's name and
            the source domains, which gives the G.
        does: what it does to an image, for reports. It follows the G's name in a sentence.
    """

    def register(definition: Definition) -> Definition:
        if not isinstance(name, str) or not name or ":" in name or _is_reserved(name):
            raise InputError(f"A G cannot be called {name!r}. Give it a plain, new name.")
        made: Any = definition
        if not (learned_by or benchmarks):
            made = definition() if isinstance(definition, type) else definition
            made = made if isinstance(made, Transformation) else OwnTransformation(made)
        kind = Kind(made, learned_by, learned_at_run_size, aims, strength, benchmarks, does)
        TRANSFORMATIONS[name] = kind
        announce("G", name, definition)
        return definition

    return register


def links_of(name: str | None) -> dict[str, Kind]:
    """The G of a chain in order. The longest name wins, since b+c is one."""
    if name is None:
        return {}
    if name.startswith(OWN):
        return {name: Kind()}
    if name.startswith(FILE):
        return {name: Kind(does="is from a file")}
    links = {}
    words = name.split("+")
    while words:
        starts = ("+".join(words[:count]) for count in range(len(words), 0, -1))
        link = next((start for start in starts if start in TRANSFORMATIONS), words[0])
        require_choice("transformation", link, sorted(TRANSFORMATIONS))
        if link in links:
            raise InputError(f"The chain {name} has {link} twice. Leave one out.")
        links[link] = TRANSFORMATIONS[link]
        words = words[link.count("+") + 1 :]
    return links


def in_words(name: str) -> str:
    """A sentence on what a G does, link by link."""
    steps = [kind.does for kind in links_of(name).values()]
    return f"The G called {name} {', then '.join(steps)}."


def fixed_transformations() -> dict[str, Transformation]:
    """Every G that needs no run and fits any data."""
    made = {name: kind.definition for name, kind in TRANSFORMATIONS.items()}
    return {name: G for name, G in made.items() if isinstance(G, Transformation)}


def require_strength(name: str, strength: float) -> None:
    if not 0 < strength < math.inf:
        raise InputError(f"The strength must be a number above 0, and not {strength}.")
    if strength != 1 and not any(kind.strength for kind in links_of(name).values()):
        able = ", ".join(sorted(link for link, kind in TRANSFORMATIONS.items() if kind.strength))
        raise InputError(
            f"The {name.partition(':')[0]} G has no strength. Leave that out, or choose from: "
            f"{able}."
        )


def make_transformation(
    name: str,
    strength: float = 1.0,
    *,
    dataset: str = "",
    sources: Sequence[str] = (),
    learned: Mapping[str, Transformation] | None = None,
    function: ImageFunction | None = None,
) -> Transformation:
    """The caller brings the `learned` links, and the `function` of a G that is the user's own."""
    links = []
    for link, kind in links_of(name).items():
        if kind.learned_by:
            G = (learned or {})[link]
        elif kind.benchmarks:
            G = kind.definition(dataset, sources)
        else:
            G = kind.definition or _from_function(link, function)
        links.append(G.at_strength(strength) if kind.strength and strength != 1 else G)
    return links[0] if len(links) == 1 else Chain(links)


def _is_reserved(name: str) -> bool:
    """A plug-in may replace a fixed G of ours. Profiles and benchmarks count on the others."""
    kind = TRANSFORMATIONS.get(name, Kind())
    is_fixed = not (kind.learned_by or kind.benchmarks)
    return not is_fixed and name in BUILT_IN["G"]


def _from_function(name: str, function: ImageFunction | None) -> Transformation:
    if function is None:
        raise InputError(
            f"G is your own ({name}), and its code is not stored. Hand it to "
            "fit(..., transformation=)."
        )
    return OwnTransformation(function)
