"""Take real steps with the paper profile's networks on each of the five image benchmarks.

    python benchmarks/paper_networks.py [--metadata CAMELYON17_METADATA_CSV]

This checks that they run. The images are generated noise in each benchmark's real layout, the
weights start at random, and a step has one image from each domain. So no accuracy is reported.
"""

import argparse
import logging
import math
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import mbdg_repro
from mbdg_repro.experiments.datasets.catalog import OFFICIAL_COUNTS
from mbdg_repro.experiments.datasets.wilds import PATCH, PATCH_COLUMNS

HELD_OUT = {
    "pacs": "sketch",
    "vlcs": "VOC2007",
    "camelyon17": "hospital-4",
    "camelyon17-wilds": (),
    "fmow-wilds": (),
}
DRAWS = np.random.default_rng(0)


def noise(path: Path, pixels: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(DRAWS.integers(256, size=(pixels, pixels, 3), dtype=np.uint8)).save(path)


def write_layouts(root: Path, metadata: Path | None) -> None:
    for name, domains in OFFICIAL_COUNTS.items():
        for domain in domains:
            for number in range(4):
                noise(root / name.upper() / domain / "ab"[number % 2] / f"{number}.jpg", 227)

    if metadata is None:
        columns = [*PATCH_COLUMNS, "tumor", "center", "split"]
        patches = pd.DataFrame([[n, 0, 0, 0, n % 2, n % 5, 0] for n in range(20)], columns=columns)
    else:
        patches = pd.read_csv(metadata).groupby(["center", "tumor", "split"]).head(1)
    for place in patches[list(PATCH_COLUMNS)].itertuples(index=False):
        noise(root / "camelyon17_v1.0" / PATCH.format(*place), 96)
    patches.to_csv(root / "camelyon17_v1.0" / "metadata.csv", index=False)

    parts = [("train", 2011), ("train", 2012), ("val", 2014), ("test", 2016)]
    rows = [(part, name, "FRA", f"{year}-01-01T00:00:00Z") for part, year in parts for name in "ab"]
    for row in range(len(rows)):
        noise(root / "fmow_v1.1" / "images" / f"rgb_img_{row}.png", 224)
    table = pd.DataFrame(rows, columns=["split", "category", "country_code", "timestamp"])
    table.to_csv(root / "fmow_v1.1" / "rgb_metadata.csv")
    (root / "fmow_v1.1" / "country_code_mapping.csv").write_text("alpha-3,region\nFRA,Europe\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metadata", type=Path, help="real rows for the generated patches")
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MBDG_DATA"] = os.environ["MBDG_HOME"] = folder
        write_layouts(Path(folder), arguments.metadata)
        for name, held_out in HELD_OUT.items():
            data = mbdg_repro.load(name)
            for algorithm in ("erm", "mbdg", "ddg-aug"):
                settings = {"steps": arguments.steps, "batch_size": 1, "backbone_weights": "random"}
                settings |= {"generator.steps": 1} if algorithm == "mbdg" else {}
                record = mbdg_repro.fit(
                    data, algorithm, held_out, profile="paper", settings=settings, progress=False
                ).record
                spec, losses = record.spec, record.curves["loss"]
                assert len(losses) == arguments.steps and all(map(math.isfinite, losses))
                print(
                    f"{name} layout, {algorithm}, {spec.backbone} at {spec.pixels}: {losses}",
                    flush=True,
                )
            shutil.rmtree(Path(folder, "runs"))


if __name__ == "__main__":
    main()
