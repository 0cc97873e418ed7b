"""Which runs a sweep makes, and how the local pool makes them."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from helpers import small, train, wait_for
from scipy.stats import kstest

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.settings import draw_values, power, uniform
from mbdg_repro.experiments import system
from mbdg_repro.experiments.profiles import PROFILES
from mbdg_repro.experiments.sweeps import local
from mbdg_repro.experiments.sweeps.grid import plan_grid
from mbdg_repro.experiments.sweeps.jobs import unfinished
from mbdg_repro.notebook import AS_RELEASED

SMALL = {"profile": "smoke", "hold_out": "-90%", "trials": 1, "workers": 2, "progress": False}


def grid(data, algorithms, rule, hold_out=(), profile="smoke", settings=None, **size):
    return plan_grid(data, algorithms, rule, hold_out, profile, size, settings or {}).classifiers


def test_draws_follow_their_range_and_a_new_range_disturbs_no_other():
    ranges = {"rate": power(10, -4.5, -2.5), "size": power(2, 3, 9, whole=True)}
    draws = [draw_values(ranges, draw, 0) for draw in range(1, 400)]
    assert kstest(np.log10([d["rate"] for d in draws]), "uniform", (-4.5, 2)).pvalue > 0.01
    assert {d["size"] for d in draws} <= set(range(8, 512))
    assert draw_values({"a": uniform(0, 1)} | ranges, 1, 0).items() > draws[0].items()
    assert draw_values(ranges, 0, 0) == {} and draw_values(ranges, 1, 1) != draws[0]


@pytest.mark.parametrize("profile", PROFILES)
def test_every_draw_of_every_algorithm_is_a_valid_run(colored, folder, profile):
    names = [name for name, learner in ALGORITHMS.items() if learner.classifies]
    names = [n for n in names if not (ALGORITHMS[n].needs_pixels and profile == "foundation")]
    digits = [colored] if "digits" in PROFILES[profile] else []
    for data in (*digits, mbdg_repro.load(folder)):
        specs = grid(data, names, "oracle", data.domains[0], profile, draws=5, trials=1)
        # On images, the DDG authors' search leaves the learning rate as it is.
        specs = [spec for spec in specs if data is colored or spec.algorithm not in AS_RELEASED]
        assert len({(s.algorithm, s.hyperparameters["learning_rate"]) for s in specs}) == len(specs)


def test_the_papers_protocol_has_domainbeds_number_of_runs(colored):
    assert len(grid(colored, "erm", "leave-one-domain-out", profile="paper")) == 360
    assert len(grid(colored, "erm", "training-domain", profile="paper")) == 180


def test_a_draw_is_the_same_whatever_is_held_out_and_g_excludes_all_of_that(colored):
    specs = grid(colored, ["mbdg", "mbda"], "leave-one-domain-out", "-90%", trials=1)
    assert {s.held_out for s in specs} == {("-90%",), ("+90%", "-90%"), ("+80%", "-90%")}
    assert len({(s.algorithm, s.draw, str(s.hyperparameters)) for s in specs}) == 4
    assert all(spec.generator.held_out == spec.held_out for spec in specs)
    assert [spec.algorithm == "munit" for spec in unfinished(specs)] == [True] * 3 + [False] * 12


def test_a_setting_reaches_the_algorithms_that_have_it_and_is_not_searched(colored):
    settings = {"margin": 0.5, "generator.steps": 3}
    specs = grid(colored, ["erm", "mbdg"], "transformed-validation", "-90%", settings=settings)
    erm, mbdg = specs[0::2], specs[1::2]
    assert {spec.hyperparameters["margin"] for spec in mbdg} == {0.5}
    assert [spec.needs["validation_generator"] for spec in erm] == [spec.generator for spec in mbdg]
    assert mbdg[0].generator.steps == 3


def test_transformed_validation_scores_what_g_makes_and_changes_no_weight(colored):
    settings = {"steps": 40, "batch_size": 16, "learning_rate": 0.01}
    plain = train(small(colored, "erm", **settings), colored).record
    scored = train(small(colored, "erm", validate_under="known", **settings), colored).record
    assert scored.weights_sha256 == plain.weights_sha256
    # ERM reads the colour, which the known G draws at random.
    last = scored.evaluations[-1]
    assert last.validation["+90%"] > 0.85
    assert last.transformed == pytest.approx({"+90%": 0.5, "+80%": 0.5}, abs=0.08)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithms": "munit"}, "Unknown algorithm"),
        ({"selection": "best"}, "Choose from: training-domain"),
        ({"selection": "ood-validation"}, "only camelyon17-wilds"),
        ({"hold_out": "90"}, "Unknown domain"),
        ({"draws": 0}, "draws=0"),
        ({"workers": 0}, "workers=0"),
        ({"executor": "auto"}, "'local' or 'slurm'"),
        ({"settings": {"margin": 1}}, "Unknown setting of erm"),
        ({"settings": {"draw": 1}}, "cannot be set"),
        ({"slurm": {"gpus": 1}}, "executor is local"),
        ({"executor": "slurm", "slurm": {"time": "1:00"}}, "Slurm's time"),
        ({"executor": "slurm", "slurm": {"comment": "a\nrm"}}, "not an option of sbatch"),
        ({"executor": "slurm"}, "has no sbatch"),
    ],
)
def test_bad_sweeps_are_refused_before_anything_runs(
    colored, home, monkeypatch, arguments, message
):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=message):
        mbdg_repro.sweep(
            colored, **{"algorithms": "erm", "selection": "oracle"} | SMALL | arguments
        )
    assert not home.exists()


def test_workers_are_dealt_to_the_gpus_several_to_each_if_the_runs_are_small(colored, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("mbdg_repro.experiments.devices._has_kernels", lambda GPU: True)
    monkeypatch.setattr(local, "capacity", lambda: 16)
    specs = [small(colored, "erm")] * 20
    assert local.slots(specs, "auto", None) == ["cuda:0", "cuda:1"] * 4
    assert local.slots([small(colored, "erm", pixels=224)] * 9, "cuda", None) == [
        "cuda:0",
        "cuda:1",
    ]
    assert local.slots(specs, "cuda:1", 3) == ["cuda:1"] * 3
    assert local.slots(specs, "cpu", None) == ["cpu"] * 16


def test_a_dry_run_lists_what_is_done_and_trains_nothing(colored, home, cli):
    train(mbdg_repro.plan(colored, "erm", "-90%", profile="smoke"), colored)
    options = [
        "--selection",
        "oracle",
        "--profile",
        "smoke",
        "--hold-out=-90%",
        "--trials",
        "1",
        "--dry-run",
    ]
    code, out, _ = cli("sweep", "colored-mnist-5k", "--algorithm", "erm", "mbdg", *options)
    assert code == 0 and out.splitlines()[1].split()[0].startswith("munit")
    assert "5 runs: 1 done, 4 to make." in out and "Rough time" in out
    assert len(list((home / "runs").iterdir())) == 1


def test_two_launches_share_the_work_and_a_third_finds_it_done(folder, home, new_home, monkeypatch):
    monkeypatch.chdir(folder.parent)
    data = mbdg_repro.load(folder.name)
    options = SMALL | {"hold_out": data.domains[0], "workers": 1}

    def launch(_=None):
        return mbdg_repro.sweep(data, ["erm", "mbdg"], "transformed-validation", **options)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(launch, range(2))
    assert first.records == second.records and first.runs["state"].tolist() == ["done"] * 5
    assert all(len(record.environments) == 1 for record in first.records)
    monkeypatch.setattr(local.Worker, "start", None)
    assert launch().records == first.records
    (stored,) = mbdg_repro.table(home, "transformed-validation")
    assert stored.cells[data.domains[0]].equals(first.table.cells[data.domains[0]])

    new_home()
    alone = train(first.records[-1].spec, mbdg_repro.load(folder))
    assert alone.record.weights_sha256 == first.records[-1].weights_sha256


def test_a_failed_run_spares_the_others_and_is_reported_with_its_log(colored):
    settings = {"generator.learning_rate": 1e30}
    result = mbdg_repro.sweep(colored, ["mbdg", "erm"], "oracle", settings=settings, **SMALL)
    generator, *dependents = result.failures
    assert "became" in generator.cause and "DivergedError" in generator.log.read_text()
    assert len(dependents) == 2 and all(generator.run in each.cause for each in dependents)
    assert result.table.numbers["n"].tolist() == [1, 0]
    assert dependents[0].run in result.table.notes[0]


POISON = """
import torch
from mbdg_repro.core.methods import Algorithm

poisoned = []

class Poisoning(Algorithm, name="poisoning"):
    def loss(self, batch):
        if self.spec.trial == 0 or poisoned:
            poisoned.append(True)
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return {"loss": self.classifier(batch.images).mean()}
"""


def test_a_worker_is_replaced_after_an_error_that_may_poison_its_card(colored, tmp_path, plugins):
    (tmp_path / "poisoning.py").write_text(POISON)
    mbdg_repro.load_plugin(tmp_path / "poisoning.py")
    specs = [small(colored, "poisoning", trial=trial) for trial in range(3)]
    causes = []
    local.run_locally(specs, colored.origin, ["cpu"], lambda spec, cause: causes.append(cause))
    assert "illegal memory access" in causes[0] and causes[1:] == [None, None]


@pytest.fixture
def launched(home):
    """A sweep of two endless runs, once its one worker is training."""
    arguments = "sweep colored-mnist-5k --algorithm erm --selection oracle --profile smoke"
    arguments += " --hold-out=-90% --trials 1 --workers 1 --set steps=10000000"
    process = subprocess.Popen(
        [sys.executable, "-m", "mbdg_repro", *arguments.split()],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with process:
        try:
            wait_for(lambda: any(home.glob("runs/*/checkpoint-*.pt")))
            yield process
        finally:
            process.kill()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_worker_is_replaced_and_ctrl_c_leaves_no_process(launched, home):
    (first,) = psutil.Process(launched.pid).children()
    first.kill()
    wait_for(lambda: len({path.parent for path in home.glob("runs/*/checkpoint-*.pt")}) == 2)
    (second,) = psutil.Process(launched.pid).children()
    os.kill(launched.pid, signal.SIGINT)
    errors = launched.communicate(timeout=60)[1]
    assert launched.returncode and has_ended(second)
    assert "ended with code -9" in errors and "Traceback" not in errors


def test_workers_end_when_the_sweep_is_killed(launched):
    (worker,) = psutil.Process(launched.pid).children()
    launched.kill()
    wait_for(lambda: has_ended(worker))


def test_a_subclass_adds_to_its_bases_search(colored, plugins):
    class Mine(mbdg_repro.MBDG, name="mine"):
        class Hyperparameters(mbdg_repro.MBDG.Hyperparameters):
            rho: float = 1.0

        search = {"rho": {"choices": [7.0]}, "dual_step": False}  # noqa: RUF012

    def drawn(algorithm, draw):
        spec = mbdg_repro.plan(colored, algorithm, "-90%", profile="paper", settings={"draw": draw})
        return spec.hyperparameters

    usual = drawn("mbdg", 0)
    assert drawn("mbdg", 1)["margin"] != usual["margin"]
    assert drawn("mine", 1) == drawn("mbdg", 1) | {"rho": 7.0, "dual_step": usual["dual_step"]}


@pytest.mark.parametrize(
    ("groups", "limits", "workers"),
    [
        ("0::/", {"memory.max": "max"}, 16),
        ("0::/", {"memory.max": 5 * 2**30}, 2),
        ("0::/job/step", {"job/memory.max": 6 * 2**30, "job/step/memory.max": "max"}, 3),
        ("5:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 8 * 2**30}, 4),
    ],
)
def test_workers_fit_a_containers_limits(tmp_path, monkeypatch, groups, limits, workers):
    for name, limit in {"own": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sysconf", lambda _: 2**19, raising=False)
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    assert system.capacity() == workers
