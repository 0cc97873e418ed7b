"""Our crops of white blood cells, made from their public sources.

blood_cells.csv names each source by its repository on GitHub, its commit, its path and its
checksum, and gives the square that is cut from it.
"""

import csv
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from mbdg_repro.core.loop import progress_bar
from mbdg_repro.experiments.datasets.download.transfer import Remote, fetch

HOST = "https://raw.githubusercontent.com"
LIST = Path(__file__).with_suffix(".csv")
PIXELS = 112


def listed_crops() -> list[dict[str, str]]:
    with LIST.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def fetch_sources(folder: Path) -> list[Path]:
    """One file for each of the `listed_crops`."""
    crops = listed_crops()
    files = []
    with progress_bar("Sources", len(crops), 0, "image", show=True) as bar:
        for crop in crops:
            address = quote("/".join([crop["repository"], crop["commit"], crop["path"]]))
            remote = Remote(f"{HOST}/{address}", "source", ("sha256", crop["sha256"]))
            files.append(fetch(remote, folder, show=False))
            bar.update()
    return files


def cut_out(files: list[Path], folder: Path) -> None:
    for crop, file in zip(listed_crops(), files, strict=True):
        left, top, side = (int(crop[name]) for name in ("left", "top", "side"))
        with Image.open(file) as source:
            square = source.convert("RGB").crop((left, top, left + side, top + side))
        image = square.resize((PIXELS, PIXELS), Image.Resampling.LANCZOS)
        path = folder / crop["image"]
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, "JPEG", quality=92, subsampling=0)
