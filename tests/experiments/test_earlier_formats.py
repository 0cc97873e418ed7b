"""What the released commit stored, and the names that it gave, still hold."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, first_steps, small, train
from image_sets import picture, save, write_folder
from patients import STRAY, gives_away, write_later_visits, write_patients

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


def test_opening_a_store_rewrites_none_of_it(home):
    assert set(mbdg_repro.list_runs()["profile"]) == {"smoke"}
    for file in STORE.glob("runs/*/record.json"):
        mbdg_repro.open_run(file.parent.name).model()
        assert (home / file.relative_to(STORE)).read_bytes() == file.read_bytes()


def test_its_records_make_a_table(home):
    (table,) = mbdg_repro.table(home, "training-domain")
    labels = [label.split(")")[0] for label in table.numbers["label"].unique()]
    assert labels == [
        "ERM",
        "MBDG (learned G, per-domain",
        "DDG-Aug (with our additions, warp",
    ]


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


IMAGES = ROOT / "tests/released/format-1-images"
ANSWERS = json.loads((IMAGES / "answers.json").read_text())
STORED = {"stored_features": True, "augmentation": "none", "transformation": "colour"}


@pytest.fixture
def of_images(home):
    shutil.copytree(IMAGES, home, dirs_exist_ok=True)


@pytest.mark.parametrize("name", ANSWERS)
def test_a_run_on_image_files_answers_as_it_did(of_images, folder, name):
    run = mbdg_repro.open_run(name)
    found = run.predict(folder / "night", probabilities=True)["probability:cat"]
    assert run.record.spec.key == name and list(found) == pytest.approx(ANSWERS[name], abs=1e-4)
    assert run.evaluate(folder)["accuracy"][2] == run.record.target_accuracy


def test_runs_on_stored_features_are_listed_and_resumed_by_name(of_images, folder, new_home):
    listed = mbdg_repro.list_runs()
    features = list(listed["run"][listed["algorithm"] == "features"])
    assert [mbdg_repro.open_run(name).record.spec.key for name in features] == features
    mbdg_repro.remove_runs(features)
    (begun,) = listed["run"][(listed["status"] == "begun") & (listed["algorithm"] == "mbda")]
    resumed = mbdg_repro.train(mbdg_repro.history_of(begun).spec, folder)
    assert mbdg_repro.open_run(begun).record.spec.key == resumed.path.name == begun
    new_home()
    unbroken = mbdg_repro.fit(folder, "mbda", "night", profile="smoke", settings=STORED)
    assert (first_steps(resumed), first_steps(unbroken)) == ([0, 6], [0])
    assert resumed.record.curves["loss"] == pytest.approx(unbroken.record.curves["loss"], abs=1e-3)


def test_a_run_of_format_1_still_knows_its_images_once_they_have_left_its_folder(
    of_images, folder, home
):
    save(picture(99), folder / "day/cat/new.png")
    for name in ANSWERS:
        assert mbdg_repro.open_run(name).evaluate(folder)["left_out"].tolist() == [8, 8, 0]
    assert not list(home.glob("runs/*/images.pt"))


SECOND = ROOT / "tests/released/format-2"
OF_PATIENTS = json.loads((SECOND / "answers.json").read_text())
ERM, THRESHOLDED, ADAPTED = OF_PATIENTS


@pytest.fixture
def patients(home, tmp_path):
    shutil.copytree(SECOND, home, dirs_exist_ok=True)
    return write_patients(tmp_path / "patients")


@pytest.mark.parametrize("name", OF_PATIENTS)
def test_a_run_of_format_2_answers_as_it_did_and_keeps_all_it_knew(patients, tmp_path, name):
    stored = json.loads((SECOND / "runs" / name / "record.json").read_text())
    later = write_later_visits(tmp_path / "later")
    for _ in ("while it is migrated", "afterwards"):
        run = mbdg_repro.open_run(name)
        found = run.predict(patients / "night/cat", probabilities=True)["probability:cat"]
        assert list(found) == pytest.approx(OF_PATIENTS[name], abs=1e-4)
        assert run.evaluate(later)["domain"].tolist() == ["night"]
        assert run.record.skipped == stored["skipped"] and STRAY in stored["skipped"]
        fields = run.record.model_dump(mode="json")
        for key in ("curves", "evaluations", "environments", "weights_sha256", "adaptation"):
            assert fields[key] == stored[key]


def test_listing_an_older_store_takes_its_patients_out_of_the_runs_folders(patients, home):
    assert gives_away(home / "runs") == {"images.pt", "log.txt", "record.json"}
    assert set(mbdg_repro.list_runs()["status"]) == {"done", "begun"}
    assert not gives_away(home / "runs")
    assert not (home / "runs").stat().st_mode & 0o077
    kept = {"images.pt": "images.pt", "log.txt": "log.txt", "record.json": "earlier-record.json"}
    for old, new in kept.items():
        released = SECOND / "runs" / ERM / old
        assert (home / "private" / ERM / new).read_bytes() == released.read_bytes()
    assert "only the first is read: 1. If" in mbdg_repro.open_run(ERM).warnings[0]


def test_an_older_run_outside_the_store_is_read_where_it_is(tmp_path):
    copy = shutil.copytree(SECOND / "runs" / ERM, tmp_path / "model")
    before = {file: file.read_bytes() for file in copy.iterdir()}
    run = mbdg_repro.open_run(copy)
    assert run.evaluate(write_later_visits(tmp_path / "later"))["domain"].tolist() == ["night"]
    assert STRAY in run.record.skipped
    assert {file: file.read_bytes() for file in copy.iterdir()} == before


def test_a_run_of_format_2_still_knows_the_images_that_it_was_adapted_on(patients, tmp_path):
    labelled = write_folder(tmp_path / "few", ["night"], count=13)
    assert mbdg_repro.open_run(ADAPTED).evaluate(labelled)["images"].item() == 2


def test_a_changed_threshold_is_noticed_in_a_record_of_format_2(patients, home):
    file = home / "runs" / THRESHOLDED / "record.json"
    file.write_text(file.read_text().replace('"threshold":0.25', '"threshold":0.75'))
    with pytest.raises(mbdg_repro.InputError, match="was changed"):
        mbdg_repro.open_run(THRESHOLDED)


def test_runs_of_format_2_are_found_and_resumed(patients, new_home):
    data = mbdg_repro.load(patients, groups_by_domain=True)
    assert small(data, "erm", validation_share=0, steps=20).key == ERM
    spec = small(data, "mbda", transformation="hue")
    resumed = train(spec, data)
    new_home()
    unbroken = train(spec, data)
    assert (first_steps(resumed), first_steps(unbroken)) == ([0, 4], [0])
    assert resumed.record.curves["loss"] == pytest.approx(unbroken.record.curves["loss"], abs=1e-3)
