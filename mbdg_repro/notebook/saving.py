"""An extension of JupyterLab's server, so that reading one of our notebooks does not change it.

Installing the package turns it on. It leaves every other notebook alone.
"""

from typing import Any

PINNED = "mbdg_repro_defaults"
"""In a notebook's metadata: the parameters of its records. A reader's edits leave these alone."""
KERNEL = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
"""The same on every machine. JupyterLab would add the interpreter's version on opening."""


def before_saving(model: dict[str, Any], **_: Any) -> None:
    if model["type"] != "notebook" or PINNED not in model["content"]["metadata"]:
        return
    metadata = model["content"]["metadata"]
    if metadata.get("kernelspec", {}).get("name", "python3") == "python3":
        metadata.update(KERNEL)
    for cell in model["content"]["cells"]:
        for output in cell.get("outputs", []):  # A slider would reopen as a line of error.
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(before_saving)
