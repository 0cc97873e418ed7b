"""The imports of the package point one way. docs/architecture.md has the reasons."""

import ast
import sys

import pytest
from helpers import ROOT, python

PACKAGE = ROOT / "mbdg_repro"
FILES = sorted(PACKAGE.rglob("*.py"))
LAYERS = [
    {"__version__", "errors", "primal_dual", "seeding"},
    {"spec", "system", "devices"},
    {"search", "plugins", "store"},
    {"profiles", "data"},
    {"networks"},
    {"transformations"},
    {"algorithms"},
    {"report"},
    {"inference"},
    {"training"},
    {"sweeps", "analysis", "theory"},
    {"assess"},
    {"notebook"},
    {"cli"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *rest = f"{prefix}{alias.name}".split(".")
                yield from rest[:1] if package == "mbdg_repro" else []


def test_imports_point_downwards():
    upwards = [
        (str(file.relative_to(PACKAGE)), other)
        for file in FILES
        if not (own := file.relative_to(PACKAGE).parts[0].removesuffix(".py")).startswith("__")
        for other in imported_parts(file)
        if other != own and HEIGHT[other] >= HEIGHT[own]
    ]
    assert not upwards


@pytest.mark.parametrize("module", ["cli", "report.reading"])
def test_tables_and_the_command_line_start_without_torch(module):
    child = python("-c", f"import sys, mbdg_repro.{module}; print('torch' in sys.modules)")
    assert child.stdout == "False\n", child.stderr


def test_the_constraint_needs_only_torch():
    code = "import sys, torch; before = set(sys.modules); from mbdg_repro import Constraint; "
    code += "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    child = python("-c", code)
    assert set(child.stdout.split()) - set(sys.stdlib_module_names) == {"mbdg_repro"}, child.stderr
