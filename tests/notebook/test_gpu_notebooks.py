"""The notebooks at the gpu profile, on made-up records that never leave these tests.

The profile keeps its rules and trials, and gets the smoke profile's sizes. Networks are untrained.
"""

import json
import re
import shutil
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT

from mbdg_repro import Run
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.seeding import seed_of
from mbdg_repro.experiments.datasets.outlines import OUTLINES, Outline
from mbdg_repro.experiments.profiles import PROFILES, profile_settings
from mbdg_repro.experiments.runs.trainer import Trainer
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Balanced, Environment, Evaluation, Record
from mbdg_repro.experiments.sweeps.launch import Execution, Failure
from mbdg_repro.experiments.tables.labels import label
from mbdg_repro.notebook import results, runner
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.parameters import declared_parameters, find_notebooks

LEFT_OUT = ("09", "27", "29", "30", "31")
"""09 makes only pictures. The others have the same runs at every profile, and real records."""
WHERE = Environment(
    first_step=0, started="", versions={}, commit=None, modified=None, system="", processor="",
    device="made up", threads=1,
)  # fmt: skip


class Noise(Outline):
    def domain(self, name, trial, pixels, share=0.2):
        draws = np.random.default_rng(seed_of(name))
        domain = super().domain(name, trial, pixels, share)
        array = draws.integers(256, size=(self.counts[name], 3, pixels, pixels), dtype=np.uint8)

        def filled(split):
            rows = torch.arange(len(split))
            return replace(split, array=array, rows=rows, labels=rows % len(self.classes))

        return replace(domain, train=filled(domain.train), validation=filled(domain.validation))


def made_up(spec, data):
    draws = np.random.default_rng(seed_of(spec.key))
    algorithm = ALGORITHMS[spec.algorithm]
    sources = data.sources(spec.held_out)

    def scores(domains):
        return {name: draws.uniform(0.5, 0.9) for name in domains}

    steps = [spec.steps // 2, spec.steps]
    terms = ["risk", "loss", "discriminator", "adversarial", "image", "content", "style"]
    terms += ["distance", "multiplier"] * ("margin" in spec.hyperparameters)
    curves = {name: list(draws.uniform(0.5, 1, 2)) for name in terms}
    if spec.hyperparameters.get("dual_step") == 0:
        curves["multiplier"] = 2 * [spec.hyperparameters["multiplier"]]
    evaluations = []
    for step in steps if algorithm.classifies else []:
        parts = {"validation": scores(data.domains), "target": scores(spec.held_out)}
        parts["transformed"] = scores(sources if spec.name_of_g else [])
        regions = scores(data.domains if "fmow" in data.name else [])
        evaluations.append(
            Evaluation(step=step, **parts, worst_region=regions, balanced=Balanced(**parts))
        )
    return Record(
        spec=spec,
        title=algorithm.title,
        step=spec.steps,
        curves={"step": steps} | curves,
        probes=[{"step": spec.steps, "gradient_share": 0.5, "error": 0.1}],
        evaluations=evaluations,
        environments=[WHERE],
        channels=data.channels,
        classes=data.classes,
        domains=data.domains,
        seen=dict.fromkeys(sources, 1),
        weights_sha256="",
    )


@pytest.fixture
def pretence(monkeypatch, few):
    """The made-up store, by each run's name."""
    store = {}

    def train(self, spec, callback=None):
        for run in (*spec.prerequisites, spec):
            if run.key not in store:
                store[run.key] = made_up(run, self.data)
        return Run(store[spec.key], RunFolder.of(spec.key).path)

    def make(self, specs, data, progress):
        for spec in specs:
            train(Trainer(data, None), spec)
        return []

    def load(self, name):
        if "mnist" in name:
            return few[name.partition("-")[0]]
        if name not in OUTLINES:
            return really_load(self, name)
        outline = OUTLINES[name]
        return Noise(
            name, outline.families, dict.fromkeys(outline.domains, 40), outline.class_count
        )

    really_load = runner.Runner._load
    sweeps = {f: {"sweep": own["sweep"]} for f, own in PROFILES["paper"].items() if "sweep" in own}
    small = {family: {} for family in ("digits", "images")}
    for family, sections in small.items():
        for section in PROFILES["smoke"][family]:
            sections[section] = profile_settings("smoke", [family], [section])
    monkeypatch.setitem(PROFILES, "paper", sweeps | small)
    monkeypatch.setattr(runner.Runner, "_load", load)
    monkeypatch.setattr(Trainer, "train", train)
    monkeypatch.setattr(Execution, "make", make)
    monkeypatch.setattr(RunFolder, "read_record", lambda self: store.get(self.path.name))
    monkeypatch.setattr(Run, "_load_into", lambda *_: None)
    monkeypatch.setattr(ResultsFolder, "write_figure", lambda *_: None)
    monkeypatch.setattr(results.plt, "show", lambda: plt.close("all"))
    return store


def run_all_cells(notebook, output, **parameters):
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    variables = {"__name__": __name__}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec(compile("".join(cell["source"]), notebook.name, "exec"), variables)
        if "parameters" in cell["metadata"].get("tags", []):
            variables |= {"profile": "gpu", "device": "cpu", "output": str(output)} | parameters


def tables_in(folder):
    return "".join(file.read_text(encoding="utf-8") for file in folder.glob("*.csv"))


def test_every_planned_run_reaches_a_table_and_every_claim_has_runs(pretence, tmp_path):
    for notebook in find_notebooks([]):
        if "dry_run" not in declared_parameters(notebook) or notebook.stem[:2] in LEFT_OUT:
            continue
        run_all_cells(notebook, tmp_path)
        tables = tables_in(tmp_path / notebook.stem)
        records = ResultsFolder(tmp_path / notebook.stem).all_runs()
        # A run that holds out two domains only helps to choose another's step.
        scored = [r.spec for r in records if r.evaluations and len(r.spec.held_out) == 1]
        assert not [label(spec) for spec in scored if spec.key not in tables], notebook.stem
    for name in ("27_paper_size", "30_blood_cells"):
        shutil.copytree(ROOT / "figures" / name / "records", tmp_path / name / "records")
    run_all_cells(*find_notebooks(["28"]), tmp_path)
    claims = pd.concat(map(pd.read_csv, (tmp_path / "28_claims").glob("*.csv")))
    assert len(claims) > 70
    assert not list(claims.loc[claims["verdict"] == "not run", "claim"])


@pytest.mark.parametrize("number", ["06", "11", "21", "23", "24", "25", "33"])
def test_a_notebook_writes_its_tables_when_every_ddg_fails(pretence, tmp_path, monkeypatch, number):
    make = Execution.make

    def make_the_others(self, specs, data, progress):
        failed = [spec for spec in specs if spec.algorithm in ("ddg", "ddg-aug")]
        make(self, [spec for spec in specs if spec not in failed], data, progress)
        return [Failure(spec.key, "Out of memory.", tmp_path) for spec in failed]

    monkeypatch.setattr(Execution, "make", make_the_others)
    (notebook,) = find_notebooks([number])
    run_all_cells(notebook, tmp_path, trials=1)
    tables = "".join(file.read_text("utf-8") for file in (tmp_path / notebook.stem).rglob("*.md"))
    assert re.search(r"DDG \(as printed\).* failed, with .* held out. Out of memory.", tables)
    assert re.search(r"\| ERM \| \d", tables)
