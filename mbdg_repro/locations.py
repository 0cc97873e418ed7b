"""Where data is looked up, where runs go, and where the notebooks are."""

import os
from pathlib import Path

from platformdirs import user_data_path

PACKAGE = Path(__file__).resolve().parent


def data_folder() -> Path:
    """Datasets. Only read, so it may be read-only."""
    return _from_environment("MBDG_DATA", user_data_path("mbdg-repro") / "data")


def home_folder() -> Path:
    """Runs and caches."""
    return _from_environment("MBDG_HOME", user_data_path("mbdg-repro"))


def checkout() -> Path | None:
    """The source checkout that the package runs from, or None if it was installed from a wheel."""
    return None if (PACKAGE / "bundled").is_dir() else PACKAGE.parent


def bundled(folder: str) -> Path:
    """The project's `notebooks` or `figures`, in the checkout or inside the installed package."""
    return (checkout() or PACKAGE / "bundled") / folder


def default_outputs(profile: str) -> Path:
    """Executed notebooks, and the figures of any profile but the laptop's."""
    return (checkout() or Path.cwd()) / "outputs" / profile


def default_figures(profile: str) -> Path | None:
    """Where a notebook writes unless told otherwise. At the smoke profile it writes nothing."""
    if profile == "laptop":
        return (checkout() or Path.cwd()) / "figures"
    return None if profile == "smoke" else default_outputs(profile) / "figures"


def _from_environment(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
