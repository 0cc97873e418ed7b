"""A plain training loop. Whoever iterates over it scores and saves between the steps."""

from collections.abc import Iterable, Iterator

from .batch import Batch
from .methods.base import Algorithm, Terms
from .seeding import seeded


def take_step(algorithm: Algorithm, batch: Batch) -> Terms:
    """Its draws depend on the trial and the step alone, so a resumed loop repeats them."""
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
