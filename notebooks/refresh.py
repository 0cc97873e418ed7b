"""`make notebooks`: run the notebooks at their defaults, and save them with their outputs."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from mbdg_repro.notebook.kernels import OwnKernel
from mbdg_repro.notebook.parameters import SMOKE_RUNS, declared_parameters, find_notebooks
from mbdg_repro.notebook.saving import KERNEL, PINNED


def refresh(path: Path) -> None:
    """Timings and the interpreter's version are left out, so that only real changes show."""
    notebook = nbformat.read(path, as_version=4)
    notebook.metadata = metadata = KERNEL | {PINNED: declared_parameters(path)}
    nbformat.write(notebook, path)
    client = NotebookClient(notebook, kernel_manager_class=OwnKernel, record_timing=False)
    notebook.metadata = dict(metadata)
    with tempfile.TemporaryDirectory() as store:
        os.environ["MBDG_HOME"] = store
        client.execute(cwd=str(path.parent))
        runs = sorted(run.name for run in Path(store).glob("runs/*"))
    notebook.metadata = metadata | {SMOKE_RUNS: runs}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for notebook_path in find_notebooks(sys.argv[1:]):
        print(f"Refreshing {notebook_path.name}", file=sys.stderr)
        refresh(notebook_path)
