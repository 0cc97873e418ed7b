"""Opening a folder, a manifest, unlabelled images or torch Datasets as a benchmark.

torch Datasets are written once as files, so that workers and a cluster open them like any other.
Their images are Pillow's, tensors of (C, H, W) or arrays of (H, W, C), as bytes or in [0, 1].
Numbered labels take their names from the dataset's `classes`.
"""

import csv
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset
from torchvision.transforms.functional import to_pil_image

from mbdg_repro.applied.images.layouts import list_path
from mbdg_repro.applied.images.layouts.classes import match_classes
from mbdg_repro.applied.images.layouts.folders import list_folder as list_folder
from mbdg_repro.applied.images.own_images import OwnImages
from mbdg_repro.core.errors import InputError, require_choice
from mbdg_repro.core.seeding import seeded
from mbdg_repro.experiments.datasets.benchmark import Origin
from mbdg_repro.experiments.datasets.decoding import White, as_rgb
from mbdg_repro.experiments.datasets.table import ONLY_DOMAIN, ImageTable, as_rows, find_files, tidy
from mbdg_repro.experiments.failures import unwritable_home
from mbdg_repro.experiments.store.access import DATASETS, PRIVATE, store_folder
from mbdg_repro.experiments.system import PARTIAL, PathLike

NO_CLASS = "unlabelled"
MANIFEST = "torch-datasets.csv"


def own_table(location: str, columns: Mapping[str, str], layout: str | None) -> ImageTable:
    path = Path(os.path.abspath(Path(location).expanduser()))  # noqa: PTH100  (keeps a link's name)
    if not (location and path.exists()):
        raise InputError(f"There is no folder or manifest {path}.")
    return list_path(path, columns, layout)


def own_images(location: str, origin: Origin, benchmarks: Sequence[str]) -> OwnImages:
    """`benchmarks` are the names of the published datasets."""
    is_a_word = os.sep not in location and not Path(location).suffix
    if is_a_word and not (location and Path(location).expanduser().exists()):
        require_choice("dataset or path", location, benchmarks)
    table = own_table(location, origin.columns, origin.layout)
    name = tidy(table.source.name if table.source.is_dir() else table.source.stem)
    # Only a copy whose counts were checked may carry a benchmark's name into a table.
    if name in benchmarks:
        name += "-own"
    if origin.pool_splits:
        table = table.with_columns(split="")
    return OwnImages(name, match_classes(table, origin.class_map), origin)


class Unlabelled(OwnImages):
    """Every image below a folder, as one domain. The names of its subfolders are not read."""

    is_labelled = False

    def __init__(
        self, folder: PathLike, skip_unreadable: bool = False, white: White = None
    ) -> None:
        path = Path(os.path.abspath(Path(folder).expanduser()))  # noqa: PTH100  (keeps a link)
        if not path.is_dir():
            raise InputError(f"There is no folder {folder}.")
        found = find_files(path)
        if not found.images:
            raise InputError(f"{folder} holds no images.")
        rows = as_rows(("/".join(parts), NO_CLASS, ONLY_DOMAIN, "", "") for parts in found.images)
        origin = Origin(data=str(path), class_map={}, skip_unreadable=skip_unreadable, white=white)
        super().__init__(tidy(path.name), ImageTable(path, path, rows, found.passed_over), origin)

    def with_white(self, white: White) -> "Unlabelled":
        return Unlabelled(self.origin.data, self.skip_unreadable, white)


def is_flat(location: object) -> bool:
    """Whether it is a folder whose images all lie directly inside it, with no list of labels."""
    if not (isinstance(location, str | os.PathLike) and Path(location).expanduser().is_dir()):
        return False
    found = find_files(Path(location).expanduser())
    return {len(parts) for parts in found.images} == {1} and not found.metadata


def write_datasets(datasets: Mapping[str, Any]) -> Path:
    """The manifest of a lossless copy under MBDG_HOME, in a folder named by its content."""
    store = store_folder(DATASETS)
    sha = hashlib.sha256()
    try:
        with tempfile.TemporaryDirectory(PARTIAL, dir=store) as scratch, seeded("datasets"):
            folder = Path(scratch, "copy")
            rows = [("path", "label", "domain")]
            folder.mkdir()
            for domain, dataset in datasets.items():
                for image, label in _items(str(domain), dataset):
                    rows.append((f"{len(rows)}.png", label, str(domain)))
                    image.save(folder / rows[-1][0], compress_level=1)
                    sha.update(repr((rows[-1], image.size)).encode() + image.tobytes())
            with (folder / MANIFEST).open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(rows)
            final = store / sha.hexdigest()[:16]
            if not final.exists():
                folder.chmod(store_folder(PRIVATE).stat().st_mode)
                folder.rename(final)
    except OSError as error:
        raise unwritable_home(store, error) from error
    return final / MANIFEST


def _items(domain: str, dataset: Any) -> Iterator[tuple[Image.Image, str]]:
    iterable = isinstance(dataset, IterableDataset)
    if isinstance(dataset, str) or not (iterable or hasattr(dataset, "__len__")):
        raise InputError(f"The domain {domain!r} must be a Dataset, not {type(dataset).__name__}.")
    whole = dataset
    count = 0
    while isinstance(whole, Subset):
        whole = whole.dataset
    classes = getattr(whole, "classes", None)
    try:
        for image, label, *_ in dataset if iterable else (dataset[i] for i in range(len(dataset))):
            label = label.item() if hasattr(label, "item") else label
            name = classes[label] if classes is not None and isinstance(label, int) else label
            yield _as_image(image), str(name)
            count += 1
    except Exception as error:  # The user's Dataset may raise anything.
        raise InputError(
            f"Item {count} of the domain {domain!r} is not an image and a label: {error}"
        ) from error
    if not count:
        raise InputError(f"The domain {domain!r} has no images. Leave it out.")


def _as_image(image: Any) -> Image.Image:
    """An image, from Pillow's, a tensor of (C, H, W), or an array of (H, W, C)."""
    if isinstance(image, Image.Image):
        return as_rgb(image)
    values = torch.as_tensor(image).detach().cpu()
    if isinstance(image, np.ndarray) and image.ndim == 3:
        values = values.permute(2, 0, 1)
    white = 1 if values.is_floating_point() else 255
    if not (values.min() >= -1e-3 and values.max() <= white + 1e-3):
        raise ValueError(
            f"its values run from {values.min():.3g} to {values.max():.3g}, and must lie in "
            f"[0, {white}]. Leave out Normalize: the networks do that themselves."
        )
    return as_rgb(to_pil_image((values * (255 / white)).round().clamp(0, 255).byte()))
