"""What the released commit stored, and the names that it gave, still hold."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, first_steps

import mbdg_repro

STORE = ROOT / "tests/released/format-1"
LOGITS = json.loads((STORE / "logits.json").read_text())
UNFINISHED = {"score_target": "selected", "evaluate_every": 4, "dual_step": 5.0}


@pytest.fixture(autouse=True)
def released(home):
    shutil.copytree(STORE, home)


@pytest.mark.parametrize("name", LOGITS)
def test_a_finished_run_opens_and_predicts_as_it_did(colored, name):
    run = mbdg_repro.open_run(name)
    assert run.record.spec.key == name
    images = colored.domain("-90%", 0, run.record.spec.pixels).train[:3].images()
    expected = torch.tensor(LOGITS[name])
    torch.testing.assert_close(run.model().predict(images), expected, atol=1e-4, rtol=1e-4)


def test_the_same_request_finds_the_stored_run_and_its_generator(colored):
    spec = mbdg_repro.plan(
        colored, "mbdg", "-90%", profile="smoke", settings={"constraint": "per-domain"}
    )
    assert spec.key in LOGITS
    assert mbdg_repro.open_run(spec.generator.key).transformation().seen == ("+90%", "+80%")


def test_a_spec_is_stored_with_the_fields_that_it_had():
    for file in STORE.glob("runs/*/record.json"):
        again = mbdg_repro.open_run(file.parent).record.spec.model_dump(mode="json")
        assert again == json.loads(file.read_text())["spec"]


def test_its_records_make_a_table(home):
    (table,) = mbdg_repro.table(home, "training-domain")
    labels = [label.split(")")[0] for label in table.numbers["label"].unique()]
    assert labels == ["ERM", "MBDG (learned G, per-domain", "DDG-Aug (with our additions"]


def test_an_unfinished_run_resumes(colored, home):
    def fit():
        return mbdg_repro.fit(
            colored, "mbdg", "-90%", profile="smoke", settings=UNFINISHED, device="cpu"
        )

    resumed = fit()
    weights = resumed.model().state_dict()
    shutil.rmtree(resumed.path)
    unbroken = fit()
    assert (first_steps(resumed), first_steps(unbroken)) == ([0, 12], [0])
    # The first steps were rounded by another processor.
    torch.testing.assert_close(weights, unbroken.model().state_dict(), atol=2e-3, rtol=0)
    assert [e.step for e in resumed.record.evaluations] == [4, 8, 12, 16, 20]
