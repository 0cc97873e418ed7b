"""The faster paths give the plain path's results. Their speed is shown in benchmarks/."""

import copy
from functools import partial

import pytest
import timm
import torch
from helpers import assert_same_steps, interrupt, outcome, python, ready, small, train

import mbdg_repro
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.known import Recolouring
from mbdg_repro.experiments.devices import has_bfloat16
from mbdg_repro.experiments.runs import convolutions, loop, scoring
from mbdg_repro.experiments.runs.acceleration import Acceleration, accelerate, choose_acceleration
from mbdg_repro.experiments.sweeps.grid import plan_grid
from mbdg_repro.experiments.tables.accuracy import tabulate
from mbdg_repro.experiments.tables.selection import RULES, outcome_of

GPU_LIKE = Acceleration(channels_last=True, fused=True, joint_passes=True, prefetch=True)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_layout_fusion_and_joint_passes_change_no_step(colored, algorithm):
    (plain, batch), (fast, _) = ready(colored, algorithm), ready(colored, algorithm)
    accelerate(fast, GPU_LIKE)
    assert_same_steps(plain, fast, batch)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
@pytest.mark.parametrize(("side", "tile"), [(5, 5), (7, 7), (9, 3), (14, 7), (18, 6), (21, 7)])
def test_winograd_gives_a_convolution_and_its_gradients(side, tile, dtype, limit):
    with seeded("test"):
        inputs = (torch.randn(3, 5, side, side).double(), torch.randn(4, 5, 3, 3).double())
        slopes = torch.randn(3, 4, side, side).double()

    def results(convolve, dtype):
        leaves = [each.to(dtype).requires_grad_() for each in inputs]
        output = convolve(*leaves)
        return output, *torch.autograd.grad(output, leaves, slopes.to(dtype))

    exact = results(partial(torch.conv2d, padding=1), torch.float64)
    for ours, expected in zip(
        results(partial(convolutions.convolve, tile=tile), dtype), exact, strict=True
    ):
        assert (ours - expected).norm() < limit * expected.norm()


@pytest.mark.parametrize(
    "algorithm", ["erm", "mbdg", "irm", "mldg", "dann", "sagnet", "arm", "ddg"]
)
def test_winograd_changes_no_step(colored, monkeypatch, algorithm):
    calls, convolve = [], convolutions.convolve
    monkeypatch.setattr(convolutions, "convolve", lambda *call: calls.append(1) or convolve(*call))
    size = {"pixels": 28, "batch_size": 16}
    (plain, batch), (fast, _) = ready(colored, algorithm, **size), ready(colored, algorithm, **size)
    accelerate(fast, Acceleration(channels_last=True, winograd=True))
    assert_same_steps(plain, fast, batch)
    assert calls


@pytest.mark.parametrize(("pixels", "served"), [(112, [14, 7]), (144, [18, 9, 5])])
def test_winograd_serves_a_resnets_later_stages(monkeypatch, pixels, served):
    network = timm.create_model("resnet10t", num_classes=0).eval()
    images = torch.rand(16, 3, pixels, pixels)
    torch.nn.init.ones_(network.layer2[0].bn2.weight)
    torch.nn.init.ones_(network.layer3[0].bn2.weight)
    torch.nn.init.ones_(network.layer4[0].bn2.weight)
    sides, convolve = [], convolutions.convolve
    monkeypatch.setattr(
        convolutions, "convolve", lambda *call: sides.append(call[0].shape[2]) or convolve(*call)
    )
    with torch.no_grad():
        expected = network(images)
        convolutions.use_winograd(network)
        assert (network(images) - expected).norm() < 1e-4 * expected.norm()
    assert sides == served


def test_live_batch_norm_keeps_the_passes_apart(colored):
    for frozen in (False, True):
        settings = {"backbone_weights": "random", "freeze_batch_norm": frozen}
        learner, _ = ready(colored, "mbdg", backbone="test_resnet", **settings)
        accelerate(learner, GPU_LIKE)
        assert learner.joint_passes == frozen


def test_bfloat16_stays_inside_the_featurizer(colored):
    learner, batch = ready(colored, "mbdg")
    learner, batch = learner.float(), batch._map(lambda t: t.float() if t.ndim > 1 else t)
    plain, inside = copy.deepcopy(learner), []
    accelerate(learner, Acceleration(bfloat16=True))
    learner.classifier.featurizer[0].register_forward_hook(
        lambda *call: inside.append(call[2].dtype)
    )
    with seeded("test"):
        terms = learner.update(batch)
    with seeded("test"):
        torch.testing.assert_close(terms, plain.update(batch), atol=0.01, rtol=0)
    assert set(inside) == {torch.bfloat16}
    assert {t.dtype for t in (*terms.values(), *learner.state_dict().values())} == {torch.float32}


def test_a_gpu_gets_all_its_paths_unless_the_backbone_is_the_users(colored, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    spec, gpu = mbdg_repro.plan(colored, "erm", profile="paper"), torch.device("cuda")
    usual = {*Acceleration.model_fields} - {
        "winograd",
        "munit_convolutions",
        "cuda_graphs",
        "split",
    }
    assert {*choose_acceleration(spec, gpu).names} == usual
    graphs = mbdg_repro.plan(colored, "munit", profile="smoke", settings={"cuda_graphs": True})
    assert {"compiled", "cuda_graphs"} < {*choose_acceleration(graphs, gpu).names}
    assert choose_acceleration(graphs, torch.device("cpu")).names == []
    own = spec.model_copy(update={"backbone": "own:net"})
    assert choose_acceleration(own, gpu).names == ["resident", "prefetch", "bfloat16_generators"]


@pytest.mark.parametrize(
    ("native", "profile", "precision", "paths"),
    [
        (True, "paper", "auto", ["bfloat16", "channels_last", "fused"]),
        (True, "paper", "float32", ["channels_last", "fused"]),
        (False, "paper", "auto", ["channels_last", "fused", "winograd"]),
        (False, "paper", "bfloat16", ["bfloat16", "channels_last", "fused"]),
        (False, "laptop", "auto", []),
        (True, "laptop", "auto", []),
    ],
)
def test_a_wide_network_takes_bfloat16_if_the_cpu_has_it_and_winograd_if_not(
    colored, monkeypatch, native, profile, precision, paths
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native}, False)
    spec = mbdg_repro.plan(colored, "erm", profile=profile, settings={"precision": precision})
    assert choose_acceleration(spec, torch.device("cpu")).names == paths


@pytest.mark.parametrize(
    ("name", "amx", "pays"),
    [("Intel Xeon", False, False), ("Intel Xeon", True, True), ("AMD EPYC", False, True)],
)
def test_an_intel_processor_needs_amx_for_bfloat16(monkeypatch, name, amx, pays):
    able = {"cpu_name": name, "avx512_bf16": True, "amx_bf16": amx}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: able, False)
    assert has_bfloat16(torch.device("cpu")) == pays


def test_a_checkpoint_crosses_layouts(folder, new_home, monkeypatch):
    data = mbdg_repro.load(folder)
    spec = small(data, "erm")
    plain = train(spec, data)
    new_home()
    interrupt(spec, data, at=3)
    monkeypatch.setattr(loop, "choose_acceleration", lambda *_: GPU_LIKE)
    resumed = train(spec, data).model().state_dict()
    torch.testing.assert_close(resumed, plain.model().state_dict(), atol=1e-4, rtol=0)


def test_scoring_only_selected_checkpoints_gives_the_same_tables(colored, new_home, monkeypatch):
    settings = {"steps": 24, "evaluate_every": 3, "learning_rate": 0.05, "validate_under": "known"}
    always = train(small(colored, "erm", **settings), colored).record

    scored, predict = [], scoring.predicted_labels
    monkeypatch.setattr(
        scoring, "predicted_labels", lambda *call: scored.append(len(call[1])) or predict(*call)
    )
    spec = small(colored, "erm", score_target="selected", **settings)
    interrupt(spec, colored, at=22)
    selected = train(spec, colored).record
    assert selected.weights_sha256 == always.weights_sha256
    assert sum(size > 1000 for size in scored) in (2, 3)

    def cell(record, rule):
        return tabulate([outcome_of(record)], RULES[rule], ["-90%"]).numbers.iloc[0]

    for rule in ("training-domain", "transformed-validation", "oracle"):
        assert cell(selected, rule)["mean"] == cell(always, rule)["mean"]


@pytest.mark.parametrize("algorithm", ["mbdg", "arm"])
def test_keeping_the_transformed_images_changes_no_score(few, new_home, monkeypatch, algorithm):
    colored = few["colored"]
    g = {"transformation" if algorithm == "mbdg" else "validate_under": "known"}
    spec = small(colored, algorithm, steps=30, evaluate_every=10, learning_rate=0.02, **g)
    shown, sample = [], Recolouring.sample
    monkeypatch.setattr(Recolouring, "sample", lambda G, x: shown.append(len(x)) or sample(G, x))
    kept, through_g = train(spec, colored), sum(shown)

    new_home()
    monkeypatch.setattr(scoring, "BYTES_KEPT", 0)
    assert outcome(train(spec, colored)) == outcome(kept)
    validation = sum(len(colored.domain(name, 0, 14).validation) for name in kept.record.seen)
    assert sum(shown) - 2 * through_g == 2 * validation


def test_a_sweep_scores_every_step_only_for_the_rule_that_reads_them(colored):
    def modes(rule, profile, **settings):
        grid = plan_grid(colored, "erm", rule, "-90%", profile, {"trials": 1, "draws": 2}, settings)
        return [spec.score_target for spec in grid.classifiers]

    assert set(modes("training-domain", "paper")) == {"selected"}
    assert set(modes("leave-one-domain-out", "paper")) == {"always"}
    train(mbdg_repro.plan(colored, "erm", "-90%", profile="smoke"), colored)
    assert modes("oracle", "smoke", score_target="selected") == ["always", "selected"]


def test_help_imports_neither_torch_nor_pandas():
    imported = python("-X", "importtime", "-m", "mbdg_repro", "--help").stderr.split()
    assert "typer" in imported and not {"torch", "pandas"} & set(imported)
