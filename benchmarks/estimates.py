"""A dry run's estimate for each recorded laptop run, as a multiple of the seconds that it took.

python benchmarks/estimates.py
"""

from collections import defaultdict
from statistics import median

from mbdg_repro.data.outlines import OUTLINES
from mbdg_repro.devices import CPU
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.sweeps.estimate import Estimator
from mbdg_repro.sweeps.pace import pace_for
from mbdg_repro.system import bundled

NOTEBOOKS = ("04_colored_mnist", "06_rotated_mnist", "11_pacs")


def main() -> None:
    estimator = Estimator(pace_for("laptop", CPU))
    print(f"At {estimator.pace}. For each algorithm's median run, and its fastest:")
    print(f"bfloat16 is {estimator.pace.bfloat16_gain:.2f} times as fast.")
    for notebook in NOTEBOOKS:
        records = ResultsFolder(bundled("figures") / notebook).read_runs("classifiers")
        data = OUTLINES[records[0].spec.dataset]
        costs = estimator.costs([record.spec for record in records], data)
        ratios = defaultdict(list)
        for record in records:
            ratios[record.spec.algorithm].append(costs[record.spec.key].seconds / record.seconds)
        print(notebook)
        for name, own in ratios.items():
            print(f"  {name:10} {median(own):.2f} {max(own):.2f}")


if __name__ == "__main__":
    main()
