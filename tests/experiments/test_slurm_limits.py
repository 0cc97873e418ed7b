"""What a sweep asks of sbatch, on a mock site with limits. test_slurm.py has a real cluster."""

import json
import os
import re
import sys
from types import SimpleNamespace

import pytest
from helpers import small

from mbdg_repro import InputError, RunError
from mbdg_repro.experiments.assignments import parse_flags
from mbdg_repro.experiments.sweeps import slurm
from mbdg_repro.notebook.parameters import Parameters
from mbdg_repro.notebook.runner import Runner

SBATCH = """
import json, pathlib, re, sys
file, script = pathlib.Path(sys.argv[0]).with_name("state"), pathlib.Path(sys.argv[1]).read_text()
site, array = json.loads(file.read_text()), re.search(r"--array=0-(\\d+)", script)
size, number = int(array[1]) + 1 if array else 1, len(site["scripts"]) + 1
if len(site["live"]) + size > site["limit"]:
    sys.exit("sbatch: error: QOSMaxSubmitJobPerUserLimit")
name = re.search(r"--job-name=(.*)", script)[1]
site["live"] += [(f"{number}_{place}" if array else str(number), name) for place in range(size)]
site["scripts"].append(script)
file.write_text(json.dumps(site))
print("Submitted batch job", number)
"""


@pytest.fixture
def submit(colored, tmp_path, monkeypatch):
    """Call it to make runs on a site where two jobs end between polls. It returns what was seen."""
    state = tmp_path / "state"
    for name in ("sbatch", "srun", "squeue"):
        (tmp_path / name).write_text(f"#!{sys.executable} -IS{SBATCH}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    ended, queued = set(), []

    def site():
        return json.loads(state.read_text())

    def two_end(seconds):
        queued.append(len(live := site()["live"]))
        ended.update(map(tuple, live[:2]))
        state.write_text(json.dumps(site() | {"live": live[2:]}))

    monkeypatch.setattr(slurm, "time", SimpleNamespace(sleep=two_end))
    monkeypatch.setattr(slurm, "live_jobs", lambda: set(map(tuple, site()["live"])))
    monkeypatch.setattr(slurm, "is_finished", lambda spec: slurm._ticket_of(spec) in ended)

    def run(count, limit=1000, device="cpu", **options):
        state.write_text(json.dumps({"limit": limit, "live": [], "scripts": []}))
        specs, causes = [small(colored, "erm", trial=trial) for trial in range(count)], []
        cluster = slurm.Cluster(colored.origin, device, slurm.check_options(options))
        cluster.run(specs, lambda spec, cause: causes.append(cause))
        assert causes == [None] * count and len(ended) == count
        return SimpleNamespace(most_queued=max(queued), scripts=site()["scripts"])

    return run


def test_no_more_than_most_jobs_are_queued_at_once(submit):
    assert submit(11, most_jobs=4).most_queued == 4


def test_a_sweep_larger_than_the_sites_limit_is_submitted_as_jobs_end(submit):
    assert submit(11, limit=3).most_queued == 3


def test_a_site_that_takes_no_job_gives_its_reason(submit):
    with pytest.raises(RunError, match="QOSMaxSubmitJobPerUserLimit"):
        submit(3, limit=0)


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ({}, ["1"] * 2),
        ({"device": "cuda"}, ["3"] * 2),
        ({"gres": "gpu:1"}, ["3"] * 2),
        ({"gpus": 1, "cpus-per-task": 8}, ["8"] * 2),
        ({"gpus": 1, "cpus-per-gpu": 8}, []),
    ],
)
def test_sbatch_and_srun_are_asked_for_cpus(submit, options, cpus):
    (script,) = submit(1, **options).scripts
    assert re.findall(r"--cpus-per-task=(\d+)", script) == cpus


def test_an_option_may_have_no_value(submit):
    (script,) = submit(1, **parse_flags(["exclusive", "mem=4G"])).scripts
    assert "#SBATCH --exclusive\n" in script and "#SBATCH --mem=4G\n" in script
    with pytest.raises(InputError, match="time needs a value"):
        submit(1, **parse_flags(["time"]))


def test_a_login_node_needs_no_card_to_send_runs_to_one(submit, cli, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    sent = []
    monkeypatch.setattr(slurm.Cluster, "run", lambda cluster, *_: sent.append(cluster.device))
    command = "sweep colored-mnist-5k --algorithm erm --selection oracle --profile smoke"
    for extra in (["--dry-run"], []):
        assert cli(*command.split(), "--executor=slurm", "--device=cuda", *extra)[0] == 0
    assert sent == ["cuda"]
    given = Parameters(profile="paper", output="", executor="slurm", device="cuda")
    runner = Runner(given, {}, {})
    assert (runner._execution().device, runner.device[:4] != "cuda") == ("cuda", True)
