"""What the notebooks share. docs/notebooks.md describes each name.

They are imported on first use, so that JupyterLab's server and `reproduce` start without torch.
"""

from importlib import import_module
from typing import Any

_NAMES = {
    "analysis.divergence": ["a_distance", "a_distances"],
    "analysis.recolouring": ["change_by"],
    "assess.candidates": ["plan_candidates"],
    "data.augmentation": ["augmix", "domainbed_augmentation"],
    "data.batches": ["Batch"],
    "data.catalog": ["OFFICIAL_COUNTS"],
    "data.inspection": ["inspect"],
    "data.wilds": ["HOSPITALS", "TEST"],
    "errors": ["parse_flags"],
    "notebook.claims": ["Effect", "verdict"],
    "notebook.comparison": ["Layout", "beside_paper", "compare", "fitting_rule"],
    "notebook.display": ["Slider", "show_source"],
    "notebook.example": ["EXAMPLE", "example_folder"],
    "notebook.frames": ["constraint_table", "defaults", "endings", "steadiness"],
    "notebook.grids": ["AS_PRINTED", "AS_RELEASED", "PARTNER", "Rows", "on_cells", "searched"],
    "notebook.plots": ["REFERENCE", "colour", "plain"],
    "notebook.samples": ["generator_grids", "sample_grids", "shown_images"],
    "notebook.steps": ["assert_same_steps", "untrained"],
    "notebook.study": ["Study"],
    "profiles": ["profile_settings"],
    "report.accuracy": ["row_of", "tabulate"],
    "report.acting": ["acted"],
    "report.labels": ["title_of"],
    "report.outcomes": ["outcome_of"],
    "report.published": ["BASELINES", "DDG_BASELINES", "ROWS", "published_row"],
    "report.selection": ["LAST_STEP", "RULES", "select"],
    "report.tables": ["MISSING", "Table", "counted", "earlier_code", "estimate"],
    "seeding": ["seeded", "stream"],
    "system": ["data_folder", "default_outputs"],
    "theory.duality": ["ascend", "dual_of", "fitted_exponent", "vc_bound"],
    "theory.problems": [
        "Floats",
        "Population",
        "Solution",
        "Tabular",
        "TwoColours",
        "joint_of",
        "painted_shapes",
    ],
    "transformations.known": ["Rotation"],
    "transformations.registry": ["fixed_transformations"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = ["frames", "plots", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"mbdg_repro.{_MODULES[name]}"), name)
