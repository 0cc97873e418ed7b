"""Runs that build on other runs, algorithms from outside the package, and copies of a model."""

import copy
import importlib
import sys
from unittest.mock import patch

import pytest
import torch
from helpers import learner_and_batch, small, train

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.settings import validate
from mbdg_repro.experiments.runs.acceleration import Acceleration, accelerate
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.tables.labels import label
from mbdg_repro.experiments.tables.selection import outcome_of, planned

PLUGIN = """
import torch.nn.functional as F
from mbdg_repro.core.methods import Algorithm


class Student(Algorithm, name="student", title="Student"):
    @classmethod
    def needs(cls, spec):
        return {"teacher": ("mbdg", {"steps": 4})}

    def use(self, role, trained):
        self.teach = trained.predict

    def loss(self, batch):
        return {"loss": F.mse_loss(self.classifier(batch.images), self.teach(batch.images))}
"""


@pytest.fixture
def student(tmp_path, monkeypatch):
    (tmp_path / "my_methods.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with patch.dict(ALGORITHMS):
        importlib.import_module("my_methods")
        yield
    del sys.modules["my_methods"]


def test_workers_import_a_plug_in_and_train_the_chain_of_runs_that_it_needs(student, colored):
    result = mbdg_repro.sweep(
        colored, "student", "oracle", hold_out="-90%", profile="smoke", draws=1, trials=1, workers=1
    )
    assert result.runs[["algorithm", "state"]].to_numpy().tolist() == [
        ["munit", "done"],
        ["mbdg", "done"],
        ["student", "done"],
    ]
    del ALGORITHMS["student"]
    assert outcome_of(result.records[0]).method.label == "Student"


def test_a_needed_run_is_part_of_the_name_and_may_not_see_the_target(student, colored):
    spec = small(colored, "student")
    assert spec.model_copy(update={"plugins": ("moved",)}).key == spec.key
    assert spec.model_copy(update={"needs": {"teacher": small(colored, "erm")}}).key != spec.key
    with pytest.raises(InputError, match="has seen the held-out domain"):
        validate(RunSpec, dict(spec) | {"needs": {"teacher": small(colored, "erm", ())}})


@pytest.mark.parametrize("how", ["opened", "accelerated"])
def test_a_deep_copy_of_a_model_is_independent(colored, how):
    model = train(small(colored, "erm"), colored).model()
    if how == "accelerated":
        model = learner_and_batch(colored, "erm")[0].float().requires_grad_(False)
        accelerate(model, Acceleration(channels_last=True, bfloat16=True))
    twin, images = copy.deepcopy(model), torch.rand(3, 2, 14, 14)
    before = twin.predict(images)
    for weights in model.parameters():
        weights.zero_()
    assert not model.predict(images).any()
    assert before.any() and twin.predict(images).equal(before)


@pytest.mark.parametrize("profile", ["laptop", "paper"])
@pytest.mark.parametrize(
    ("settings", "name", "is_the_papers"),
    [
        ({}, "DDG (with our additions", False),
        ({"additions": "false"}, "DDG (partner reading)", False),
        ({"additions": False, "reading": "printed"}, "DDG (as printed)", True),
        ({"additions": False, "reading": "printed", "warp": True}, "DDG (as printed, with", False),
    ],
)
def test_each_form_of_ddg_has_its_own_name(rotated, profile, settings, name, is_the_papers):
    spec = mbdg_repro.plan(rotated, "ddg", "0", profile=profile, settings=settings)
    method = planned(spec, rotated.domains).method
    assert label(spec).startswith(name) and method.as_published == is_the_papers
    assert not is_the_papers or method.label == name


def test_without_additions_the_generator_descends_the_distance_alone(rotated):
    curves = train(small(rotated, "ddg-aug", additions=False), rotated).record.curves
    assert curves["generator"] == curves["distance"]
    curves = train(small(rotated, "ddg-aug"), rotated).record.curves
    assert curves["generator"] != curves["distance"]
