"""Datasets by name or by path."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.utils.data import Dataset

from mbdg_repro.core.errors import InputError, MissingDataError
from mbdg_repro.core.settings import validate
from mbdg_repro.experiments.datasets import wilds
from mbdg_repro.experiments.datasets.benchmark import Benchmark, Origin
from mbdg_repro.experiments.datasets.decoding import White
from mbdg_repro.experiments.datasets.digits import (
    ColoredMNIST,
    DigitBenchmark,
    RotatedMNIST,
    installed_digits,
    read_mnist,
)
from mbdg_repro.experiments.datasets.images import PublishedImages
from mbdg_repro.experiments.datasets.table import ONLY_DOMAIN, find_files
from mbdg_repro.experiments.system import PathLike, data_folder

INSTALLED = "-5k"
BLOOD_CELLS = "blood-cells"
DIGITS: dict[str, type[DigitBenchmark]] = {
    "colored-mnist": ColoredMNIST,
    "colored-mnist-5k": ColoredMNIST,
    "rotated-mnist": RotatedMNIST,
    "rotated-mnist-5k": RotatedMNIST,
}
ALIASES = {"colored-mnist": "mnist", "rotated-mnist": "mnist", "camelyon17-wilds": "camelyon17"}
"""Datasets whose files are downloaded under another name."""
OFFICIAL_COUNTS = {
    "pacs": {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
    "vlcs": {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
}


def _domain_folders(
    name: str, folder: Path, skip_unreadable: bool, class_map: Mapping[str, str] | None = None
) -> PublishedImages:
    readers = _readers()
    table = readers.list_folder(folder, find_files(folder), has_domains=True)
    counts = OFFICIAL_COUNTS[name]
    spelling = {domain.lower(): domain for domain in counts}
    domains = [spelling.get(domain.lower(), domain) for domain in table.rows["domain"]]
    unknown = sorted(set(domains) - set(counts))
    if unknown:
        raise InputError(
            f"{folder} has the domain folders {', '.join(unknown)}, but {name} has "
            f"{', '.join(counts)}. Rename them, or give the folder's path in place of {name}."
        )
    table = table.with_columns(domain=domains, split="", group="")
    table = readers.match_classes(table, class_map or {})
    return PublishedImages(name, table, skip_unreadable, [name], counts)


@dataclass(frozen=True)
class Published:
    folder: str
    """Its name under MBDG_DATA."""
    read: Callable[..., PublishedImages]


PUBLISHED = {
    "pacs": Published("PACS", partial(_domain_folders, "pacs")),
    "vlcs": Published("VLCS", partial(_domain_folders, "vlcs")),
    "camelyon17": Published("camelyon17_v1.0", wilds.camelyon17),
    "camelyon17-wilds": Published("camelyon17_v1.0", wilds.camelyon17_wilds),
    "fmow-wilds": Published("fmow_v1.1", wilds.fmow_wilds),
}


def load(
    data: PathLike | Mapping[str, Dataset[Any]] | Dataset[Any],
    *,
    class_map: Mapping[str, str] | None = None,
    skip_unreadable: bool = False,
    columns: Mapping[str, str] | None = None,
    layout: str | None = None,
    white: White = None,
    pool_splits: bool = False,
    groups_by_domain: bool = False,
) -> Benchmark:
    """Open a dataset. Its images are read when a run is first planned on it.

    Args:
        data: a name, such as "pacs" or "colored-mnist-5k", or the path of a folder or manifest.
            Names ending in -5k use installed digits, and the others look under `MBDG_DATA`.
            Or torch Datasets of (image, label) by the names of their domains, or a single one.
        class_map: new names for classes. A key is a class, or DOMAIN/CLASS.
        skip_unreadable: leave out images that cannot be read. Each run records which.
        columns: a manifest's column for the roles "path", "label", "domain", "split" and "group".
            An empty name says that the manifest has no such column.
        layout: what each level of folders is, such as "domain/*/class". By default it is inferred.
        white: the value that is white in 16-bit images, or "own" for each image's brightest.
        pool_splits: ignore the data's train, val and test, and draw a split as if it had none.
        groups_by_domain: groups of one name in two domains are two groups.
    """
    if isinstance(data, Mapping | Dataset):
        data = _readers().write_datasets(data if isinstance(data, Mapping) else {ONLY_DOMAIN: data})
    if not isinstance(data, str | os.PathLike):
        raise InputError(
            f"The data must be a name, a path or a dict of Datasets, not {type(data).__name__}."
        )
    if data == BLOOD_CELLS and not Path(BLOOD_CELLS).exists():
        data = _downloaded(BLOOD_CELLS, BLOOD_CELLS)
    name = data if isinstance(data, str) and data in (*DIGITS, *PUBLISHED) else None
    options = {"columns": dict(columns or {}), "layout": layout, "white": white}
    options |= {"pool_splits": pool_splits, "groups_by_domain": groups_by_domain}
    plain = {"data": "", "class_map": {}, "skip_unreadable": bool(skip_unreadable)}
    where = name or str(Path(data).expanduser().absolute())
    class_map = {str(old): str(new) for old, new in (class_map or {}).items()}
    origin = validate(Origin, plain | options).model_copy(
        update={"data": where, "class_map": class_map}
    )
    chosen = [option for option, value in options.items() if value]
    if name is None:
        benchmark: Benchmark = _readers().own_images(os.fspath(data), origin, [*DIGITS, *PUBLISHED])
    elif chosen:
        raise InputError(f"{name} has a fixed form. Leave out {chosen[0]}, or give a path instead.")
    else:
        benchmark = _named(name, class_map, skip_unreadable)
    benchmark.origin = origin
    return benchmark


def is_users_own(data: Benchmark) -> bool:
    """Whether it is none of the named datasets, whose classes we know."""
    return data.families == ("images",) and data.name != BLOOD_CELLS


def reopened(origin: Origin) -> Benchmark:
    return load(origin.data, **origin.model_dump(exclude={"data"}))


def opened(data: Benchmark | PathLike) -> Benchmark:
    return data if isinstance(data, Benchmark) else load(data)


def _readers() -> ModuleType:
    """The readers of folders, manifests and torch Datasets, which digits never load."""
    from mbdg_repro.applied.images import opening

    return opening


def _named(name: str, class_map: Mapping[str, str], skip_unreadable: bool) -> Benchmark:
    if class_map and name not in OFFICIAL_COUNTS:
        raise InputError(f"The classes of {name} are fixed. Leave out the class map.")
    if name in DIGITS:
        raw = data_folder() / "MNIST" / "raw"
        digits = installed_digits() if name.endswith(INSTALLED) else read_mnist(raw)
        return DIGITS[name](name, digits)
    folder = _downloaded(name, PUBLISHED[name].folder)
    return PUBLISHED[name].read(folder, skip_unreadable, *([class_map] if class_map else []))


def download_command(name: str) -> str:
    archive = " --archive FILE" if name == "fmow-wilds" else ""
    return f"mbdg-repro download {ALIASES.get(name, name)}{archive}"


def _downloaded(name: str, folder_name: str) -> Path:
    folder = data_folder() / folder_name
    if not folder.is_dir():
        raise MissingDataError(
            f"{name} is missing: there is no {folder}. Run `{download_command(name)}`, "
            f"or set MBDG_DATA to the folder that holds {folder.name}."
        )
    return folder
