"""A dry run's counts against arithmetic by hand, and the `gpu` profile."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.experiments.datasets.catalog import OFFICIAL_COUNTS
from mbdg_repro.experiments.datasets.outlines import OUTLINES
from mbdg_repro.experiments.runs.counting import META, work_of
from mbdg_repro.experiments.runs.rehearsal import count
from mbdg_repro.experiments.sweeps.estimate import Estimator
from mbdg_repro.experiments.sweeps.pace import Pace
from mbdg_repro.notebook.folder import ResultsFolder
from mbdg_repro.notebook.parameters import declared_parameters, find_notebooks

PACS = OUTLINES["pacs"]


def test_a_step_of_the_digit_network_is_counted_as_by_hand():
    data = OUTLINES["rotated-mnist"]
    layers = [(1, 64, 28), (64, 128, 14), (128, 128, 14), (128, 128, 14)]
    products = [2 * 9 * inputs * outputs * side**2 for inputs, outputs, side in layers]
    forward = sum(products) + 2 * 128 * 10
    erm = count(mbdg_repro.plan(data, "erm", "0", profile="gpu"), data)
    # Backward takes two products for each layer, but none for the slope of the image itself.
    assert erm.reading.operations == forward
    assert erm.step.operations == 3 * forward - products[0]
    settings = {"transformation": "known"}
    mbdg = count(mbdg_repro.plan(data, "mbdg", "0", profile="gpu", settings=settings), data)
    assert mbdg.step.operations == pytest.approx(2 * erm.step.operations, rel=1e-3)


def test_resnet_50_has_its_known_size_and_arithmetic():
    counts = count(mbdg_repro.plan(PACS, "erm", "sketch", profile="gpu"), PACS)
    assert counts.reading.operations == pytest.approx(2 * 4.09e9, rel=0.01)
    assert counts.weights_bytes == pytest.approx(4 * 23.5e6, rel=0.01)


def test_the_values_that_a_pass_writes_are_counted_as_by_hand():
    maps = torch.empty(2, 3, 10, 10, device=META)
    filters = torch.empty(5, 3, 3, 3, device=META)
    work = work_of(lambda: F.conv2d(maps, filters).relu_().flatten(1).sum(dim=1))
    assert (work.values, work.calls) == (2 * (2 * 5 * 8 * 8) + 2, 3)


SLOWER = {"06_rotated_mnist": {"ddg-released": 0.039e12, "erm-paired": 0.039e12}}
"""The rows whose fastest run is from a slower machine, and the speed that it measured."""


@pytest.mark.parametrize(
    ("notebook", "speed", "gain"),
    [
        ("04_colored_mnist", 0.18e12, 1.0),
        ("06_rotated_mnist", 0.18e12, 1.0),
        ("11_pacs", 0.18e12, 2.0),
        ("11_pacs", 0.077e12, 1.0),
    ],
)
def test_the_estimate_is_within_a_factor_of_two_of_the_records(notebook, speed, gain, monkeypatch):
    """At the measured speeds of the AMD processors. A gain of 1 stands for the runs in float32.

    Many runs shared a core, which only adds time, so each algorithm's fastest run counts.
    """
    in_bfloat16 = gain > 1
    monkeypatch.setattr(
        "mbdg_repro.experiments.runs.acceleration.has_bfloat16", lambda device: in_bfloat16
    )
    records = ResultsFolder(ROOT / "figures" / notebook).read_runs("classifiers")
    records = [r for r in records if ("bfloat16" in r.environments[0].acceleration) == in_bfloat16]
    records = [r for r in records if "AMD EPYC" in r.environments[0].processor]
    assert len(records) > 30
    for algorithm in {record.spec.algorithm for record in records}:
        own = [record for record in records if record.spec.algorithm == algorithm]
        specs = [record.spec for record in own]
        pace = Pace(SLOWER.get(notebook, {}).get(algorithm, speed), "", gain)
        costs = Estimator(pace).costs(specs, OUTLINES[specs[0].dataset])
        assert 0.5 < max(costs[r.spec.key].seconds / r.seconds for r in own) < 2, algorithm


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


def test_a_card_of_half_the_speed_takes_twice_as_long(cli, data_folder):
    hours = []
    for speed in (1, 2):
        output = cli("reproduce", "21", "--profile=gpu", "--dry-run", f"--speed={speed}")[1]
        hours.append(float(re.search(r"about ([\d,.]+) hours", output)[1].replace(",", "")))
    assert hours[0] == pytest.approx(2 * hours[1], rel=1e-3)
    assert cli("reproduce", "21", "--dry-run", "--speed=0")[0] == 2


def test_the_gpu_profile_is_the_papers_with_one_draw_and_one_g():
    card, paper = (
        [mbdg_repro.plan(PACS, "mbdg", "sketch", profile=name, trial=trial) for trial in (0, 1)]
        for name in ("gpu", "paper")
    )
    aside = {"profile", "needs", "shared_generator"}
    assert card[1].model_dump(exclude=aside) == paper[1].model_dump(exclude=aside)
    assert card[0].generator == card[1].generator and paper[0].generator != paper[1].generator
    runs = mbdg_repro.sweep(PACS, "erm", "oracle", profile="gpu", dry_run=True, device="cpu").runs
    assert len(runs) == 3 * len(OFFICIAL_COUNTS["pacs"]) and set(runs["draw"]) == {0}


def test_digits_never_share_a_g_between_trials(colored):
    assert mbdg_repro.plan(colored, "mbdg", "-90%", profile="gpu", trial=1).generator.trial == 1
    with pytest.raises(InputError, match="another trial's G"):
        mbdg_repro.plan(colored, "mbdg", "-90%", settings={"shared_generator": True})


def test_a_plug_in_that_reads_its_tensors_is_still_estimated(colored, plugins):
    class Reading(mbdg_repro.Algorithm, name="reading"):
        def loss(self, batch):
            logits = self.classifier(batch.images)
            return {"loss": logits.mean() * logits.max().item()}

    own, erm = (mbdg_repro.plan(colored, name, "-90%") for name in ("reading", "erm"))
    assert count(own, colored) == count(erm, colored)
