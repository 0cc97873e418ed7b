"""The time that `mbdg-repro table` takes over a large store.

    python benchmarks/table.py [RUNS]

The records have the size of the paper profile's on RotatedMNIST: 51 evaluations of six domains, and
three curves. Their accuracies are random numbers, and the store is deleted afterwards.
"""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mbdg_repro
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.devices import choose_device
from mbdg_repro.experiments.runs.loop import environment_of
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Evaluation, Record
from mbdg_repro.experiments.sweeps.grid import plan_grid
from mbdg_repro.experiments.tables.labels import title_of
from mbdg_repro.experiments.tables.published import ROWS

RULE = "leave-one-domain-out"


def invented_record(spec: RunSpec, data: Benchmark, base: Record | None) -> Record:
    def scores(domains: tuple[str, ...]) -> dict[str, float]:
        return {name: random.random() for name in domains}

    evaluations = [
        Evaluation(step=step, validation=scores(data.domains), target=scores(spec.held_out))
        for step in [*range(spec.evaluate_every, spec.steps, spec.evaluate_every), spec.steps]
    ]
    if base is not None:
        return base.model_copy(update={"spec": spec, "evaluations": evaluations})
    curve = [round(random.random(), 5) for _ in range(101)]
    return Record(
        step=spec.steps,
        curves=dict.fromkeys(["step", "risk", "penalty", "loss"], curve),
        evaluations=evaluations,
        environments=[environment_of(choose_device("cpu"))],
        spec=spec,
        title=title_of(spec.algorithm),
        channels=data.channels,
        classes=data.classes,
        domains=data.domains,
        seen={},
        weights_sha256="",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=int, nargs="?", default=10_000)
    count = parser.parse_args().runs
    data, record = mbdg_repro.load("rotated-mnist-5k"), None
    grids = (plan_grid(data, name, RULE, (), "paper", {}, {}).classifiers for name in ROWS)
    with tempfile.TemporaryDirectory() as home:
        for spec in itertools.islice(itertools.chain.from_iterable(grids), count):
            record = invented_record(spec, data, record)
            folder = RunFolder(Path(home, "runs", spec.key))
            folder.path.mkdir(parents=True)
            folder.record_file.write_text(record.model_dump_json(), encoding="utf-8")
        for options in (["--selection", RULE], []):
            command = [sys.executable, "-m", "mbdg_repro", "table", home, *options]
            started = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            what = options[-1] if options else "every rule"
            print(f"{count:,} runs, {what}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
