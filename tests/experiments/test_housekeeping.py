"""Listing and removing runs."""

import json
from unittest.mock import Mock

import pytest
from helpers import interrupt, small, train

import mbdg_repro
from mbdg_repro.experiments.store.folder import RunFolder


def test_runs_are_listed_and_a_needed_one_is_kept(folder, cli):
    assert cli("runs")[:2] == (0, "Runs: 0, in 0.0 MB.\n")
    data = mbdg_repro.load(folder)
    done = train(small(data, "mbdg", transformation="colour"), data)
    begun = interrupt(small(data, "mbda", transformation="colour"), data, at=3).path.name
    generator = done.record.spec.generator.key
    rows = {row["algorithm"]: row for row in json.loads(cli("runs", "--json")[1])}
    assert {n: r["status"] for n, r in rows.items()} == {
        "colour": "done",
        "mbdg": "done",
        "mbda": "begun",
    }
    files = [*done.path.iterdir(), RunFolder(done.path).images_file]
    assert rows["mbdg"]["bytes"] == sum(file.stat().st_size for file in files)

    code, _, error = cli("runs", "remove", generator, done.path.name)
    assert code == 2 and f"needed by {begun}" in error and len(mbdg_repro.list_runs()) == 3
    assert cli("runs", "remove", generator, done.path, begun)[0] == 0
    assert mbdg_repro.list_runs().empty


def test_only_an_idle_run_of_the_store_is_removed(folder, home):
    run = mbdg_repro.fit(folder, "erm", profile="smoke")
    for name in ("..", "", "../cache", folder, home / "runs"):
        with pytest.raises(mbdg_repro.InputError, match="has no run"):
            mbdg_repro.remove_runs(name)
    with RunFolder(run.path).locked(), pytest.raises(mbdg_repro.InputError, match="being trained"):
        mbdg_repro.remove_runs(run.path.name)
    assert run.weights()


def test_the_version(cli):
    assert cli("--version")[:2] == (0, f"mbdg-repro {mbdg_repro.__version__}\n")


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_that_cannot_be_opened_is_listed_with_the_reason(folder, monkeypatch, finished):
    data = mbdg_repro.load(folder)
    spec = small(data, "erm")
    train(spec, data) if finished else interrupt(spec, data, at=3)

    def statuses(target, value):
        with monkeypatch.context() as patch:
            patch.setattr(target, value)
            return mbdg_repro.list_runs()["status"].tolist()

    assert statuses("mbdg_repro.experiments.store.formats.FORMAT", 0) == ["of a later format"]
    refusal = Mock(side_effect=PermissionError(13, "Permission denied"))
    assert statuses("io.open", refusal) == ["unreadable"]
