"""Giving a new learner what its spec names: its data and its generators."""

from collections.abc import Callable

from torch import nn

from mbdg_repro.algorithms import Algorithm, Learner, Task
from mbdg_repro.data import Benchmark, Domain, Sources
from mbdg_repro.errors import InputError
from mbdg_repro.spec import RunSpec
from mbdg_repro.transformations import Transformation
from mbdg_repro.transformations.fixed import FIXED
from mbdg_repro.transformations.known import KNOWN
from mbdg_repro.transformations.own import ImageFunction, OwnTransformation


def task_of(spec: RunSpec, data: Benchmark, backbone: nn.Module | None = None) -> Task:
    return Task(data.channels, data.classes, data.sources(spec.held_out), backbone)


def domains_of(learner: Learner, data: Benchmark) -> tuple[Sources, list[Domain]]:
    """What `learner` trains on, and what it is scored on. Only a classifier is scored."""
    spec, names = learner.spec, learner.task.sources
    domains = [data.domain(name, spec.trial, spec.pixels) for name in names]
    sources = Sources(domains, spec.trial, learner.needs_partners, spec.augmentation != "none")
    if not isinstance(learner, Algorithm):
        return sources, []
    others = [data.domain(n, spec.trial, spec.pixels) for n in data.domains if n not in names]
    return sources, domains + others


def connect(
    learner: Learner,
    data: Benchmark,
    trained: Callable[[RunSpec], Learner],
    function: ImageFunction | None = None,
) -> Transformation | None:
    """Hand `learner` its generator or G, and return the G that its validation is scored under.

    `trained` gives the networks of a prerequisite run, and `function` is the user's own G.
    """
    spec = learner.spec

    def named(name: str) -> Transformation:
        if name == "known":
            return KNOWN[data.families[-1]](learner.task.sources)
        if name in FIXED:
            return FIXED[name]
        if function is None:
            raise InputError(
                f"G is your own ({name}). Hand the function to fit(..., transformation=)."
            )
        return OwnTransformation(function)

    if spec.generator is not None:
        learner.use_generator(trained(spec.generator))
    elif spec.transformation is not None:
        learner.transformation = named(spec.transformation)

    if spec.transformation is not None:
        return learner.transformation
    if spec.validation_generator is not None:
        return trained(spec.validation_generator).as_transformation()
    return None if spec.validate_under is None else named(spec.validate_under)
