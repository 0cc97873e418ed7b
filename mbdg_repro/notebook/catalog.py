"""The project's notebooks, and the parameters that each declares."""

import ast
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mbdg_repro.errors import require_choice
from mbdg_repro.locations import bundled


def find_notebooks(names: Sequence[str]) -> list[Path]:
    """By name, number or file name, such as 00_quickstart, 00 or quickstart. No names gives all."""
    known = {path.stem: path for path in sorted(bundled("notebooks").glob("*.ipynb"))}
    short = {part: stem for stem in known for part in stem.split("_", 1)}
    stems = [short.get(Path(name).stem, Path(name).stem) for name in names]
    for stem in stems:
        require_choice("notebook", stem, known)
    return [known[stem] for stem in stems or known]


def declared_parameters(notebook: Path) -> dict[str, Any]:
    """The names in the notebook's `parameters` cell, with their defaults."""
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    (cell,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", []))
    statements = ast.parse("".join(cell["source"])).body
    assignments = [statement for statement in statements if isinstance(statement, ast.Assign)]
    return {ast.unparse(line.targets[0]): ast.literal_eval(line.value) for line in assignments}
