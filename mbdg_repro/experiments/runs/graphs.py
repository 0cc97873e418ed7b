"""Replaying MUNIT's whole step as one CUDA graph.

That step is thousands of tiny kernels, and Python takes far longer to issue them than the card to
run them. A graph is a recording of those kernels, which one call starts again.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mbdg_repro.core.methods.base import Algorithm, Terms
from mbdg_repro.core.methods.munit import MUNIT
from mbdg_repro.experiments.runs.passes import replacing

PLAIN_STEPS = 2
"""Before a recording. They make Adam's moments and cuDNN's plans, which must outlive it."""


@contextmanager
def replaying(munit: Algorithm) -> Iterator[None]:
    assert isinstance(munit, MUNIT)
    for optimizer in munit.optimizers.values():
        for group in optimizer.param_groups:
            group["capturable"] = True
    with replacing(munit, "descend_on", Replay(munit)), torch.cuda.device(munit.device):
        yield


class Replay:
    """Stands in for `descend_on`. A recording has one learning rate, so a new rate gets another."""

    def __init__(self, munit: MUNIT) -> None:
        self.descend_on = munit.descend_on
        self.rate_factor = munit.rate_factor
        self.stream = torch.cuda.Stream(munit.device)
        self.plain_steps = 0
        self.recorded_rate: float | None = None

    def __call__(self, *inputs: Tensor, step: int) -> Terms:
        if self.plain_steps < PLAIN_STEPS:
            self.plain_steps += 1
            return self._plain(inputs, step)
        if self.rate_factor(step) != self.recorded_rate:
            self._record(inputs, step)
        for place, given in zip(self.inputs, inputs, strict=True):
            place.copy_(given)
        self.graph.replay()
        return dict(zip(self.names, self.values.clone(), strict=True))

    def _plain(self, inputs: tuple[Tensor, ...], step: int) -> Terms:
        """On the stream that will record, since each stream has workspaces of its own."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            terms = self.descend_on(*inputs, step=step)
        torch.cuda.synchronize()
        return terms

    def _record(self, inputs: tuple[Tensor, ...], step: int) -> None:
        """Recording runs nothing, so no weight changes."""
        torch.cuda.synchronize()
        self.inputs = [given.clone() for given in inputs]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
            terms = self.descend_on(*self.inputs, step=step)
            self.values = torch.stack(list(terms.values())).detach()
        self.names = list(terms)
        self.recorded_rate = self.rate_factor(step)
