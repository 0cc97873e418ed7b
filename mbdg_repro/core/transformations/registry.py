"""Every G by its name, ours and a plug-in's alike. Names that are joined by + form a chain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.transformations.base import Transformation
from mbdg_repro.core.transformations.chain import Chain
from mbdg_repro.core.transformations.function import ImageFunction, OwnTransformation
from mbdg_repro.experiments.plugins import note_code
from mbdg_repro.experiments.spec import GENERATOR, OWN, VALIDATION_GENERATOR, RunSpec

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
        note_code("G", name, definition)
        return definition

    return register


def links_of(name: str | None) -> dict[str, Kind]:
    """The G of a chain in order. The longest name wins, since b+c is one."""
    if name is None:
        return {}
    if name.startswith(OWN):
        return {name: Kind()}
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


def fitting(families: Sequence[str]) -> list[str]:
    """The names of the G that were written for this very benchmark."""
    return [name for name, kind in TRANSFORMATIONS.items() if families[-1] in kind.benchmarks]


def fixed_transformations() -> dict[str, Transformation]:
    """Every G that needs no run and fits any data."""
    made = {name: kind.definition for name, kind in TRANSFORMATIONS.items()}
    return {name: G for name, G in made.items() if isinstance(G, Transformation)}


def require_fitting(name: str, strength: float, families: Sequence[str]) -> None:
    links = links_of(name)
    for link, kind in links.items():
        if kind.benchmarks and link not in fitting(families):
            raise InputError(f"The {link} G is only for {' and '.join(kind.benchmarks)}.")
    if strength != 1 and not any(kind.strength for kind in links.values()):
        able = ", ".join(sorted(link for link, kind in TRANSFORMATIONS.items() if kind.strength))
        raise InputError(
            f"The {name.rstrip(':')} G has no strength. Leave that out, or choose from: {able}."
        )


def can_aim(spec: RunSpec) -> bool:
    """Whether its G can send an image to a given domain. Chains and stored draws cannot."""
    links = links_of(spec.transformation).values()
    return [kind.aims for kind in links] == [True] and not spec.stored_draws


def learning(name: str | None, pixels: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """For each link that is learned: the algorithm of its run, and that run's settings."""
    return {
        link: (kind.learned_by, {"pixels": pixels} if kind.learned_at_run_size else {})
        for link, kind in links_of(name).items()
        if kind.learned_by
    }


def roles_of_g(spec: RunSpec) -> dict[str, str]:
    """For each learned link of a run's G: the role under which the run needs that link's run."""
    first = GENERATOR if spec.transformation else VALIDATION_GENERATOR
    links = enumerate(learning(spec.name_of_g, spec.pixels))
    return {link: f"{first} of {link}" if position else first for position, link in links}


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


def transformation_of(
    spec: RunSpec,
    sources: Sequence[str],
    learned_by: Callable[[RunSpec], Transformation],
    function: ImageFunction | None,
) -> Transformation | None:
    """The G that `spec` trains with or is validated under. `learned_by` opens a run's G."""
    if spec.name_of_g is None:
        return None
    learned = {link: learned_by(spec.needs[role]) for link, role in roles_of_g(spec).items()}
    return make_transformation(
        spec.name_of_g,
        spec.strength,
        dataset=spec.dataset,
        sources=sources,
        learned=learned,
        function=function,
    )


def _is_reserved(name: str) -> bool:
    """A plug-in may replace a fixed G of ours. Profiles and benchmarks count on the others."""
    kind = TRANSFORMATIONS.get(name, Kind())
    is_fixed = not (kind.learned_by or kind.benchmarks)
    return not is_fixed and kind.definition.__module__.startswith("mbdg_repro.")


def _from_function(name: str, function: ImageFunction | None) -> Transformation:
    if function is None:
        raise InputError(
            f"G is your own ({name}), and its code is not stored. Hand it to "
            "fit(..., transformation=)."
        )
    return OwnTransformation(function)
