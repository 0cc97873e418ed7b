"""Benchmarks, their splits, and batches."""

from mbdg_repro.experiments.datasets.batches import Sources
from mbdg_repro.experiments.datasets.benchmark import Benchmark, Domain, Split
from mbdg_repro.experiments.datasets.catalog import load

__all__ = ["Benchmark", "Domain", "Sources", "Split", "load"]
