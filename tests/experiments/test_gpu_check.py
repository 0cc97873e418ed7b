"""`make gpu-check`, on the CPU: it passes as the package is, and fails on planted faults."""

import os
import shutil
import time

import gpu_check
import pytest
from gpu_checks import CHECKS
from helpers import ROOT
from warm import python

from mbdg_repro.core.tensors import CPU

SITE = """
import socket, sys
sys.modules["papermill"] = sys.modules["submitit"] = None
socket.socket.connect = socket.getaddrinfo = None
"""


@pytest.fixture
def check(tmp_path):
    """Run it on a copy of the package. The checks have no papermill, submitit or network."""
    shutil.copytree(ROOT / "mbdg_repro", tmp_path / "mbdg_repro")
    (tmp_path / "sitecustomize.py").write_text(SITE)

    def run(*names):
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
        child = python("-m", "gpu_check", "--device=cpu", "--minutes=30", *names, **options)
        return child.returncode, (tmp_path / "outputs" / "gpu-check.txt").read_text()

    return run


def plant(path, right, wrong):
    source = path.read_text(encoding="utf-8")
    assert right in source
    path.write_text(source.replace(right, wrong, 1), encoding="utf-8")


def test_every_check_passes_that_needs_no_cuda(check):
    code, report = check()
    assert code == 0, report
    assert f"{len(CHECKS) - 2} passed, 2 skipped" in report and "waiting for data" in report


def test_a_device_mismatch_a_wrong_loss_and_a_crash_each_fail_alone(check, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(os.cpu_count()))  # So all four are in one queue.
    algorithms = tmp_path / "mbdg_repro" / "core" / "methods"
    risk = "F.cross_entropy(logits[0], batch.labels)"
    plant(algorithms / "augmix.py", risk, f"{risk[:-1]}, torch.ones(2))")
    plant(
        algorithms / "mbdg.py", '{"risk": risk, "loss": risk}', '{"risk": risk, "loss": risk / 2}'
    )
    draw = "batch, transformed = self.draw(batch)  #"
    plant(algorithms / "mbdg.py", draw, '__import__("os")._exit(7)  #')

    code, report = check("augmix", "mbdg", "mbda", "erm")
    mismatch, crash, wrong, untouched = report.splitlines()[2:6]
    assert code == 1 and untouched.startswith("passed  erm") and "3 FAILED, 1 passed" in report
    assert "two devices" in mismatch and "code 7" in crash and "loss at step 1" in wrong


def test_a_check_that_hangs_is_stopped_and_the_rest_are_named():
    results = gpu_check.check_in_children(["erm", "irm"], CPU, time.monotonic() + 0.1)
    assert [each.note for each in results] == [
        "It ran out of time.",
        "No time was left to start it.",
    ]
