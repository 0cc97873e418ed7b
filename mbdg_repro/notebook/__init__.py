"""What the notebooks share. docs/notebooks.md describes each name.

They are imported on first use, so that JupyterLab's server and `reproduce` start without torch.
"""

from importlib import import_module
from typing import Any

_NAMES = {
    "experiments.theory.measures": ["a_distance", "a_distances", "change_by"],
    "applied.assess.candidates": ["plan_candidates"],
    "core.augmentation": ["augmix", "domainbed_augmentation"],
    "core.batch": ["Batch"],
    "core.detail": ["with_detail"],
    "core.tensors": ["resize"],
    "experiments.datasets.catalog": ["OFFICIAL_COUNTS"],
    "applied.images.inspection": ["inspect"],
    "experiments.datasets.wilds": ["HOSPITALS", "TEST"],
    "experiments.assignments": ["parse_flags"],
    "experiments.tables.claims": ["Effect", "verdict"],
    "notebook.layouts": ["Layout", "beside_paper", "compare", "fitting_rule"],
    "notebook.display": ["Slider", "assert_same_steps", "show_source", "untrained"],
    "notebook.example": ["EXAMPLE", "example_folder"],
    "notebook.frames": ["constraint_table", "defaults", "endings", "steadiness"],
    "notebook.grids": ["AS_PRINTED", "AS_RELEASED", "PARTNER", "Rows", "on_cells", "searched"],
    "notebook.plots": ["REFERENCE", "colour", "plain"],
    "notebook.samples": ["generator_grids", "sample_grids", "shown_images"],
    "notebook.study": ["Study"],
    "experiments.profiles": ["profile_settings"],
    "experiments.tables.accuracy": ["row_of", "tabulate"],
    "experiments.tables.constraint_activity": ["acted"],
    "experiments.tables.labels": ["title_of"],
    "experiments.tables.published": ["BASELINES", "DDG_BASELINES", "ROWS", "published_row"],
    "experiments.tables.selection": ["LAST_STEP", "RULES", "outcome_of", "select"],
    "experiments.tables.tables": [
        "MISSING",
        "Table",
        "counted",
        "earlier_code",
        "estimate",
        "signed",
    ],
    "core.seeding": ["seeded", "stream"],
    "experiments.system": ["data_folder", "default_outputs"],
    "experiments.theory.problems": [
        "ascend",
        "dual_of",
        "fitted_exponent",
        "vc_bound",
        "Floats",
        "Population",
        "Solution",
        "Tabular",
        "TwoColours",
        "joint_of",
        "painted_shapes",
    ],
    "core.transformations.known": ["Rotation"],
    "core.transformations.registry": ["fixed_transformations"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = ["frames", "plots", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"mbdg_repro.{_MODULES[name]}"), name)
