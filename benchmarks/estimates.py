"""A dry run's estimate for each recorded laptop run, as a multiple of the seconds that it took.

python benchmarks/estimates.py [--speed TFLOPS]
"""

import argparse
from dataclasses import replace

import pandas as pd

from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.datasets.outlines import OUTLINES
from mbdg_repro.experiments.sweeps.estimate import Estimator
from mbdg_repro.experiments.sweeps.pace import pace_for
from mbdg_repro.experiments.system import bundled
from mbdg_repro.notebook.folder import ResultsFolder

NOTEBOOKS = ("04_colored_mnist", "06_rotated_mnist", "11_pacs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", type=float, help="in TFLOP/s; by default, it is measured")
    pace = pace_for("laptop", CPU, parser.parse_args().speed)
    print(f"At {pace}, and {pace.bfloat16_gain:.2f} times that in bfloat16.")
    estimators = {
        "bfloat16": Estimator(pace),
        "float32": Estimator(replace(pace, bfloat16_gain=1)),
    }
    rows = []
    for notebook in NOTEBOOKS:
        for record in ResultsFolder(bundled("figures") / notebook).read_runs("classifiers"):
            spec = record.spec
            paths = record.environments[0].acceleration
            precision = "bfloat16" if "bfloat16" in paths else "float32"
            costs = estimators[precision].costs([spec], OUTLINES[spec.dataset])
            ratio = costs[spec.key].seconds / record.seconds
            rows.append((spec.dataset, precision, spec.algorithm, ratio))
    ratios = pd.DataFrame(rows, columns=["dataset", "precision", "algorithm", "ratio"])
    medians = ratios.groupby(["dataset", "precision", "algorithm"])["ratio"].median()
    print("The lowest and the highest of the algorithms' medians:")
    print(medians.groupby(["dataset", "precision"]).agg(["min", "max"]).round(2))


if __name__ == "__main__":
    main()
