"""Model-based (MBDG) and disentanglement-constrained (DDG) domain generalization.

The names below are the public API; docs/api.md describes them. They are imported on first use,
so that the command line starts without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mbdg_repro.errors import DivergedError, InputError, MissingDataError, RunError

if TYPE_CHECKING:
    from mbdg_repro.data import load
    from mbdg_repro.fitting import fit
    from mbdg_repro.planning import plan
    from mbdg_repro.primal_dual import Constraint, prediction_distance
    from mbdg_repro.report.results import table
    from mbdg_repro.runs import Run, open_run
    from mbdg_repro.spec import RunSpec
    from mbdg_repro.sweeps.launch import sweep
    from mbdg_repro.training import train

__version__ = "0.1.0"

__all__ = [
    "Constraint",
    "DivergedError",
    "InputError",
    "MissingDataError",
    "Run",
    "RunError",
    "RunSpec",
    "fit",
    "load",
    "open_run",
    "plan",
    "prediction_distance",
    "sweep",
    "table",
    "train",
]

_MODULES = {
    "Constraint": "primal_dual",
    "Run": "runs",
    "RunSpec": "spec",
    "fit": "fitting",
    "load": "data",
    "open_run": "runs",
    "plan": "planning",
    "prediction_distance": "primal_dual",
    "sweep": "sweeps.launch",
    "table": "report.results",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
