"""A run's folder may be passed on, and the store is its owner's alone."""

import json
import os
import shutil
import stat
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import ROOT, small, train
from patients import STRAY, gives_away, write_later_visits, write_patients
from torch.utils.data import TensorDataset

import mbdg_repro
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.sweeps.launch import Execution

STORED = {"stored_features": True, "augmentation": "none"}
with_modes = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture
def patients(tmp_path):
    return write_patients(tmp_path / "patients")


@pytest.fixture
def run(patients):
    data = mbdg_repro.load(patients, groups_by_domain=True)
    return train(small(data, "erm", validation_share=0), data)


def modes(home):
    return {path.name: stat.S_IMODE(path.stat().st_mode) & 0o777 for path in home.iterdir()}


def test_the_folder_of_a_sweeps_run_names_no_file_and_shows_no_picture(patients, home):
    data = mbdg_repro.load(patients, groups_by_domain=True)
    spec = small(data, "erm")
    assert not Execution.of("local", 1, {}, "cpu").make([spec], data, progress=False)
    assert not gives_away(home / "runs")
    assert gives_away(home / "private") == {"images.pt", "log.txt", "skipped.json"}
    run = mbdg_repro.open_run(spec.key)
    assert list(run.record.skipped) == [STRAY]
    assert "SURNAME" not in run.record.model_dump_json()


def test_a_copied_run_works_and_says_what_it_cannot_check(run, patients, new_home, caplog):
    later = write_later_visits(patients.with_name("later"))
    copy = shutil.copytree(run.path, patients.with_name("model"))
    assert mbdg_repro.open_run(copy).evaluate(later)["images"].sum() == 8
    assert "cannot check" not in caplog.text

    new_home()
    assert mbdg_repro.open_run(run.path).evaluate(later)["images"].sum() == 8
    copied = mbdg_repro.open_run(copy)
    assert copied.predict(patients / "night").equals(run.predict(patients / "night"))
    assert copied.evaluate(later)["domain"].tolist() == ["night"]
    assert "may have trained on" in caplog.text
    elsewhere = write_later_visits(patients.with_name("elsewhere"), ["day", "new"])
    assert copied.evaluate(elsewhere)["domain"].tolist() == ["new"]
    assert copied.adapt(patients).record.adaptation["images"] == 49


@pytest.mark.parametrize(
    ("in_training", "later", "scored"),
    [(True, False, ["new"]), (False, True, ["new"]), (True, True, ["new"]), (False, False, [])],
)
def test_a_run_knows_its_patients_whoever_says_that_domains_number_them_anew(
    patients, tmp_path, in_training, later, scored
):
    data = mbdg_repro.load(patients, groups_by_domain=in_training)
    run = train(small(data, "erm", (), validation_share=0), data)
    visits = write_later_visits(tmp_path / "later", ["day", "new"])
    scores = run.evaluate(mbdg_repro.load(visits, groups_by_domain=later))
    assert scores["domain"].tolist() == scored


def test_patients_of_no_named_domain_may_be_those_of_training(run, tmp_path):
    visits = write_later_visits(tmp_path / "later", ["day"], names_domains=False)
    assert run.evaluate(visits).empty
    assert run.evaluate(mbdg_repro.load(visits, groups_by_domain=True))["images"].item() == 8


@with_modes
def test_a_new_store_is_closed_and_stays_shared_once_it_is(folder, home):
    mbdg_repro.fit(folder, "erm", profile="smoke")
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert modes(home) == dict.fromkeys(["runs", "private", "cache"], 0o700)

    for place in (home, *home.iterdir()):
        place.chmod(0o750)
    shutil.rmtree(home / "cache")
    mbdg_repro.fit(folder, "erm", profile="smoke", trial=1)
    assert modes(home)["runs"] == 0o750 and modes(home)["cache"] & 0o707 == 0o700


@with_modes
@pytest.mark.parametrize(("mode", "left"), [(0o755, 0o700), (0o1777, 0o700), (0o2775, 0o770)])
def test_an_open_folder_keeps_its_mode_and_the_store_inside_is_closed(folder, home, mode, left):
    (home / "runs/erm-0123456789abcdef").mkdir(parents=True)
    (home / "runs").chmod(0o775)
    home.chmod(mode)
    mbdg_repro.fit(folder, "erm", profile="smoke")
    assert stat.S_IMODE(home.stat().st_mode) == mode and modes(home)["runs"] == left
    assert not any(found & ~left for found in modes(home).values())


def test_another_users_store_is_refused_with_the_reason(run, home, cli, monkeypatch):
    refusal = Mock(side_effect=PermissionError(13, "Permission denied"))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "iterdir", refusal)
        patch.setattr(Path, "read_bytes", refusal)
        answers = [cli("runs"), cli("table", home), cli("predict", run.path.name, home)]
    assert all(code == 2 and "Permission denied" in error for code, _, error in answers)


def test_the_caches_are_shown_and_cleared_and_nothing_else_is(folder, home, cli):
    run = mbdg_repro.fit(folder, "erm", profile="smoke", settings=STORED)
    mbdg_repro.load(TensorDataset(torch.rand(4, 3, 8, 8), torch.arange(4) % 2))
    (home / "datasets/mine").mkdir()
    before = run.evaluate(folder)
    caches = mbdg_repro.list_caches()
    assert caches["holds"].tolist() == ["decoded images", "features", "copy of torch Datasets"]
    files = [*home.glob("cache/**/*.*"), *home.glob("datasets/**/*.*")]
    assert caches["bytes"].sum() == sum(file.stat().st_size for file in files)
    assert str(folder) in cli("runs")[1]
    assert {row["status"] for row in json.loads(cli("runs", "--json")[1])} == {"done"}

    with RunFolder(run.path).locked():
        assert cli("runs", "clear")[0] == 2
    assert cli("runs", "clear")[0] == 0
    assert not any(file.exists() for file in files) and (home / "datasets/mine").exists()
    assert run.evaluate(folder).equals(before)


def test_removing_a_run_leaves_nothing_of_it(run, home):
    mbdg_repro.remove_runs(run.path)
    mbdg_repro.clear_caches()
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_a_copied_run_scores_no_training_image_of_its_data_or_of_one_domain(folder, new_home):
    run = mbdg_repro.fit(folder, "erm", "night", profile="smoke")
    at_home = run.evaluate(folder)
    copy = shutil.copytree(run.path, folder.with_name("model"))
    new_home()
    copied = mbdg_repro.open_run(copy)
    assert copied.evaluate(folder).equals(at_home) and copied.evaluate(folder / "day").empty
    assert copied.evaluate(folder / "night")["images"].item() == 10


@with_modes
def test_a_teams_own_folders_stay_open_and_what_the_store_adds_is_closed(folder, home, cli):
    theirs = [home / name for name in ("datasets/slides", "cache/wheels", "runs/Jan02_12-00-00")]
    for place in theirs:
        place.mkdir(parents=True)
        place.parent.chmod(0o775)
    mbdg_repro.fit(folder, "erm", profile="smoke")
    mbdg_repro.load(TensorDataset(torch.rand(4, 3, 8, 8), torch.arange(4) % 2))
    for place in theirs:
        assert modes(home)[place.parent.name] == 0o775
        assert {mode for name, mode in modes(place.parent).items() if name != place.name} == {0o700}
    assert len(mbdg_repro.list_runs()) == 1 and cli("runs", "remove", theirs[2].name)[0] == 2


def test_an_unfinished_older_run_loses_its_log_when_it_is_listed(home):
    shutil.copytree(ROOT / "tests/released/format-2", home)
    run = next(home.glob("runs/mbda-*"))
    (run / "log.txt").write_text("JANE_DOE.png")
    mbdg_repro.list_runs()
    assert not (run / "log.txt").exists()
    assert (home / "private" / run.name / "log.txt").read_text() == "JANE_DOE.png"


def test_a_store_that_can_only_be_read_is_listed_and_says_why_nothing_is_removed(
    run, cli, monkeypatch
):
    refusal = Mock(side_effect=OSError(30, "Read-only file system"))
    monkeypatch.setattr("filelock.FileLock.acquire", refusal)
    monkeypatch.setattr("shutil.rmtree", refusal)
    assert cli("runs")[0] == 0
    code, _, error = cli("runs", "remove", run.path.name)
    assert code == 1 and "Read-only" in error
