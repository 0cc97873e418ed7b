"""Using a trained classifier: on image files, on a dataset, and outside this package."""

import io
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd
import torch

from mbdg_repro.algorithms import Algorithm
from mbdg_repro.data import Benchmark
from mbdg_repro.data.channels import from_rgb
from mbdg_repro.data.decoding import UnreadableImageError, read_image, to_square
from mbdg_repro.data.folders import image_files
from mbdg_repro.data.images import describe_files
from mbdg_repro.data.listing import tidy
from mbdg_repro.errors import InputError
from mbdg_repro.evaluation import predicted_labels
from mbdg_repro.files import PathLike, write_atomically
from mbdg_repro.record import FORMAT

log = logging.getLogger(__name__)

CHUNK = 32


def predict(model: Algorithm, paths: Iterable[PathLike], skip_unreadable: bool) -> pd.DataFrame:
    files, unreadable = list(_files(paths)), {}
    rows: list[tuple[str, str, float]] = []
    for start in range(0, len(files), CHUNK):
        images = []
        for file in files[start : start + CHUNK]:
            try:
                images.append((tidy(str(file)), to_square(read_image(file), model.spec.pixels)))
            except UnreadableImageError as error:
                unreadable[tidy(str(file))] = str(error)
        if images and (skip_unreadable or not unreadable):
            batch = torch.stack([torch.tensor(image) for _, image in images]) / 255
            logits = model.predict(from_rgb(batch, model.task.channels).to(model.device))
            best, labels = (part.tolist() for part in logits.softmax(dim=1).max(dim=1))
            names = [model.task.classes[label] for label in labels]
            rows += zip([path for path, _ in images], names, best, strict=True)
    if unreadable and not skip_unreadable:
        raise InputError(
            f"Found {describe_files(unreadable)}\n"
            "Leave them out with --skip-unreadable (skip_unreadable=True in Python)."
        )
    if unreadable:
        log.warning("Left out %s", describe_files(unreadable))
    return pd.DataFrame(rows, columns=["path", "label", "probability"])


def _files(paths: Iterable[PathLike]) -> Iterator[Path]:
    for given in paths:
        if not isinstance(given, str | os.PathLike):
            raise InputError(
                f"predict takes paths, not a {type(given).__name__}. For a tensor of images, "
                "use run.model().predict."
            )
        path = Path(given).expanduser()
        if not path.exists():
            raise InputError(f"There is no image or folder {path}.")
        inside = list(image_files(path)) if path.is_dir() else [()]
        if not inside:
            raise InputError(f"{path} holds no images.")
        yield from (path.joinpath(*parts) for parts in inside)


def evaluate_on(model: Algorithm, data: Benchmark) -> pd.DataFrame:
    spec, known = model.spec, model.task.classes
    if unknown := [name for name in data.classes if name not in known]:
        raise InputError(
            f"{spec.key} knows the classes {', '.join(known)}, but the data also has "
            f"{', '.join(unknown)}. Rename them with class_map when you load it."
        )
    if data.channels != model.task.channels:
        raise InputError(f"{spec.key} reads {model.task.channels} channels, not {data.channels}.")
    data.prepare(spec.pixels)
    indices, rows = torch.tensor([known.index(name) for name in data.classes]), []
    own = data.fingerprint == spec.fingerprint
    for name in data.domains:
        domain = data.domain(name, spec.trial, spec.pixels)
        if not own:
            part, splits = "all", [domain.train, domain.validation]
        elif name in spec.held_out:
            part, splits = "held out", [domain.train]
        else:
            part, splits = "validation", [domain.validation]
        hits = [
            predicted_labels(model, split) == indices[split.labels]
            for split in splits
            if len(split)
        ]
        if hits:
            joined = torch.cat(hits)
            rows.append((name, part, len(joined), joined.double().mean().item()))
    return pd.DataFrame(rows, columns=["domain", "part", "images", "accuracy"])


def export(model: Algorithm, path: Path) -> None:
    example = torch.rand(2, model.task.channels, model.spec.pixels, model.spec.pixels)
    any_batch = {"images": {0: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(model.classifier, (example,), dynamic_shapes=any_batch)
    # Stack traces would put this machine's paths in a file that is meant to be passed on.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    about = {
        "format": FORMAT,
        "run": model.spec.key,
        "classes": model.task.classes,
        "channels": model.task.channels,
        "pixels": model.spec.pixels,
    }
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={"about.json": json.dumps(about)})
    write_atomically(path, buffer.getbuffer())
