"""Checking a notebook's plain PyTorch against the library, step by step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from mbdg_repro.core.batch import Batch
from mbdg_repro.core.methods import Algorithm
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.datasets import Sources, load
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.runs.plan import plan
from mbdg_repro.experiments.runs.trainer import Trainer


def untrained(dataset: str, algorithm: str, **settings: Any) -> tuple[Algorithm, list[Batch]]:
    """The library's smallest learner and three batches, in float64 so that rounding hides nothing.

    They start at step 1, since step 0 also sets a decoder's output to the images' mean colour.
    """
    data = load(dataset)
    spec = plan(data, algorithm, data.domains[-1], profile="smoke", settings=settings)
    trainer = Trainer(data, CPU)
    learner = trainer.untrained(inputs_of(spec)).double().train()
    if spec.generator is not None:
        learner.transformation = (
            trainer.untrained(inputs_of(spec.generator)).double().as_transformation()
        )
    domains = [data.domain(name, 0, spec.pixels) for name in learner.task.sources]
    batches = (Sources(domains, 0, partners=True).batch(step, 4) for step in (1, 2, 3))
    return learner, [b._map(lambda t: t.double() if t.is_floating_point() else t) for b in batches]


def assert_same_steps(
    step: Callable[[Batch], object],
    weights: Iterable[torch.Tensor],
    learner: Algorithm,
    batches: Iterable[Batch],
) -> str:
    """`step` trains `weights`, which start as the learner's. Both get the same random draws."""
    ours = list(weights)
    theirs = [weight for weight in learner.parameters() if weight.requires_grad]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(theirs).detach(), ours)
    start = nn.utils.parameters_to_vector(theirs)
    for batch in batches:
        for take in (step, learner.update):
            with seeded(batch.step):
                take(batch)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)
    assert not start.equal(nn.utils.parameters_to_vector(ours)), "nothing was trained"
    return f"All {len(start):,} weights equal the library's after each step."
