"""Weight averaging, balanced batches, turns and balanced accuracy."""

import json

import pytest
import torch
from helpers import learner_and_batch, small, train
from image_sets import picture, save
from sklearn.metrics import balanced_accuracy_score

import mbdg_repro
from mbdg_repro.core.augmentation import turns
from mbdg_repro.experiments.datasets import Sources


@pytest.fixture
def lopsided(folder):
    """Eight times as many cats as dogs, and some of them as bright as a dog."""
    for domain in folder.iterdir():
        for number in range(35):
            shade = 220 if number % 4 == 0 else 30
            save(picture([len(domain.name), number], shade), domain / "cat" / f"more-{number}.png")
    return folder


def test_the_deployed_weights_are_the_mean_of_the_last_steps(colored):
    models = [train(small(colored, "erm", steps=n), colored).model() for n in (4, 5, 6)]
    averaged = train(small(colored, "erm", steps=6, weight_averaging=0.5), colored).model()
    torch.testing.assert_close(averaged.classifier.state_dict(), models[-1].deployed.state_dict())
    for name, weights in averaged.deployed.state_dict().items():
        each = torch.stack([model.classifier.state_dict()[name] for model in models])
        torch.testing.assert_close(weights, each.mean(dim=0))


def test_balanced_batches_hold_each_class_equally_often_and_reach_every_image(lopsided):
    domain = mbdg_repro.load(lopsided).domain("day", 0, 8)
    batches = [Sources([domain], 0, balance_classes=True).batch(step, 7) for step in range(200)]
    assert {int(batch.labels.sum()) for batch in batches} == {3, 4}
    drawn = {
        (int(label), image.numpy().tobytes())
        for batch in batches
        for label, image in zip(batch.labels, batch.images, strict=True)
    }
    pairs = zip(domain.train.labels, domain.train.images(), strict=True)
    assert drawn == {(int(label), image.numpy().tobytes()) for label, image in pairs}


def test_turns_are_the_eight_symmetries_of_a_square():
    image = torch.arange(4.0).view(1, 1, 2, 2)
    symmetries = [each.rot90(k, (2, 3)) for each in (image, image.flip(3)) for k in range(4)]
    found, counts = turns(image.expand(4000, 1, 2, 2)).unique(dim=0, return_counts=True)
    assert torch.equal(found, torch.cat(symmetries).unique(dim=0)) and counts.min() > 430


def test_balanced_accuracy_is_scikit_learns(lopsided, cli):
    options = ["--hold-out", "day", "--profile", "scratch", "--set", "steps=30", "--json"]
    printed = json.loads(cli("train", lopsided, "--algorithm", "erm", *options)[1])
    run, data = mbdg_repro.open_run(printed["run"]), mbdg_repro.load(lopsided)
    split = data.domain("day", 0, 48).train
    expected = balanced_accuracy_score(split.labels, run.model().predict(split.images()).argmax(1))
    assert printed["target_balanced_accuracy"] == pytest.approx(expected)
    assert abs(printed["target_accuracy"] - expected) > 0.05
    assert run.evaluate(data)["balanced_accuracy"][0] == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", ["erm", "dann", "sagnet"])
def test_the_head_learns_faster_and_the_rate_warms_up(colored, algorithm):
    """Adam's first step moves a weight by its learning rate."""
    settings = {"steps": 40, "learning_rate": 0.01, "head_rate": 10, "schedule": "warm-cosine"}
    learner, batch = learner_and_batch(colored, algorithm, **settings)
    layers = (learner.classifier.featurizer[0], learner.classifier.head)
    before = [layer.weight.detach().clone() for layer in layers]
    loss = learner.loss(batch)["risk"]
    names = [name for name in learner.optimizers if name in ("classifier", "featurizer", "head")]
    learner.descend_together(dict.fromkeys(names, loss), step=0)
    moves = [(now.weight - old).abs().max().item() for now, old in zip(layers, before, strict=True)]
    assert moves == pytest.approx([0.01 / 4, 0.1 / 4], rel=1e-3)
    assert learner.rate_factor(20) == pytest.approx(0.5)
