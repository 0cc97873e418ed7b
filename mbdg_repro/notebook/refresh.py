"""Saving the project's notebooks with the outputs of a run at their defaults: `make notebooks`."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from mbdg_repro.notebook.catalog import find_notebooks
from mbdg_repro.notebook.kernels import OwnKernel


def refresh(path: Path) -> None:
    """Timings and the interpreter's version are left out, so that only real changes show."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, kernel_manager_class=OwnKernel, record_timing=False)
    client.execute(cwd=str(path.parent))
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for notebook_path in find_notebooks(sys.argv[1:]):
        print(f"Refreshing {notebook_path.name}", file=sys.stderr)
        refresh(notebook_path)
