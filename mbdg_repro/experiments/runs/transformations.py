"""The G of a run: whether it fits, the runs that learn it, building it, and checking it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.generator_checks import GeneratorChecks
from mbdg_repro.core.seeding import stream
from mbdg_repro.core.settings import GENERATOR
from mbdg_repro.core.transformations.authors import AuthorsG
from mbdg_repro.core.transformations.base import Transformation
from mbdg_repro.core.transformations.files import is_a_path
from mbdg_repro.core.transformations.function import ImageFunction
from mbdg_repro.core.transformations.learned import Restyling
from mbdg_repro.core.transformations.quality import IMAGES, check_transformation
from mbdg_repro.core.transformations.registry import (
    TRANSFORMATIONS,
    links_of,
    make_transformation,
    require_strength,
)
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.runs.saved_g import saved_g
from mbdg_repro.experiments.spec import VALIDATION_GENERATOR, RunSpec
from mbdg_repro.experiments.store.folder import RunFolder

FEWEST_IMAGES = 32
MOST_PIXELS = 2**24
"""Of all the checked images together."""


def fitting(families: Sequence[str]) -> list[str]:
    """The names of the G that were written for this very benchmark."""
    return [name for name, kind in TRANSFORMATIONS.items() if families[-1] in kind.benchmarks]


def require_fitting(name: str, strength: float, families: Sequence[str]) -> None:
    for link, kind in links_of(name).items():
        if kind.benchmarks and link not in fitting(families):
            raise InputError(f"The {link} G is only for {' and '.join(kind.benchmarks)}.")
    require_strength(name, strength)


def can_aim(spec: RunSpec) -> bool:
    """Whether its G can send an image to a given domain. Chains and stored draws cannot."""
    links = links_of(spec.transformation).values()
    return [kind.aims for kind in links] == [True] and not spec.stored_draws


def learning(name: str | None, pixels: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """For each link that is learned: the algorithm of its run, and that run's settings."""
    return {
        link: (kind.learned_by, {"pixels": pixels} if kind.learned_at_run_size else {})
        for link, kind in links_of(None if is_a_path(name) else name).items()
        if kind.learned_by
    }


def roles_of_g(spec: RunSpec) -> dict[str, str]:
    """For each learned link of a run's G: the role under which the run needs that link's run."""
    first = GENERATOR if spec.transformation else VALIDATION_GENERATOR
    links = enumerate(learning(spec.name_of_g, spec.pixels))
    return {link: f"{first} of {link}" if position else first for position, link in links}


def transformation_of(
    spec: RunSpec,
    sources: Sequence[str],
    learned_by: Callable[[RunSpec], Transformation],
    function: ImageFunction | None,
    folder: RunFolder | None = None,
) -> Transformation | None:
    """The G that `spec` trains with or is validated under. `learned_by` opens a run's G."""
    if spec.name_of_g is None:
        return None
    if spec.transformation_file is not None:
        return saved_g(spec, folder or RunFolder.of(spec.key))
    learned = {link: learned_by(spec.needs[role]) for link, role in roles_of_g(spec).items()}
    return make_transformation(
        spec.name_of_g,
        spec.strength,
        dataset=spec.dataset,
        sources=sources,
        learned=learned,
        function=function,
    )


def checks_of(
    G: Transformation | None, spec: RunSpec, data: Benchmark, device: torch.device
) -> GeneratorChecks | None:
    """The checks of the learned network in G, if it has one. A fixed G is not checked."""
    learned = [link for link in G.modules() if isinstance(link, Restyling | AuthorsG)] if G else []
    if not learned:
        return None
    domains = data.sources_for(spec)
    trained_on = spec.steps * spec.batch_size * len(domains)  # The check costs less than the run.
    count = max(FEWEST_IMAGES, min(IMAGES, trained_on, MOST_PIXELS // spec.pixels**2))
    images = []
    for domain in domains:
        order = torch.randperm(len(domain.train), generator=stream("checks of G", domain.name))
        images.append(domain.train[order[: max(1, count // len(domains))]].images(device))
    return check_transformation(learned[0].to(device), torch.cat(images))
