"""MBDG and DDG around a model of the user's own."""

import copy
import json

import pytest
import torch
from helpers import ROOT, cross_entropy, kl, learner_and_batch, python, ready
from torch import nn

from mbdg_repro import (
    DDGObjective,
    InputError,
    MBDGObjective,
    learn_transformation,
    load_transformation,
)
from mbdg_repro.core.batch import Batch
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.registry import fixed_transformations


def linear(channels=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * 64, 5), nn.Linear(5, 3)).double()


def examples(count=6, channels=3):
    return torch.rand(count, channels, 8, 8).double(), torch.arange(count) % 3


def test_both_train_from_a_plain_loader_with_the_core_alone(colored, tmp_path):
    domains = [colored.domain(name, 0, 14).train for name in colored.domains]
    batches = [Batch.of(domains[:2]), Batch.of(domains[2:])]
    torch.save([(batch.images, batch.labels) for batch in batches], tmp_path / "digits.pt")
    child = python(ROOT / "tests/own_loop.py", tmp_path / "digits.pt")
    assert child.returncode == 0, child.stderr
    found = json.loads(child.stdout)
    assert found["mbdg"] > found["plain"] + 0.1
    first, last = found["ddg"]
    assert last["risk"] < first["risk"] and last["distance"] < first["distance"]
    ours = {name.split(".")[1] for name in found["modules"] if name.startswith("mbdg_repro.")}
    assert ours == {"core"}
    assert not {"pandas", "scipy", "sklearn", "bs4"} & set(found["modules"])


def test_mbdg_gives_the_lagrangian_and_one_dual_step_for_several_calls():
    model = linear()
    objective = MBDGObjective(model, lambda x: 1 - x, margin=0.01, dual_step=0.5, multiplier=2)
    objective.double()
    distances = []
    for images, labels in (examples(), examples()):
        distances.append(kl(model(images), model(1 - images)))
        expected = cross_entropy(model(images), labels) + 2 * (distances[-1] - 0.01)
        torch.testing.assert_close(objective(images, labels), expected)
    with torch.no_grad():
        objective(*examples())
    objective.step()
    mean = sum(distances).item() / 2
    assert objective.terms["multiplier"] == pytest.approx(2 + 0.5 * (mean - 0.01))
    assert set(objective.terms) == {"risk", "distance", "multiplier"}
    with pytest.raises(InputError, match="Call the objective"):
        objective.step()


def test_a_distance_that_overflowed_leaves_the_multiplier():
    model = linear()
    model[1].weight.data.fill_(torch.inf)
    objective = MBDGObjective(model, lambda x: 1 - x)
    objective(*examples())
    objective.step()
    assert objective.terms["multiplier"] == 1


@pytest.mark.parametrize("multiplier", [0, 3])
def test_ddg_gives_each_network_the_gradient_of_algorithm_1(multiplier):
    model = linear()
    objective = DDGObjective(model[:2], model[2], 3, 8, multiplier=multiplier, swap_weight=0.5)
    objective.double()
    x, labels = examples(2)  # Each image's x̃ is then the other.
    loss = objective(x, labels)
    loss.backward()

    generator = objective.generator
    swaps = generator.decode(model[:2](x), generator.encode(x).flip(0))
    distance = ((swaps - x).abs().mean(dim=(1, 2, 3)) - 0.056).clamp(min=0).mean()
    risk = cross_entropy(model(x), labels) + 0.5 * cross_entropy(model(swaps.detach()), labels)
    lagrangian = risk + multiplier * (distance - 0.056)
    torch.testing.assert_close(loss, lagrangian)
    for network, descends in [(model, lagrangian), (generator, distance)]:
        weights = list(network.parameters())
        expected = torch.autograd.grad(descends, weights, retain_graph=True)
        torch.testing.assert_close([weight.grad for weight in weights], list(expected))


def take_a_step(objective, batch):
    optimizer = torch.optim.Adam(objective.parameters(), lr=1e-3)
    objective(batch.images, batch.labels).backward()
    optimizer.step()
    objective.step()


def test_the_stored_mbdg_takes_the_objectives_step(colored):
    learner, batch = ready(colored, "mbdg", margin=0.025, dual_step=0.05, learning_rate=1e-3)
    objective = MBDGObjective(copy.deepcopy(learner.classifier), learner.transformation).double()
    with seeded("step"):
        learner.update(batch)
    with seeded("step"):
        take_a_step(objective, batch)
    torch.testing.assert_close(objective.model.state_dict(), learner.classifier.state_dict())
    assert objective.terms["multiplier"] == pytest.approx(learner.constraint.multiplier.item())


def test_the_stored_ddg_as_printed_takes_the_objectives_step(colored):
    settings = {"additions": False, "reading": "printed", "learning_rate": 1e-3}
    learner, batch = learner_and_batch(colored, "ddg", step=1, **settings)
    batch = batch[:2]
    classifier = copy.deepcopy(learner.classifier)
    objective = DDGObjective(classifier.featurizer, classifier.head, 2, batch.images.shape[-1])
    objective.generator = copy.deepcopy(learner.generator)
    objective.double().started.fill_(True)
    learner.update(batch)
    take_a_step(objective, batch)
    for ours, theirs in [
        (classifier, learner.classifier),
        (objective.generator, learner.generator),
    ]:
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)
    assert objective.terms["multiplier"] == pytest.approx(learner.constraint.multiplier.item())


def test_g_and_the_featurizer_are_left_as_they_were():
    G = nn.Sequential(nn.BatchNorm2d(3), nn.Sigmoid()).double().eval()
    before = copy.deepcopy(G.state_dict())
    take_a_step(MBDGObjective(linear(), G).train(), Batch(*examples(), domains=None))
    torch.testing.assert_close(G.state_dict(), before)
    featurizer = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten())
    DDGObjective(featurizer, nn.Linear(192, 3), 3, 8)
    assert featurizer.training and featurizer[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: (x - 0.45) / 0.22, r"must be in \[0, 1\].*normalising"),
        (lambda x: 255 * x, r"must be in \[0, 1\]"),
        (lambda x: x * torch.nan, "from nan"),
        (lambda x: (255 * x).byte(), "Divide by 255"),
        (lambda x: x[0], r"shape \(N, C, H, W\)"),
    ],
)
def test_images_outside_the_range_are_refused(spoil, cause):
    images, labels = examples()
    model = linear()
    calls = [G.sample for G in (*fixed_transformations().values(), load_transformation("hue+blur"))]
    calls.append(lambda x: MBDGObjective(model, lambda y: y)(x, labels))
    calls.append(lambda x: DDGObjective(model[:2], model[2], 3, 8)(x, labels))
    calls.append(lambda x: learn_transformation([(x, labels)], steps=1))
    for call in calls:
        with pytest.raises(InputError, match=cause):
            call(spoil(images))


def test_other_mistakes_name_their_cause():
    images, labels = examples()
    model = linear()
    with pytest.raises(InputError, match="must stay in"):
        MBDGObjective(model, lambda x: x - 1)(images, labels)
    with pytest.raises(InputError, match="load_transformation"):
        MBDGObjective(model, "hue")
    with pytest.raises(InputError, match=r"of shape \(3, 8, 8\)"):
        DDGObjective(model[:2], model[2], 3, 8)(images[:, :, :4], labels)
    with pytest.raises(InputError, match="read again"):
        learn_transformation(iter([images]), steps=2)
