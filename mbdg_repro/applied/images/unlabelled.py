"""A folder of images that have no labels, such as those of a new site."""

import os
from pathlib import Path

from mbdg_repro.applied.images.own_images import OwnImages
from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.datasets.benchmark import Origin
from mbdg_repro.experiments.datasets.decoding import White
from mbdg_repro.experiments.datasets.files import find_files
from mbdg_repro.experiments.datasets.table import ONLY_DOMAIN, ImageTable, as_rows, tidy
from mbdg_repro.experiments.system import PathLike

NO_CLASS = "unlabelled"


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
