import gc
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import warm
from hypothesis import settings
from image_sets import write_folder

import mbdg_repro
from mbdg_repro.cli import main
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.transformations.registry import TRANSFORMATIONS
from mbdg_repro.experiments.backbones.by_name import REGISTERED
from mbdg_repro.experiments.datasets.digits import (
    ColoredMNIST,
    Digits,
    RotatedMNIST,
    installed_digits,
)
from mbdg_repro.experiments.plugins import CODE

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

# Runs are compared bit for bit with those of child processes, so all use one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--slurm", action="store_true", help="start a private Slurm cluster")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would search all that has been imported.


@pytest.fixture(autouse=True, scope="session")
def forked_workers():
    forking = SimpleNamespace(Popen=warm.Popen, PIPE=subprocess.PIPE)
    with patch("mbdg_repro.experiments.sweeps.local.subprocess", forking):
        yield


@pytest.fixture(autouse=True)
def same_draws():
    """A test's random networks and images do not depend on the tests before it."""
    torch.manual_seed(0)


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
def few():
    """Both benchmarks from every eighth digit, for tests whose time would go to scoring."""
    digits = installed_digits()
    digits = Digits(digits.images[::8], digits.labels[::8])
    return {
        "colored": ColoredMNIST("colored-mnist-5k", digits),
        "rotated": RotatedMNIST("rotated-mnist-5k", digits),
    }


@pytest.fixture(scope="session")
def real_data():
    """Call it for a file or folder under MBDG_DATA. The test is skipped if that is missing."""

    def find(name):
        folder = os.environ.get("MBDG_DATA")
        if not folder or not (path := Path(folder, name)).exists():
            pytest.skip(f"needs {name} under MBDG_DATA")
        return path

    return find


@pytest.fixture
def folder(tmp_path):
    """Three domains of two classes, with five images each."""
    return write_folder(tmp_path / "pets")


@pytest.fixture
def data_folder(tmp_path, monkeypatch):
    """An empty MBDG_DATA."""
    monkeypatch.setenv("MBDG_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def plugins(monkeypatch):
    """What the test registers is forgotten after it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    with (
        patch.dict(ALGORITHMS),
        patch.dict(TRANSFORMATIONS),
        patch.dict(REGISTERED),
        patch.dict(CODE),
    ):
        yield


@pytest.fixture
def cli(monkeypatch, capsys):
    """Call it with the arguments of `mbdg-repro`, for its exit code, output and errors."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["mbdg-repro", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
