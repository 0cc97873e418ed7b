"""Benchmarks, their splits, and batches."""

from mbdg_repro.data.batches import Batch, Sources
from mbdg_repro.data.benchmark import Benchmark, Domain, Split
from mbdg_repro.data.catalog import load

__all__ = ["Batch", "Benchmark", "Domain", "Sources", "Split", "load"]
