"""A run's name stands for one result: training cannot change while its revision stays."""

import behaviour
import pytest
from helpers import small, train

from mbdg_repro import InputError
from mbdg_repro.core.methods import base
from mbdg_repro.experiments.runs import revisions


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """One store for all, so that a G is learned once."""
    monkeypatch.setenv("MBDG_HOME", str(tmp_path_factory.getbasetemp() / "behaviour"))


@pytest.mark.parametrize("name", behaviour.RUNS)
def test_the_first_steps_are_those_on_record(name):
    found, expected = behaviour.digest_of(name), behaviour.recorded()[name]
    assert found["revisions"] == expected["revisions"], "Run benchmarks/behaviour.py."
    gap = behaviour.difference(found["curves"], expected["curves"])
    assert gap < behaviour.TOLERANCE, "Raise the revision of what changed, in revisions.py."


def test_a_change_is_recorded_only_once_its_revision_has_risen(new_home, tmp_path, monkeypatch):
    new_home()
    before, copy = behaviour.recorded()["erm"], tmp_path / "losses.json"
    copy.write_bytes(behaviour.RECORDED.read_bytes())
    monkeypatch.setattr(behaviour, "RECORDED", copy)
    monkeypatch.setattr(behaviour, "RUNS", {"erm": behaviour.RUNS["erm"]})
    monkeypatch.setattr(base.Algorithm, "rate_factor", lambda self, step: 0.5)
    with pytest.raises(SystemExit, match="Raise the revision"):
        behaviour.record()
    monkeypatch.setitem(revisions.CHANGES, "algorithm/erm", 1)
    behaviour.record()
    after = behaviour.recorded()["erm"]
    assert after["revisions"] == [2] and after["curves"] != before["curves"]


def test_a_revision_renames_only_the_runs_that_use_the_part(colored, monkeypatch):
    before = {name: small(colored, name, trial=1) for name in ("erm", "mbdg", "munit")}
    monkeypatch.setitem(revisions.CHANGES, "algorithm/munit", 1)
    renamed = {name for name, old in before.items() if small(colored, name, trial=1).key != old.key}
    assert renamed == {"mbdg", "munit"}
    with pytest.raises(InputError, match="Plan it again"):
        train(before["munit"], colored)
