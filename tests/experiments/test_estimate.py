"""A dry run's counts against arithmetic by hand, and the `gpu` profile."""

import re

import pytest
from helpers import small

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.datasets.catalog import OFFICIAL_COUNTS
from mbdg_repro.experiments.datasets.outlines import OUTLINES
from mbdg_repro.experiments.sweeps.estimate import Count, Estimator, _count_step
from mbdg_repro.notebook.parameters import declared_parameters, find_notebooks

PACS = OUTLINES["pacs"]


def cost(data, algorithm, **settings):
    """At one operation a second, so that its seconds count those."""
    spec = mbdg_repro.plan(data, algorithm, data.domains[0], profile="gpu", settings=settings)
    return Estimator("gpu", CPU, 1e-12).cost(spec, data)


def of_a_step(data, algorithm, **settings):
    one, two = (cost(data, algorithm, steps=n, evaluate_every=0, **settings) for n in (1, 2))
    return two.seconds - one.seconds


def test_a_step_of_the_digit_network_is_counted_as_by_hand():
    data = OUTLINES["rotated-mnist"]
    layers = [(1, 64, 28), (64, 128, 14), (128, 128, 14), (128, 128, 14)]
    forward = sum(2 * 9 * inputs * outputs * side**2 for inputs, outputs, side in layers)
    erm = of_a_step(data, "erm")
    assert erm == pytest.approx(5 * 64 * 3 * forward, rel=1e-3)
    assert of_a_step(data, "mbdg", transformation="known") == pytest.approx(2 * erm, rel=1e-3)


def test_resnet_50_has_its_known_size_arithmetic_and_activations():
    assert of_a_step(PACS, "erm") == pytest.approx(96 * 3 * 2 * 4.09e9, rel=0.01)
    counted = cost(PACS, "erm", evaluate_every=0)
    assert counted.disk_bytes == pytest.approx(4 * 23.5e6, rel=0.01)
    assert counted.memory_bytes == pytest.approx(96 * 84e6, rel=0.1)


@pytest.mark.parametrize("algorithm", list(ALGORITHMS))
def test_every_algorithms_own_step_can_be_counted(rotated, algorithm):
    """The estimator would count one that cannot as ERM's, without a word."""
    spec = small(rotated, algorithm)
    assert _count_step(spec, rotated, Count(1000, 10), 16)[1] > 0 or algorithm == "colour"


def test_the_whole_project_is_planned_without_data_or_training(cli, home, data_folder, monkeypatch):
    offline = [path for path in find_notebooks([]) if path.name[:2] not in ("29", "31")]
    monkeypatch.setattr("mbdg_repro.notebook.reproduce.find_notebooks", lambda names: offline)
    code, output, _ = cli("reproduce", "--profile=gpu", "--dry-run", "--device=cpu")
    rows = re.findall(r"^(\d\d_\w+) +(\d+) ", output, re.M)
    training = [path.stem for path in offline if "dry_run" in declared_parameters(path)]
    assert code == 0 and sorted(name for name, _ in rows) == training
    assert all(int(runs) for _, runs in rows) and not list(home.glob("runs/*"))
    order = [name for name, _ in rows]
    assert order.index("00_quickstart") < order.index("04_colored_mnist") < order.index("11_pacs")
    assert "assumed for one H100" in output and "mbdg-repro download vlcs" in output


def test_a_gpu_of_half_the_speed_takes_twice_as_long(cli, data_folder):
    hours = []
    for speed in (1, 2):
        output = cli("reproduce", "21", "--profile=gpu", "--dry-run", f"--speed={speed}")[1]
        hours.append(float(re.search(r"about ([\d,.]+) hours", output)[1].replace(",", "")))
    assert hours[0] == pytest.approx(2 * hours[1], rel=1e-3)
    assert cli("reproduce", "21", "--dry-run", "--speed=0")[0] == 2


def test_the_gpu_profile_is_the_papers_with_one_draw_and_one_g():
    gpu, paper = (
        [mbdg_repro.plan(PACS, "mbdg", "sketch", profile=name, trial=trial) for trial in (0, 1)]
        for name in ("gpu", "paper")
    )
    aside = {"profile", "needs", "shared_generator"}
    assert gpu[1].model_dump(exclude=aside) == paper[1].model_dump(exclude=aside)
    assert gpu[0].generator == gpu[1].generator and paper[0].generator != paper[1].generator
    runs = mbdg_repro.sweep(PACS, "erm", "oracle", profile="gpu", dry_run=True, device="cpu").runs
    assert len(runs) == 3 * len(OFFICIAL_COUNTS["pacs"]) and set(runs["draw"]) == {0}


def test_digits_never_share_a_g_between_trials(colored):
    assert mbdg_repro.plan(colored, "mbdg", "-90%", profile="gpu", trial=1).generator.trial == 1
    with pytest.raises(InputError, match="another trial's G"):
        mbdg_repro.plan(colored, "mbdg", "-90%", settings={"shared_generator": True})


def test_a_plug_in_that_formats_a_tensor_is_estimated_as_erm(plugins):
    class Reading(mbdg_repro.Algorithm, name="reading"):
        def loss(self, batch):
            loss = self.classifier(batch.images).mean()
            print(f"{loss:.2f}")
            return {"loss": loss}

    data = OUTLINES["rotated-mnist"]
    assert of_a_step(data, "reading") == pytest.approx(of_a_step(data, "erm"), rel=1e-3)
