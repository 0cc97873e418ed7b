"""Sweeps on a real Slurm cluster. `make test-slurm` runs these."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from helpers import first_steps, wait_for
from slurm_cluster import cluster, output_of

import mbdg_repro
from mbdg_repro import RunError

SETTINGS = {"steps": 400, "evaluate_every": 100, "generator.steps": 200}
DIVERGING = """
import mbdg_repro


class Diverging(mbdg_repro.Algorithm, name="diverging"):
    def loss(self, batch):
        return {"loss": self.classifier(batch.images).abs().mean() / 0}
"""
COMMAND = [
    *(sys.executable, "-m", "mbdg_repro", "sweep", "colored-mnist-5k", "--algorithm", "mbdg"),
    *("--selection", "training-domain", "--profile", "smoke", "--hold-out=-90%", "--trials=1"),
    *("--draws=3", "--format=csv"),
]


@pytest.fixture(scope="module", autouse=True)
def slurm(request):
    if not request.config.getoption("--slurm"):
        pytest.skip("starts a Slurm cluster: run make test-slurm")
    with pytest.MonkeyPatch.context() as monkeypatch, cluster(monkeypatch):
        yield


@contextmanager
def launched(executor, settings=SETTINGS):
    with subprocess.Popen(
        [*COMMAND, executor, *(f"--set={name}={value}" for name, value in settings.items())],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def training(home, algorithm, besides=()):
    """The folder and job of a run that has just saved its first checkpoint."""

    def folders():
        return {file.parent for file in home.glob(f"runs/{algorithm}-*/checkpoint-*.pt")}

    folder = min(wait_for(lambda: folders() - set(besides)))
    return folder, json.loads((folder / "slurm.json").read_text())["job"]


def jobs(states):
    listed = output_of("squeue", "--noheader", "--array", f"--states={states}", "--format=%i")
    return set(listed.split())


def weights(home):
    runs = [mbdg_repro.open_run(folder) for folder in home.glob("runs/*")]
    return {run.path.name: run.record.weights_sha256 for run in runs}


def test_an_interrupted_sweep_gives_the_local_table(home, tmp_path, monkeypatch):
    earlier = jobs("all")
    with launched("--executor=slurm") as first:
        wait_for(lambda: len(list(home.glob("runs/*/slurm.json"))) == 4)
        first.kill()

    with launched("--executor=slurm") as second:
        preempted, job = training(home, "munit")
        subprocess.run(["scontrol", "requeue", job], check=True)
        timed_out, job = training(home, "mbdg")
        subprocess.run(["scancel", "--signal=USR2", job], check=True)
        killed, job = training(home, "mbdg", besides=[timed_out])
        subprocess.run(["scancel", "--signal=KILL", job], check=True)
        table = second.communicate(timeout=400)[0]
    assert second.returncode == 0
    # The second launch followed the four live jobs, and submitted only the killed one again.
    assert len(jobs("all") - earlier) == 5
    for folder in (preempted, timed_out, killed):
        start, resumed = first_steps(mbdg_repro.open_run(folder))
        assert start == 0 < resumed

    monkeypatch.setenv("MBDG_HOME", str(tmp_path / "local"))
    with launched("--executor=local") as local:
        assert local.communicate(timeout=400)[0] == table
    assert weights(tmp_path / "local") == weights(home)


def test_ctrl_c_cancels_the_jobs(home):
    with launched("--executor=slurm", SETTINGS | {"generator.steps": 10**7}) as sweep:
        training(home, "munit")
        sweep.send_signal(signal.SIGINT)
        assert sweep.wait(60)
    wait_for(lambda: not jobs("pending,running,completing"), 30)
    assert not list(home.glob("private/mbdg-*/log.txt"))
    assert list(home.glob("private/munit-*/log.txt"))


def test_a_failed_job_and_a_refused_one_give_their_causes(colored, tmp_path, plugins):
    (file := tmp_path / "mine.py").write_text(DIVERGING)
    mbdg_repro.load_plugin(file)
    options = {"profile": "smoke", "hold_out": "-90%", "trials": 1, "draws": 1, "executor": "slurm"}
    result = mbdg_repro.sweep(colored, ["diverging", "erm"], "oracle", **options)
    (failure,) = result.failures
    assert "became" in failure.cause and "DivergedError" in failure.log.read_text()
    assert [record.spec.algorithm for record in result.records] == ["erm"]
    with pytest.raises(RunError, match="invalid partition"):
        mbdg_repro.sweep(colored, "irm", "oracle", slurm={"partition": "none"}, **options)


def test_compare_runs_a_plug_in_on_the_cluster(folder, tmp_path, home, plugins):
    (file := tmp_path / "mine.py").write_text(
        "import mbdg_repro\nmbdg_repro.register_transformation('dim')(lambda images: images / 2)"
    )
    mbdg_repro.load_plugin(file)
    options = {"profiles": "smoke", "settings": {"transformation": "dim"}, "executor": "slurm"}
    result = mbdg_repro.compare(folder, "mbdg", hold_out="night", **options)
    (trained,) = result.run.record.spec.members.values()  # Two classes get a threshold.
    assert trained.code.keys() == {"G"}
    assert len(list(home.glob("runs/mbdg-*/slurm.json"))) == 3
