"""A trained classifier on image files."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import torch

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.decoding import UnreadableImageError, truncated_images
from mbdg_repro.experiments.datasets.images import describe_files, describe_note
from mbdg_repro.experiments.datasets.table import find_files, tidy
from mbdg_repro.experiments.runs.predictor import Predictor
from mbdg_repro.experiments.system import PathLike

log = logging.getLogger(__name__)


@truncated_images(allowed=False)
def predict_files(
    predictor: Predictor, paths: Iterable[PathLike], skip_unreadable: bool
) -> pd.DataFrame:
    """The path, the label and its probability, and then the probability of each class."""
    files = list(_files(paths))
    names = [tidy(str(file)) for file in files]
    answers: dict[int, tuple[int, list[float]]] = {}
    unreadable = {}
    noted = defaultdict(list)
    for positions in predictor.batches(len(files)):
        images = {}
        for at in positions.tolist():
            try:
                images[at], decoded = predictor.preprocessing.read(files[at])
            except UnreadableImageError as error:
                unreadable[names[at]] = str(error)
                continue
            for note in decoded.notes:
                noted[note].append(names[at])
        if images and (skip_unreadable or not unreadable):
            logits = predictor.logits(torch.stack(list(images.values())))
            labels = logits.argmax(dim=1).tolist()
            found = zip(labels, predictor.probabilities(logits).tolist(), strict=True)
            answers.update(zip(images, found, strict=True))

    if unreadable and not skip_unreadable:
        raise InputError(
            f"Found {describe_files(unreadable)}\n"
            "Leave them out with --skip-unreadable (skip_unreadable=True in Python)."
        )
    if unreadable:
        log.warning("Left out %s", describe_files(unreadable))
    for note, concerned in noted.items():
        log.warning("%s", describe_note(note, len(concerned), f"such as {concerned[0]}"))
    rows = [
        (names[at], predictor.classes[label], shares[label], *shares)
        for at, (label, shares) in sorted(answers.items())
    ]
    of_each = [f"probability:{name}" for name in predictor.classes]
    return pd.DataFrame(rows, columns=["path", "label", "probability", *of_each])


def _files(paths: Iterable[PathLike]) -> Iterator[Path]:
    for location in paths:
        if not isinstance(location, str | os.PathLike):
            raise InputError(
                f"predict takes paths, not a {type(location).__name__}. For a tensor of images, "
                "use run.model().predict."
            )
        path = Path(location).expanduser()
        if not path.exists():
            raise InputError(f"There is no image or folder {path}.")
        found = find_files(path) if path.is_dir() else None
        inside = found.images if found else [()]
        if found and found.passed_over:
            log.warning("Leaving out %s", describe_files(found.passed_over))
        if not inside:
            raise InputError(f"{path} holds no images.")
        yield from (path.joinpath(*parts) for parts in inside)
