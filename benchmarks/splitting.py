"""The time to list, group and split a manifest of generated images, at two sizes.

    python benchmarks/splitting.py 10000 100000

A patient has four images, and one image in twenty is a near copy of another. Decoding is timed
apart, since it is paid once.
"""

import argparse
import csv
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import mbdg_repro

REPEATS = 3


def write_images(folder: Path, count: int) -> Path:
    draws = np.random.default_rng(0)
    rows = [("file", "label", "domain", "patient_id")]
    for number in range(count):
        if number % 20 != 1:
            colours = draws.integers(256, size=(4, 4, 3), dtype=np.uint8)
            image = Image.fromarray(colours).resize((32, 32))
        path = folder / "images" / str(number // 1000) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=75 if number % 20 == 1 else 95)
        patient = number // 4
        rows.append((path.name, str(patient % 5), f"site {patient % 3}", str(patient)))
    with (folder / "images.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "images.csv"


def seconds_to_plan(manifest: Path) -> float:
    """Planning lists the files, finds the copies, and splits every domain."""
    started = time.perf_counter()
    mbdg_repro.plan(manifest, "erm", "site 0", profile="smoke")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000])
    for count in [100, *parser.parse_args().counts]:  # The first pays for the imports.
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MBDG_HOME"] = str(Path(folder, "home"))
            manifest = write_images(Path(folder, "data"), count)
            first = seconds_to_plan(manifest)
            later = min(seconds_to_plan(manifest) for _ in range(REPEATS))
        print(f"{count:,} images: {first:.2f} s with decoding, then {later:.2f} s", flush=True)


if __name__ == "__main__":
    main()
