"""A step that is split to fit a GPU, and frozen generators in bfloat16."""

from functools import partial

import pytest
import timm
import torch
from behaviour import RUNS, SMALL, dataset
from helpers import outcome, small, train
from one_device import untrained_loop

import mbdg_repro
from mbdg_repro import InputError, RunError
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.networks.classifiers import Backbone
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.runs import acceleration, loop
from mbdg_repro.experiments.runs.passes import frozen_generators, in_bfloat16, splitting

SPLIT = {
    name: RUNS[name] for name in [*ALGORITHMS, "ddg, AdaIN", "ddg, pretrained", "timm backbone"]
}
SPLIT["released, on photographs"] = ("images", "ddg-aug-released", {})
SPLIT["dropout"] = ("images", "mbdg", {"dropout": 0.5})
SPLIT["frozen BatchNorm"] = (
    "images",
    "mldg",
    RUNS["timm backbone"][2] | {"freeze_batch_norm": True},
)


def two_steps(name, size):
    data, algorithm, settings = SPLIT[name]
    data = dataset(data)
    spec = small(data, algorithm, **SMALL | settings)
    steps = untrained_loop(spec, data, CPU)
    learner = steps.algorithm.double().train()
    if hasattr(learner, "transformation"):
        learner.transformation.double()
    found = []
    with splitting(learner, size):
        for step in (1, 2):
            batch = steps.sources.batch(step, 4)
            batch = batch._map(lambda t: t.double() if t.is_floating_point() else t)
            learner.probed = {}
            with seeded(step):
                terms = learner.update(batch)
            gradients = [w.grad.clone() for w in learner.parameters() if w.grad is not None]
            found.append([terms, learner.probed, gradients])
    return found, learner.state_dict()


@pytest.mark.parametrize("name", SPLIT)
def test_a_split_step_has_the_terms_gradients_and_state_of_a_whole_one(name):
    torch.testing.assert_close(two_steps(name, 3), two_steps(name, 0), rtol=1e-6, atol=1e-7)


def test_a_densenet_with_live_batch_norm_keeps_its_gradients_and_statistics():
    def after_a_pass(size):
        with seeded("densenet"):
            network = timm.create_model("densenet121", num_classes=0, block_config=(2, 2))
            featurizer = Backbone(network, (3, 32), freeze_batch_norm=False).double()
            images = torch.rand(4, 3, 32, 32).double()
        with splitting(featurizer, size):
            featurizer(images).square().sum().backward()
        return [weight.grad for weight in featurizer.parameters()], featurizer.state_dict()

    torch.testing.assert_close(after_a_pass(2), after_a_pass(0))


def test_only_frozen_generators_take_bfloat16_and_their_images_hardly_move(few):
    data = few["colored"]
    assert not frozen_generators(untrained_loop(small(data, "ddg"), data, CPU).algorithm)
    run = train(small(data, "mbdg"), data)
    learner = run.model()
    learner.transformation = G = run.transformation()
    passes = frozen_generators(learner)
    assert {network for network, _ in passes} == set(G.children())
    images = data.domain("+90%", 0, run.record.spec.pixels).validation.images()
    codes = G.draw_codes(len(images))
    with in_bfloat16(passes, partial(torch.autocast, "cpu", torch.bfloat16)):
        fast = G(images, codes)
    assert fast.dtype == torch.float32
    assert 0 < (fast - G(images, codes)).abs().mean() < 0.005


def test_a_run_that_runs_out_of_memory_goes_on_in_smaller_passes(few, new_home, monkeypatch):
    data = few["colored"]
    spec = small(data, "erm", steps=4)
    whole = train(spec, data)
    new_home()
    take_step = loop.Loop._step

    def step(self, batch):
        if batch.step == 2 and self.acceleration.split not in fitting_splits:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return take_step(self, batch)

    monkeypatch.setattr(loop.Loop, "_step", step)
    monkeypatch.setattr(acceleration, "CPU", None)  # So that the processor passes for a GPU.
    fitting_splits = []
    with pytest.raises(RunError, match="Out of memory"):
        train(spec, data)
    fitting_splits = [2]
    split = train(spec, data)
    assert "split" in split.record.environments[-1].acceleration
    assert split.record.curves["loss"] == pytest.approx(whole.record.curves["loss"], rel=1e-3)


@pytest.mark.skipif(torch.cuda.is_available() or torch.mps.is_available(), reason="has a GPU")
def test_the_papers_size_needs_a_card_unless_the_processor_is_asked_for(few, colored, cli, home):
    data = few["colored"]
    options = {"profile": "gpu", "settings": {"steps": 1, "width": 8}, "progress": False}
    with pytest.raises(InputError, match=r"needs a GPU.*--device cpu"):
        mbdg_repro.fit(data, "erm", "-90%", **options)
    with pytest.raises(InputError, match="needs a GPU"):
        mbdg_repro.sweep(colored, "erm", "oracle", **options)
    code, _, errors = cli("reproduce", "--profile", "paper", "--output", home / "outputs")
    assert code == 2 and "needs a GPU" in errors and not home.exists()
    run = mbdg_repro.fit(data, "erm", "-90%", device="cpu", **options)
    assert outcome(mbdg_repro.fit(data, "erm", "-90%", **options)) == outcome(run)
