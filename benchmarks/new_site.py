"""Time `compare` from an empty store, and then `adapt` on 200 images, each as a whole command.

python benchmarks/new_site.py "$MBDG_DATA/blood-cells"
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

IMAGES = 200


def timed(title: str, *arguments: object) -> Any:
    command = [sys.executable, "-m", "mbdg_repro", *map(str, arguments), "--json"]
    started = time.perf_counter()
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    print(f"{title}: {time.perf_counter() - started:.0f} s", flush=True)
    return json.loads(printed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of DOMAIN/CLASS/IMAGE")
    parser.add_argument("--store", type=Path, help="a new folder, to keep the runs in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        store = options.store or Path(scratch, "store")
        store.mkdir()
        os.environ["MBDG_HOME"] = str(store)
        site = Path(scratch, "site")
        site.mkdir()
        for number, file in enumerate(sorted(options.data.glob("*/*/*"))[::6][:IMAGES]):
            shutil.copy(file, site / f"{number}{file.suffix}")

        result = timed("compare", "compare", options.data)
        runs = timed("runs", "runs")
        frozen = [r for r in runs if (r["algorithm"], r["profile"]) == ("erm", "foundation")]
        models = {"recommended": result["recommended"], "frozen, the largest": frozen[0]["run"]}
        for name, run in models.items():
            shutil.rmtree(store / "cache", ignore_errors=True)  # A new site's images are not there.
            timed(f"adapt, {name} ({run})", "adapt", run, site)


if __name__ == "__main__":
    main()
