"""Learning G from a DataLoader."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from .batch import Batch
from .errors import DivergedError, InputError
from .loop import progress_bar, train
from .methods.base import Task, build_algorithm
from .methods.munit import MUNIT
from .seeding import seed_of
from .settings import Setup, require_within_limits, validate
from .tensors import Normalisation, PerChannel, resize
from .transformations.learned import Restyling
from .transformations.quality import IMAGES, check_transformation

log = logging.getLogger(__name__)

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
    "headroom": 0.3,
}
"""A MUNIT that learns in a minute on a CPU. The last three settings are ours, and not MUNIT's."""
NAMES_OF_IMAGES = ("image", "images", "img", "pixel_values", "x")
LARGEST_CHECKED = 128
"""Larger images are checked at this size, or at twice G's own, so that few bytes are kept."""


class LoaderExhaustedError(InputError):
    """The loader gave no batch when it was read again."""


def learn_transformation(
    loader: Iterable[Any],
    steps: int = 500,
    *,
    mean: PerChannel = None,
    std: PerChannel = None,
    seen: str | Sequence[str] | None = None,
    pixels: int = 16,
    batch_size: int = 16,
    trial: int = 0,
    attempts: int = 4,
    device: str | torch.device | None = None,
    progress: bool = True,
    **settings: Any,
) -> Restyling:
    """Train MUNIT, check its G on the training images, and return it. No label is read.

    `G.checks` has the figures. If no attempt passes, a warning names the checks that the best
    one failed.

    Args:
        loader: gives batches of images, of (images, labels), or dictionaries. It is read again and
            again, and should be shuffled. Larger batches than `batch_size` are split.
        mean, std: those with which the loader has normalised the images, if it has. G itself
            always takes images in [0, 1].
        seen: the names of the loader's domains, so that G can be refused where one is held out.
        pixels: the size at which G works. The default is enough for colour and tone.
        attempts: the most trainings. After a G that fails a check, one starts from other weights.
        device: where it trains, and where G then is. By default, that of the images.
        progress: whether to show a progress bar.
        settings: MUNIT's hyperparameters, on top of `SMALL`.
    """
    sizes = {"steps": steps, "pixels": pixels, "batch_size": batch_size, "trial": trial}
    hyperparameters = validate(MUNIT.Hyperparameters, SMALL | settings).model_dump()
    setup = validate(Setup, {**sizes, "hyperparameters": hyperparameters})
    require_within_limits(dict(setup) | hyperparameters)
    MUNIT.check(setup)
    if not isinstance(attempts, int) or attempts < 1:
        raise InputError(f"attempts={attempts!r} is not valid: give a whole number from 1.")

    images = _endless(loader, Normalisation(mean, std))
    G = _attempt(images, setup, device, "MUNIT", progress)
    for attempt in range(2, attempts + 1):
        if not _failures(G):
            break
        restart = setup.model_copy(update={"trial": seed_of("attempt", trial, attempt)})
        try:
            another = _attempt(images, restart, device, f"MUNIT, attempt {attempt}", progress)
        except (LoaderExhaustedError, DivergedError):
            break
        G = min(G, another, key=_failures)
    if G.checks and G.checks.failures:
        advice = "Look at G.sample(images). Shuffle the loader, and try more steps or pixels."
        log.warning("%s %s", G.checks.describe_failures(), advice)
    G.seen = None if seen is None else tuple([seen] if isinstance(seen, str) else map(str, seen))
    return G


def _failures(G: Restyling) -> int:
    return len(G.checks.failures) if G.checks else 0


def _attempt(
    images: Iterator[Tensor],
    setup: Setup,
    device: str | torch.device | None,
    title: str,
    progress: bool,
) -> Restyling:
    to_check: list[Tensor] = []
    batches = _batches(images, setup, to_check)
    first = next(batches)
    task = Task(first.images.shape[1], classes=(), sources=())
    munit = build_algorithm(MUNIT.name, setup, task).to(device or first.images.device)
    assert isinstance(munit, MUNIT)
    with torch.enable_grad(), progress_bar(title, setup.steps, 0, "step", progress) as bar:
        for terms in train(munit, chain([first], batches)):
            loss = terms["loss"]
            bar.update()
    if not loss.isfinite():
        raise DivergedError("MUNIT's loss is no longer finite. Lower its learning_rate.")
    G = munit.as_transformation()
    G.checks = check_transformation(G, _at_one_size(to_check).to(munit.device))
    return G


def _batches(loaded: Iterator[Tensor], setup: Setup, to_check: list[Tensor]) -> Iterator[Batch]:
    """Images from all through the training are also added to `to_check`, before G's resizing."""
    period = max(1, setup.steps // IMAGES)
    count = max(1, IMAGES // setup.steps)
    largest = max(LARGEST_CHECKED, 2 * setup.pixels)
    pieces = (piece for images in loaded for piece in images.split(setup.batch_size))
    for step, piece in enumerate(islice(pieces, setup.steps)):
        images = piece.detach().float()
        if step % period == 0:
            size = [min(side, largest) for side in images.shape[-2:]]
            to_check.append(resize(images[:count], size).to("cpu", copy=True))
        unknown = images.new_zeros(len(images), dtype=torch.int64)
        yield Batch(resize(images, setup.pixels), unknown, unknown, step)


def _at_one_size(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([resize(images, batches[0].shape[-2:]) for images in batches])


def _endless(loader: Iterable[Any], normalisation: Normalisation) -> Iterator[Tensor]:
    while True:
        images = None
        for batch in loader:
            images = normalisation.undo(_images_in(batch))
            yield images
        if images is None:
            raise LoaderExhaustedError(
                "The loader has run out of batches. Give one that can be read again, such as a "
                "DataLoader or a list."
            )


def _images_in(batch: Any) -> Any:
    if isinstance(batch, tuple | list):
        return _images_in(batch[0]) if batch else batch
    if not isinstance(batch, Mapping):
        return batch
    shaped = [key for key, value in batch.items() if isinstance(value, Tensor) and value.ndim == 4]
    found = [key for key in shaped if key in NAMES_OF_IMAGES] or shaped
    if len(found) != 1:
        raise InputError(
            f"A batch has {len(found)} tensors of shape (N, C, H, W) that could be the images, "
            f"among {', '.join(map(str, batch))}. Call the right one 'image'."
        )
    return batch[found[0]]
