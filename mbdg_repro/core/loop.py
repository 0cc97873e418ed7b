"""A plain training loop and its progress bar. The caller scores and saves between the steps."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from .batch import Batch
from .methods.base import Algorithm, Terms
from .seeding import seeded

TO_TERMINAL = "MBDG_PROGRESS_TO_TERMINAL"
"""Set for the kernels that `reproduce` starts, whose notebook nobody is watching."""


def take_step(algorithm: Algorithm, batch: Batch) -> Terms:
    """Take one step. Its draws depend on the trial and the step, so a resumed loop repeats them."""
    with seeded(algorithm.spec.trial, "update", batch.step, device=algorithm.device):
        terms = algorithm.update(batch)
    if algorithm.spec.weight_averaging:
        algorithm.add_to_average(batch.step)
    return {name: term.detach() for name, term in terms.items()}


def train(algorithm: Algorithm, batches: Iterable[Batch]) -> Iterator[Terms]:
    """Takes a step on each batch, and yields its terms."""
    for batch in batches:
        algorithm.train()
        yield take_step(algorithm, batch.to(algorithm.device))


def progress_bar(
    description: str, total: int | None, done: int, unit: str, show: bool
) -> "tqdm[Any]":
    options: dict[str, Any] = dict(desc=description, total=total, initial=done, unit=unit)
    options["unit_scale"] = unit == "B"
    if os.environ.get(TO_TERMINAL) and not hasattr(tqdm, "_lock"):
        # tqdm's own lock is a semaphore, which Python reports as leaked when the kernel is ended.
        tqdm.set_lock(threading.RLock())
    if not show:
        return tqdm(disable=True)
    in_a_kernel = {"ipykernel", "IPython"} <= set(sys.modules) and sys.modules[
        "IPython"
    ].get_ipython()
    if in_a_kernel and not os.environ.get(TO_TERMINAL):
        # As text, because a widget would reopen as an error in a saved notebook.
        return tqdm(file=sys.stdout, mininterval=1, smoothing=0.05, ncols=100, **options)
    terminal = sys.__stderr__ if os.environ.get(TO_TERMINAL) else sys.stderr
    # A program may have replaced the stream by one that only writes, as DomainBed does.
    interval = 0.5 if getattr(terminal, "isatty", bool)() else 30
    return tqdm(file=terminal, mininterval=interval, maxinterval=60, smoothing=0.05, **options)
