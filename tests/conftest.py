import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import mbdg_repro

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

# Runs are compared bit for bit with those of child processes, so all use one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty run store for every test."""
    monkeypatch.setenv("MBDG_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def new_home(tmp_path_factory, monkeypatch):
    """Call it to move on to another empty store."""
    return lambda: monkeypatch.setenv("MBDG_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session")
def colored():
    return mbdg_repro.load("colored-mnist-5k")


@pytest.fixture(scope="session")
def rotated():
    return mbdg_repro.load("rotated-mnist-5k")


@pytest.fixture(scope="session")
def real_data():
    """Call it for a file or folder under MBDG_DATA. The test is skipped if that is missing."""

    def find(name):
        folder = os.environ.get("MBDG_DATA")
        if not folder or not (path := Path(folder, name)).exists():
            pytest.skip(f"needs {name} under MBDG_DATA")
        return path

    return find
