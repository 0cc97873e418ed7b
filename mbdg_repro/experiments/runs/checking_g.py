"""Checking the G that a run learned or was trained with, on that run's training images."""

import torch

from mbdg_repro.core.generator_checks import GeneratorChecks
from mbdg_repro.core.seeding import stream
from mbdg_repro.core.transformations.authors import AuthorsG
from mbdg_repro.core.transformations.base import Transformation
from mbdg_repro.core.transformations.learned import Restyling
from mbdg_repro.core.transformations.quality import IMAGES, check_transformation
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.spec import RunSpec

FEWEST_IMAGES = 32
MOST_PIXELS = 2**24
"""Of all the checked images together."""


def checks_of(
    G: Transformation | None, spec: RunSpec, data: Benchmark, device: torch.device
) -> GeneratorChecks | None:
    """Of the learned network in G, if it has one. A fixed G need not change any colour."""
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
