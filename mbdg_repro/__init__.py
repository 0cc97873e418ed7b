"""Model-based (MBDG) and disentanglement-constrained (DDG) domain generalization.

The names below are the public API; docs/api.md describes them. They are imported on first use,
so that the command line starts without loading torch.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mbdg_repro.core import WATCHERS
from mbdg_repro.core.errors import DivergedError, InputError, MissingDataError, RunError

if TYPE_CHECKING:
    from mbdg_repro.applied.assess.audit import audit as audit
    from mbdg_repro.applied.assess.compare import compare as compare
    from mbdg_repro.core.learning import learn_transformation as learn_transformation
    from mbdg_repro.core.methods import Algorithm as Algorithm
    from mbdg_repro.core.methods.base import Constrained as Constrained
    from mbdg_repro.core.methods.ddg_algorithms import DDG as DDG
    from mbdg_repro.core.methods.ddg_objective import DDGObjective as DDGObjective
    from mbdg_repro.core.methods.mbdg import MBDG as MBDG
    from mbdg_repro.core.methods.mbdg import MBDGObjective as MBDGObjective
    from mbdg_repro.core.methods.mbdg import ModelBased as ModelBased
    from mbdg_repro.core.primal_dual import Constraint as Constraint
    from mbdg_repro.core.primal_dual import prediction_distance as prediction_distance
    from mbdg_repro.core.transformations import Transformation as Transformation
    from mbdg_repro.core.transformations.files import load_transformation as load_transformation
    from mbdg_repro.core.transformations.quality import (
        check_transformation as check_transformation,
    )
    from mbdg_repro.core.transformations.registry import (
        register_transformation as register_transformation,
    )
    from mbdg_repro.experiments.backbones.by_name import register_backbone as register_backbone
    from mbdg_repro.experiments.datasets import load as load
    from mbdg_repro.experiments.plugins import load_plugin as load_plugin
    from mbdg_repro.experiments.runs.fit import fit as fit
    from mbdg_repro.experiments.runs.plan import plan as plan
    from mbdg_repro.experiments.runs.run import Run as Run
    from mbdg_repro.experiments.runs.run import open_run as open_run
    from mbdg_repro.experiments.runs.trainer import train as train
    from mbdg_repro.experiments.spec import RunSpec as RunSpec
    from mbdg_repro.experiments.store.housekeeping import clear_caches as clear_caches
    from mbdg_repro.experiments.store.housekeeping import list_caches as list_caches
    from mbdg_repro.experiments.store.housekeeping import list_runs as list_runs
    from mbdg_repro.experiments.store.housekeeping import remove_runs as remove_runs
    from mbdg_repro.experiments.store.progress import history_of as history_of
    from mbdg_repro.experiments.sweeps.launch import sweep as sweep
    from mbdg_repro.experiments.tables.reading import table as table

__version__ = "0.4.0"


# The imports above are the one list of the exports. Type checkers read it, and so does this.
_MODULES = {
    alias.name: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
    if alias.asname and node.module
}
__all__ = ["DivergedError", "InputError", "MissingDataError", "RunError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__


def _note_code(kind: str, name: str, definition: Any) -> None:
    from mbdg_repro.experiments.plugins import note_code

    note_code(kind, name, definition)


WATCHERS.append(_note_code)
