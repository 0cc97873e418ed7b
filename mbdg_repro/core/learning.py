"""Learning G from a DataLoader."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from .batch import Batch
from .errors import DivergedError, InputError
from .loop import train
from .methods.base import Task, build_algorithm
from .methods.munit import MUNIT
from .settings import Setup, validate
from .tensors import require_images, resize
from .transformations.learned import Restyling

SMALL = {
    "width": 16,
    "learning_rate": 2e-3,
    "schedule": "cosine",
    "cycle_weight": 10.0,
    "downsamplings": 1,
    "residual_blocks": 1,
    "style_size": 2,
    "style_downsamplings": 2,
    "discriminator_layers": 2,
    "discriminator_scales": 2,
    "shared": True,
    "colour_blind_start": True,
}
"""A MUNIT that learns in a minute on a CPU. The last two settings are ours, and not MUNIT's."""


def learn_transformation(
    loader: Iterable[Any],
    steps: int = 500,
    *,
    seen: str | Sequence[str] | None = None,
    pixels: int = 16,
    batch_size: int = 16,
    trial: int = 0,
    device: str | torch.device | None = None,
    **settings: Any,
) -> Restyling:
    """Train MUNIT, and return its G. No label is read.

    Args:
        loader: gives batches of (images, labels), or of images, in [0, 1]. It is read again and
            again, and should be shuffled. Larger batches than `batch_size` are split.
        seen: the names of the loader's domains, so that G can be refused where one is held out.
        pixels: the size at which G works. The default is enough for colour and tone.
        device: where it trains, and where G then is. By default, that of the images.
        settings: MUNIT's hyperparameters, on top of `SMALL`.
    """
    sizes = {"steps": steps, "pixels": pixels, "batch_size": batch_size, "trial": trial}
    hyperparameters = validate(MUNIT.Hyperparameters, SMALL | settings).model_dump()
    setup = validate(Setup, {**sizes, "hyperparameters": hyperparameters})
    MUNIT.check(setup)
    batches = _batches(loader, setup)
    first = next(batches)
    task = Task(first.images.shape[1], classes=(), sources=())
    munit = build_algorithm(MUNIT.name, setup, task).to(device or first.images.device)
    assert isinstance(munit, MUNIT)
    with torch.enable_grad():
        *_, terms = train(munit, chain([first], batches))
    if not terms["loss"].isfinite():
        raise DivergedError("MUNIT's loss is no longer finite. Lower its learning_rate.")
    G = munit.as_transformation()
    G.seen = None if seen is None else tuple([seen] if isinstance(seen, str) else map(str, seen))
    return G


def _batches(loader: Iterable[Any], setup: Setup) -> Iterator[Batch]:
    pieces = (piece for images in _endless(loader) for piece in images.split(setup.batch_size))
    for step, images in enumerate(islice(pieces, setup.steps)):
        unknown = images.new_zeros(len(images), dtype=torch.int64)
        yield Batch(resize(images.detach().float(), setup.pixels), unknown, unknown, step)


def _endless(loader: Iterable[Any]) -> Iterator[Tensor]:
    while True:
        images = None
        for batch in loader:
            images = batch[0] if isinstance(batch, tuple | list) else batch
            require_images(images)
            yield images
        if images is None:
            raise InputError(
                "The loader has run out of batches. Give one that can be read again, such as a "
                "DataLoader or a list."
            )
