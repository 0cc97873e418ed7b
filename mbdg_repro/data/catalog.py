"""Datasets by name."""

from mbdg_repro.data.benchmark import Benchmark
from mbdg_repro.data.digits import ColoredMNIST, DigitBenchmark, RotatedMNIST
from mbdg_repro.data.mnist import full_mnist, installed_digits
from mbdg_repro.errors import require_choice
from mbdg_repro.locations import data_folder

INSTALLED = "-5k"
DIGITS: dict[str, type[DigitBenchmark]] = {
    "colored-mnist": ColoredMNIST,
    "colored-mnist-5k": ColoredMNIST,
    "rotated-mnist": RotatedMNIST,
    "rotated-mnist-5k": RotatedMNIST,
}


def load(data: str) -> Benchmark:
    """Open a dataset by name. Names ending in -5k use installed digits; others need `MBDG_DATA`."""
    require_choice("dataset", data, DIGITS)
    digits = installed_digits() if data.endswith(INSTALLED) else full_mnist(data_folder())
    return DIGITS[data](data, digits)
