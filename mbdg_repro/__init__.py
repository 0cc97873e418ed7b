"""Model-based (MBDG) and disentanglement-constrained (DDG) domain generalization.

The names below are the public API; docs/api.md describes them. They are imported on first use,
so that the command line starts without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mbdg_repro.errors import DivergedError, InputError, MissingDataError, RunError

if TYPE_CHECKING:
    from mbdg_repro.algorithms import Algorithm as Algorithm
    from mbdg_repro.algorithms.base import Constrained as Constrained
    from mbdg_repro.algorithms.ddg import DDG as DDG
    from mbdg_repro.algorithms.mbdg import MBDG as MBDG
    from mbdg_repro.algorithms.mbdg import ModelBased as ModelBased
    from mbdg_repro.assess.audit import audit as audit
    from mbdg_repro.assess.compare import compare as compare
    from mbdg_repro.data import load as load
    from mbdg_repro.inference.combined import open_run as open_run
    from mbdg_repro.inference.run import Run as Run
    from mbdg_repro.networks.backbones import register_backbone as register_backbone
    from mbdg_repro.plugins import load_plugin as load_plugin
    from mbdg_repro.primal_dual import Constraint as Constraint
    from mbdg_repro.primal_dual import prediction_distance as prediction_distance
    from mbdg_repro.report.reading import table as table
    from mbdg_repro.spec import RunSpec as RunSpec
    from mbdg_repro.store.caches import clear_caches as clear_caches
    from mbdg_repro.store.caches import list_caches as list_caches
    from mbdg_repro.store.housekeeping import list_runs as list_runs
    from mbdg_repro.store.housekeeping import remove_runs as remove_runs
    from mbdg_repro.sweeps.launch import sweep as sweep
    from mbdg_repro.training.fit import fit as fit
    from mbdg_repro.training.plan import plan as plan
    from mbdg_repro.training.trainer import train as train
    from mbdg_repro.transformations import Transformation as Transformation
    from mbdg_repro.transformations.registry import (
        register_transformation as register_transformation,
    )

__version__ = "0.1.0"


_MODULES = {
    "Algorithm": "algorithms",
    "Constraint": "primal_dual",
    "Constrained": "algorithms.base",
    "DDG": "algorithms.ddg",
    "MBDG": "algorithms.mbdg",
    "ModelBased": "algorithms.mbdg",
    "Run": "inference.run",
    "RunSpec": "spec",
    "Transformation": "transformations",
    "audit": "assess.audit",
    "clear_caches": "store.caches",
    "compare": "assess.compare",
    "fit": "training.fit",
    "list_caches": "store.caches",
    "list_runs": "store.housekeeping",
    "load": "data",
    "load_plugin": "plugins",
    "open_run": "inference.combined",
    "plan": "training.plan",
    "prediction_distance": "primal_dual",
    "register_backbone": "networks.backbones",
    "register_transformation": "transformations.registry",
    "remove_runs": "store.housekeeping",
    "sweep": "sweeps.launch",
    "table": "report.reading",
    "train": "training.trainer",
}
__all__ = ["DivergedError", "InputError", "MissingDataError", "RunError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
