"""Time and private memory of decoding generated 96-pixel patches, in Camelyon17's layout.

    python benchmarks/image_cache.py 10000 100000

Each size is measured in a process of its own. Memory is read from /proc, so this needs Linux.
"""

import argparse
import csv
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from PIL import Image

import mbdg_repro
from mbdg_repro.experiments.datasets.wilds import PATCH

DISTINCT = 1000


def write_patches(folder: Path, count: int) -> None:
    """Noise, which is the slowest content to decode. The files are links to 1,000 patches."""
    draws, rows = np.random.default_rng(0), []
    for number in range(count):
        center = number % 5
        path = folder / PATCH.format(center, number // 5000, number, 0)
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < DISTINCT:
            buffer = io.BytesIO()
            Image.fromarray(draws.integers(256, size=(96, 96, 3), dtype=np.uint8)).save(
                buffer, "png"
            )
            path.write_bytes(buffer.getvalue())
        else:
            first = number % DISTINCT
            path.hardlink_to(folder / PATCH.format(first % 5, 0, first, 0))
        rows.append([center, number // 5000, number, 0, number % 2, center, int(number % 11 == 0)])
    with (folder / "metadata.csv").open("w", newline="") as file:
        header = ["patient", "node", "x_coord", "y_coord", "tumor", "center", "split"]
        csv.writer(file).writerows([header, *rows])


def private_megabytes() -> float:
    """Resident memory that no file backs. The system can drop the mapped cache at any time."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def measure() -> dict[str, float]:
    peak = [0.0]

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], private_megabytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    load, plan, train = mbdg_repro.load, mbdg_repro.plan, mbdg_repro.train
    seconds = {}
    for name in ("first load (s)", "second load (s)"):
        started = time.perf_counter()
        data = load("camelyon17-wilds")
        spec = plan(data, "erm", profile="smoke", settings={"pixels": 96})
        seconds[name] = time.perf_counter() - started
    train(spec, data, device="cpu", progress=False)
    return seconds | {"peak private memory (MB)": peak[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure()))
        return
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as folder:
            write_patches(Path(folder, "camelyon17_v1.0"), count)
            environment = os.environ | {"MBDG_DATA": folder, "MBDG_HOME": folder}
            output = subprocess.check_output([sys.executable, __file__, "--child"], env=environment)
        figures = ", ".join(f"{name} {value:.1f}" for name, value in json.loads(output).items())
        print(f"{count:,} patches: {figures}", flush=True)


if __name__ == "__main__":
    main()
