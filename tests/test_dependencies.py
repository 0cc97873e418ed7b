"""The declared floors. `make test-lowest` runs every test on them."""

import tomllib
from importlib.metadata import version

import pytest
from helpers import ROOT
from packaging.requirements import Requirement

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
DECLARED = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}


@pytest.mark.parametrize(("name", "broken"), [("typer", "0.15.0"), ("submitit", "1.5.1")])
def test_a_version_that_is_known_not_to_work_is_ruled_out(name, broken):
    assert broken not in DECLARED[name] and version(name) in DECLARED[name]


def test_torch_2_11_is_allowed():
    assert "2.11.0" in DECLARED["torch"] and "0.26.0" in DECLARED["torchvision"]
