"""What `pytest --nbval` does not see: papermill's parameters, the wheel, and the saved files."""

import ast
import os
import re
import tomllib
import zipfile
from itertools import chain

import nbformat
import papermill
import pytest
from helpers import ROOT
from image_sets import write_folder
from warm import python

from mbdg_repro import InputError
from mbdg_repro.experiments import system
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.parameters import Parameters, declared_parameters, find_notebooks
from mbdg_repro.notebook.study import Study

RUN = r"[a-z-]+-[0-9a-f]{16}"
PLUGIN = """
import mbdg_repro

assert "site" in mbdg_repro.__file__.split("/")


class Mine(mbdg_repro.Algorithm, name="mine"):
    def loss(self, batch):
        return {"loss": self.classifier(batch.images).square().mean()}
"""


@pytest.mark.parametrize("path", find_notebooks([]), ids=lambda path: path.stem)
def test_a_notebook_is_small_executed_and_smoke_by_default(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in cells)
    assert Parameters(**declared_parameters(path)).profile == "smoke"
    assert path.stat().st_size < 10**6
    assert str(ROOT) not in path.read_text(encoding="utf-8")


def test_notebooks_import_only_documented_modules_and_names():
    pages = {"mbdg_repro": "api.md", "mbdg_repro.notebook": "notebooks.md"}
    for path in find_notebooks([]):
        code = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        for node in ast.walk(ast.parse("\n".join(code))):
            if isinstance(node, ast.Import):
                assert not any(alias.name.startswith("mbdg_repro.") for alias in node.names), path
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("mbdg_repro"):
                page = (ROOT / "docs" / pages[node.module]).read_text()
                assert all(re.search(rf"`{alias.name}\b", page) for alias in node.names), path


def recorded_runs(notebooks="*"):
    files = sorted(ROOT.glob(f"figures/{notebooks}/records/*.jsonl"))
    return [r for file in files for r in ResultsFolder(file.parents[1]).read_runs(file.stem)]


def test_recorded_runs_are_real_runs_of_reported_trials():
    records = recorded_runs()
    own = {"27": {"paper"}, "29": {"foundation"}, "30": {"scratch"}}
    own |= {"22": {"scratch", "laptop"}, "23": {"scratch"}, "33": {"scratch"}}
    own["31"] = {"foundation", "finetune", "scratch"}
    for folder in ROOT.glob("figures/*"):
        assert {r.spec.profile for r in recorded_runs(folder.name)} <= own.get(
            folder.name[:2], {"laptop"}
        )
    full_size = [r for r in records if r.spec.profile == "paper" and r.spec.algorithm != "munit"]
    *digits, pacs = full_size
    sizes = [(r.step, r.spec.pixels, r.spec.hyperparameters["width"]) for r in digits]
    assert sizes == [(5001, 28, 64)] * 13
    assert (pacs.step, pacs.spec.pixels, pacs.spec.backbone) == (300, 224, "resnet50.tv_in1k")
    assert (pacs.spec.batch_size, pacs.spec.backbone_weights) == (32, "pretrained")
    assert max(record.spec.trial for record in records) < 100


def test_a_misspelt_parameter_given_to_papermill_stops_it_before_training(tmp_path, home):
    (notebook,) = find_notebooks(["03"])
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean 'profile'"):
        papermill.execute_notebook(notebook, tmp_path / "out.ipynb", {"profle": "laptop"})
    assert not (home / "runs").exists()


def test_changed_parameters_never_overwrite_the_recorded_results(tmp_path):
    given = declared_parameters(*find_notebooks(["00"])) | {"output": str(tmp_path)}
    Study("00_quickstart", **given | {"profile": "laptop", "held_out": 75}).keep_runs("runs", [])
    assert (tmp_path / "00_quickstart/held_out=75/records/runs.jsonl").is_file()
    assert system.default_figures("smoke") is None
    assert system.default_figures("laptop").is_relative_to(ROOT / "outputs")
    with pytest.raises(InputError, match="trial='first'"):
        Study("00_quickstart", **given | {"trial": "first"})


def test_the_wheel_reproduces_and_takes_a_plug_in_outside_the_checkout(tmp_path):
    built = python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    child = python("-m", "mbdg_repro", "reproduce", "00", cwd=tmp_path, env=environment)
    assert child.returncode == 0, child.stdout + child.stderr
    assert "laptop profile" in child.stdout
    redrawn = tmp_path / "outputs/smoke/figures/00_quickstart/accuracy.csv"
    assert redrawn.read_text() == (ROOT / "figures/00_quickstart/accuracy.csv").read_text()

    (tmp_path / "mine.py").write_text(PLUGIN)
    sweep = ["sweep", write_folder(tmp_path / "pets"), "--plugin=mine.py", "--algorithm=mine"]
    sweep += ["--selection=oracle", "--profile=smoke", "--draws=1", "--trials=1", "--workers=1"]
    child = python("-m", "mbdg_repro", *sweep, cwd=tmp_path, env=environment)
    assert child.returncode == 0 and "| mine |" in child.stdout, child.stderr


def test_the_conda_environment_has_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    conda = (ROOT / "environment.yml").read_text()
    conda = conda.replace("pytorch", "torch").replace("matplotlib-base", "matplotlib")
    wanted = {*project["dependencies"], *chain(*project["optional-dependencies"].values())} - {
        "mbdg-repro[onnx]"
    }
    assert wanted <= set(re.findall(r"- (\S+)", conda))


def test_every_run_that_a_table_names_is_recorded():
    kept = "".join(file.read_text() for file in ROOT.glob("figures/*/records/*.json"))
    known = {record.spec.key for record in recorded_runs()} | set(re.findall(RUN, kept))
    named = {
        run for csv in ROOT.glob("figures/*/*.csv") for run in re.findall(RUN, csv.read_text())
    }
    assert named and named <= known
