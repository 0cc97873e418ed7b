"""The imports of the package point one way."""

import ast
import re
import shutil
from graphlib import TopologicalSorter

import pytest
from helpers import ROOT, python

PACKAGE = ROOT / "mbdg_repro"
HEIGHT = {"core": 0, "experiments": 1, "applied": 2, "notebook": 3, "cli": 4}
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for part in HEIGHT
    for file in (PACKAGE / part).rglob("*.py")
}


def imported_by(module):
    """The package's modules that it names, or the part if it names a package's own file."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if not isinstance(node, ast.ImportFrom):
            continue
        base = [*module.split(".")[: -node.level], *filter(None, [node.module])]
        base = ".".join(base) if node.level else node.module
        for alias in node.names:
            names = (
                f"{base}.{alias.name}",
                f"{base}.{alias.name}.__init__",
                base,
                f"{base}.__init__",
            )
            yield from [name for name in names if name in MODULES][:1]


def height(module):
    return HEIGHT[module.split(".")[1]]


def test_imports_point_downwards_without_a_circle_but_for_those_that_the_page_names():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    pairs = re.findall(r"^\| `experiments/(\S+)\.py` \| `applied/(\S+?)(?:\.py)?` \|", page, re.M)
    named = {
        (f"experiments/{a}", f"applied/{b}".replace("shipping/", "shipping/__init__"))
        for a, b in pairs
    }
    named = {tuple(f"mbdg_repro.{name.replace('/', '.')}" for name in pair) for pair in named}
    edges = {(module, other) for module in MODULES for other in imported_by(module)}
    assert {(a, b) for a, b in edges if height(b) > height(a)} == named
    graph = {module: {b for a, b in edges - named if a == module} for module in MODULES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("module", ["cli", "experiments.tables.reading"])
def test_tables_and_the_command_line_start_without_torch(module):
    child = python("-c", f"import sys, mbdg_repro.{module}; print('torch' in sys.modules)")
    assert child.stdout == "False\n", child.stderr


def test_a_run_on_digits_loads_nothing_applied():
    code = """
import sys, mbdg_repro
run = mbdg_repro.fit("colored-mnist-5k", "mbdg", "-90%", profile="smoke", progress=False)
run.transformation(), run.model()
print([name for name in sys.modules if name.startswith(("mbdg_repro.applied", "bs4"))])
"""
    child = python("-c", code)
    assert child.stdout == "[]\n", child.stderr


def test_the_core_works_in_another_project(tmp_path):
    shutil.copytree(PACKAGE / "core", tmp_path / "borrowed")
    code = """
import sys, torch
from borrowed.batch import Batch
from borrowed.loop import train
from borrowed.methods.base import Task, build_algorithm
from borrowed.settings import Setup

labels = torch.arange(8) % 2
images = labels[:, None, None, None] * torch.rand(8, 1, 8, 8)
setup = Setup(pixels=8, steps=30, batch_size=4, hyperparameters={"width": 8})
learner = build_algorithm("coral", setup, Task(1, ("dark", "light"), ("a", "b")))
batches = (Batch(images, labels, torch.arange(8) // 4, step) for step in range(30))
first, *_, last = train(learner, batches)
print(bool(last["risk"] < first["risk"] / 2), "mbdg_repro" in sys.modules)
"""
    child = python("-c", code, cwd=tmp_path)
    assert child.stdout == "True False\n", child.stderr
