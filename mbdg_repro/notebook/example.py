"""A small folder of RGB images, made from the installed digits, that stands in for a user's own."""

import shutil
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from mbdg_repro.applied.images.layouts import list_path
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.datasets.digits import installed_digits
from mbdg_repro.experiments.datasets.wilds import TEST, official_split
from mbdg_repro.experiments.spec import OOD_VALIDATION
from mbdg_repro.experiments.store.folder import require_writable_store
from mbdg_repro.experiments.system import home_folder

EXAMPLE = "painted-digits"
CLASSES = {"zero": 0, "one": 1, "four": 4, "seven": 7}
PAINTS = {
    "chalk": ((40, 70, 55), (235, 235, 225)),
    "ink": ((235, 225, 200), (30, 40, 110)),
    "neon": ((35, 20, 55), (250, 80, 200)),
}
"""Each domain's usual background and stroke."""
PER_CLASS = 40


def example_folder() -> Path:
    """DOMAIN/CLASS/N.png under `MBDG_HOME`, written on first use. It is no benchmark."""
    folder = home_folder() / "examples" / EXAMPLE
    if folder.is_dir():
        return folder
    require_writable_store()
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            unfinished = folder.with_suffix(".partial")
            shutil.rmtree(unfinished, ignore_errors=True)
            _paint(unfinished)
            unfinished.rename(folder)
    return folder


def example_with_official_split() -> Benchmark:
    """The same images under WILDS' protocol, with made-up regions as in FMoW."""
    folder = example_folder()
    rows = list_path(folder, {}, None).rows.reset_index(drop=True)
    rows = rows.assign(
        domain=rows["domain"].replace({"ink": OOD_VALIDATION, "neon": TEST}),
        split=np.where(rows.index % 5, "train", "validation"),
        region=rows.index % 3,
    )
    return official_split(f"{EXAMPLE}-split", folder, rows, False, {}, 28)


def _paint(folder: Path) -> None:
    digits = installed_digits()
    draws = np.random.RandomState(0)
    for name, digit in CLASSES.items():
        shapes = iter(digits.images[digits.labels == digit] / 255)
        for domain, colours in PAINTS.items():
            (folder / domain / name).mkdir(parents=True)
            for number in range(PER_CLASS):
                background, stroke = colours + draws.uniform(-25, 25, (2, 3))
                image = background + next(shapes)[:, :, None] * (stroke - background)
                pixels = image.clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / domain / name / f"{number}.png")
