"""The objectives in real training: other tasks, loaders, precisions and processes."""

import copy
import json
import pickle
import warnings
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, kl, learner_and_batch, python
from torch import nn
from torchvision.transforms import v2

from mbdg_repro import (
    Constraint,
    DDGObjective,
    InputError,
    MBDGObjective,
    learn_transformation,
    load_transformation,
    prediction_distance,
)
from mbdg_repro.core.methods import ddg_additions
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.registry import fixed_transformations

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LABELS = torch.arange(6) % 3


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def network(outputs=3):
    pooled = [nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*pooled, nn.Linear(16, outputs))


def pictures(*size):
    return torch.rand(6, 3, *(size or (8, 8)))


def negative(images):
    return 1 - images


def both(model, **options):
    ddg = DDGObjective(model[:-1], model[-1], 3, 8, **options)
    return MBDGObjective(model, negative, **options), ddg


def take_steps(objective, images, count, rate=0.0):
    optimizer = torch.optim.SGD(objective.parameters(), rate)
    for _ in range(count):
        optimizer.zero_grad()
        objective(images, LABELS).backward()
        optimizer.step()
        objective.step()


TASKS = {
    "one logit": (1, (LABELS % 2).float()[:, None], nn.BCEWithLogitsLoss()),
    "several labels": (3, torch.ones(6, 3).tril(), nn.BCEWithLogitsLoss()),
    "regression": (3, torch.linspace(-1, 1, 18).view(6, 3), nn.MSELoss()),
}


@pytest.mark.parametrize(("outputs", "targets", "loss"), TASKS.values(), ids=TASKS)
def test_another_task_is_refused_until_it_has_its_own_loss_and_distance(outputs, targets, loss):
    model, images = network(outputs), pictures()
    for objective in both(model):
        with pytest.raises(InputError, match="loss="):
            objective(images, targets)
    mbdg, ddg = both(model, loss=loss)
    with pytest.raises(InputError, match="distance="):
        mbdg(images, targets)
    ddg(images, targets)
    assert ddg.terms["risk"] == pytest.approx(loss(model(images), targets).item())

    mbdg = MBDGObjective(model, negative, 0.1, loss=loss, distance=lambda a, b: (a - b).square())
    distance = F.mse_loss(model(images), model(1 - images))
    torch.testing.assert_close(mbdg(images, targets), loss(model(images), targets) + distance - 0.1)


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (LABELS.float(), "class indices"),
        (LABELS[:, None], "class indices"),
        (torch.ones(6, 3, dtype=torch.int64), "no probabilities"),
        (LABELS.tolist(), "list"),
        (LABELS.where(LABELS > 0, 255), "ignore_index=255"),
    ],
)
def test_targets_that_cross_entropy_does_not_fit_are_named(targets, cause):
    with pytest.raises(InputError, match=cause):
        MBDGObjective(network(), negative)(pictures(), targets)


def test_soft_weighted_and_void_labels_have_torchs_risk():
    model, images = network(), pictures()
    own = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), ignore_index=255, label_smoothing=0.1)
    for loss, targets in [
        (None, torch.rand(6, 3).softmax(dim=1)),
        (None, LABELS.where(LABELS > 0, -100)),
        (own, LABELS.where(LABELS > 0, 255)),
    ]:
        objective = MBDGObjective(model, negative, loss=loss)
        objective(images, targets)
        expected = (loss or F.cross_entropy)(model(images), targets)
        assert objective.terms["risk"] == pytest.approx(expected.item())
    with pytest.raises(InputError, match="scalar"):
        MBDGObjective(model, negative, loss=nn.CrossEntropyLoss(reduction="none"))(images, LABELS)


def test_masked_classes_add_nothing_to_the_distance_or_its_gradient():
    logits = torch.randn(2, 6, 5, requires_grad=True)
    found = prediction_distance(*logits.masked_fill(torch.arange(5) >= 3, -torch.inf)).mean()
    expected = kl(*logits[:, :, :3])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (found, expected)))


def test_a_normalising_loader_gives_what_a_normalising_model_gives():
    normalise, model, images = v2.Normalize(MEAN, STD), network(), pictures()
    with seeded("weights"):
        inside = both(nn.Sequential(normalise, *model))
    with seeded("weights"):
        outside = both(model, mean=MEAN, std=STD)
    inside[1].swap_weight = outside[1].swap_weight = 1
    for plain, normalised in zip(inside, outside, strict=True):
        with seeded("step"):
            expected = plain(images, LABELS)
        with seeded("step"):
            torch.testing.assert_close(normalised(normalise(images), LABELS), expected)
        with pytest.raises(InputError, match="mean and std"):
            normalised(3 * normalise(images), LABELS)
    swaps = outside[1].swap(normalise(images), normalise(images.flip(0)))
    torch.testing.assert_close(swaps, normalise(inside[1].swap(images, images.flip(0))))


@pytest.mark.parametrize(
    "options", [{"mean": MEAN}, {"mean": MEAN[:2], "std": STD[:2]}, {"mean": 0.5, "std": 0}]
)
def test_a_mean_and_std_that_cannot_be_right_are_refused(options):
    with pytest.raises(InputError, match="std"):
        MBDGObjective(network(), negative, **options)(pictures(), LABELS)


def test_g_is_learned_alike_from_dictionaries_of_normalised_images():
    images = pictures(16, 16)
    batch = {"mask": images[:, :1], "image": v2.Normalize(MEAN, STD)(images), "label": LABELS}
    options = {"attempts": 1, "progress": False, "width": 4, "learning_rate": 1e-6}
    plain = learn_transformation([images], 1, **options)
    G = learn_transformation([batch], 1, mean=MEAN, std=STD, **options)
    codes = G.draw_codes(6)
    torch.testing.assert_close(G(images, codes), plain(images, codes), rtol=0, atol=1e-3)
    with pytest.raises(InputError, match="left, right"):
        learn_transformation([{"left": images, "right": images}], 1)


JITTER = v2.ColorJitter(brightness=0.5)


@pytest.mark.parametrize(
    "G", [JITTER, nn.Sequential(JITTER, v2.GaussianNoise(sigma=0)), lambda images: JITTER(images)]
)
def test_each_image_has_its_own_draw_of_a_torchvision_transform(G):
    objective = MBDGObjective(network(), G)
    for _ in range(2):
        assert len(objective.G.sample(torch.full((6, 3, 8, 8), 0.5)).unique()) == 6


def test_a_function_that_draws_for_each_image_gets_the_whole_batch():
    objective = MBDGObjective(network(), lambda x: x * torch.rand(len(x), 1, 1, 1) * x.flip(0))
    images = torch.cat([torch.ones(3, 3, 8, 8), torch.zeros(3, 3, 8, 8)])
    assert objective.G.sample(images).max() == objective.G.sample(images).max() == 0


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("additions", [False, True])
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_ddg_takes_oblong_images_and_normed_weights(norm, additions):
    model, images = network(), pictures(15, 34)
    norm(model[0])(images)
    objective = DDGObjective(model[:-1], model[-1], 3, (15, 34), additions=additions)
    take_steps(objective, images, 2, rate=0.1)
    swaps = objective.swap(images, images.flip(0))
    assert swaps.shape == images.shape and swaps.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_multiplier_moves_in_half_precision_as_in_float32(dtype):
    images = pictures().round()  # Half of the pixels are white.
    model = network()
    warping = DDGObjective(model[:-1], model[-1], 3, 8, additions=True, warp=True)
    for objective in (*both(model), warping):
        lowered = copy.deepcopy(objective).to(dtype)
        start = objective.terms["multiplier"]
        take_steps(objective, images, 5)
        take_steps(lowered, images.to(dtype), 5)
        assert lowered.constraint.multiplier.dtype == torch.float32
        moved = objective.terms["multiplier"] - start
        assert lowered.terms["multiplier"] - start == pytest.approx(moved, rel=0.1)


def test_the_distance_of_half_precision_logits_is_not_negative():
    logits = torch.randn(500, 10).bfloat16()
    other = (logits + 0.02 * torch.randn(500, 10)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = prediction_distance(logits, other)
    assert found.min() > 0
    expected = kl(logits.double(), other.double()).item()
    assert found.mean().item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("name", [*fixed_transformations(), "hue+stain"])
def test_a_fixed_g_is_the_same_under_autocast_in_half_precision_and_after_pickling(name):
    G, images = load_transformation(name), pictures(16, 16).bfloat16()
    codes = G.draw_codes(6)
    expected = G(images.float(), codes)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(pickle.loads(pickle.dumps(G))(images.float(), codes), expected)
        assert torch.equal(G(images, codes), expected.bfloat16())


@pytest.mark.parametrize("dual_step", [0.5, "auto"])
@pytest.mark.parametrize("overflow", [torch.nan, torch.inf])
def test_a_constraint_leaves_out_a_distance_that_overflowed(dual_step, overflow):
    constraint, unbroken = Constraint(dual_step=dual_step), Constraint(dual_step=dual_step)
    for distance in (0.3, overflow, 0.1):
        constraint.step(torch.tensor(distance))
    for distance in (0.3, 0.1):
        unbroken.step(torch.tensor(distance))
    torch.testing.assert_close(constraint.state_dict(), unbroken.state_dict())


def test_two_processes_take_the_steps_of_one(tmp_path):
    child = python(ROOT / "tests/two_processes.py", tmp_path, timeout=200)
    assert child.returncode == 0, child.stderr
    gaps = json.loads(child.stdout.splitlines()[-1])
    assert len(gaps) == 10 and max(gaps) < 1e-10


def test_a_forgotten_dual_step_is_named_and_accumulation_is_not():
    objective, images = MBDGObjective(network(), negative), pictures()
    optimizer = torch.optim.SGD(objective.parameters(), 0.01)
    with warnings.catch_warnings(action="error"):
        for _ in range(30):
            objective(images, LABELS).backward()
    with pytest.warns(UserWarning, match=r"objective\.step\(\)") as caught:
        for _ in range(30):
            objective(images, LABELS).backward()
            optimizer.step()
    assert len(caught) == 1


def test_accumulating_compiles_nothing_again():
    images = pictures()
    for objective in both(network()):
        torch.compiler.reset()
        compiled = torch.compile(objective, backend="eager")
        compiled(images, LABELS).backward()
        objective.step()
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(12):
                compiled(images, LABELS).backward()
                compiled(images, LABELS).backward()
            objective.step()
    torch.compiler.reset()


def test_progress_goes_to_a_stream_that_only_writes(monkeypatch):
    stream = Mock(spec=["write", "flush"])
    monkeypatch.setattr("sys.stderr", stream)
    learn_transformation([pictures(16, 16)], 1, attempts=1, width=4)
    assert any("MUNIT" in call.args[0] for call in stream.write.call_args_list)


def test_a_module_as_g_is_frozen_and_the_users_own_is_left_alone():
    generator = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.Sigmoid())
    images, model = pictures(), network()
    objective = MBDGObjective(model, generator).train()
    take_steps(objective, images, 2)
    assert generator.training and generator[0].weight.requires_grad
    assert torch.equal(objective.G.sample(images), generator.eval()(images))
    assert {w for w in objective.parameters() if w.requires_grad} == set(model.parameters())


def test_the_state_has_the_names_and_shapes_that_it_had_at_eb39138():
    model = network()
    objectives = [MBDGObjective(model, nn.BatchNorm2d(3), dual_step="auto"), both(model)[1]]
    shapes = [{k: list(v.shape) for k, v in each.state_dict().items()} for each in objectives]
    assert shapes == json.loads((ROOT / "tests/released/format-3/objectives.json").read_text())


def test_the_stored_ddg_with_our_additions_takes_the_objectives_step(rotated, monkeypatch):
    settings = {"learning_rate": 1e-3, "decoder_rate": 1e-3}
    learner, batch = learner_and_batch(rotated, "ddg", step=400, **settings)
    partners = ddg_additions.partners_among(batch.labels)
    assert torch.equal(batch.labels[partners], batch.labels)
    is_alone = batch.labels.bincount()[batch.labels] == 1
    assert torch.equal(partners == torch.arange(len(partners)), is_alone)
    monkeypatch.setattr(ddg_additions, "partners_among", lambda labels: partners)

    classifier = copy.deepcopy(learner.classifier)
    objective = DDGObjective(classifier.featurizer, classifier.head, 1, 14, additions=True)
    objective.generator = copy.deepcopy(learner.generator)
    objective.double().started.fill_(True)
    objective.steps_taken.fill_(400)
    with seeded("step"):
        learner.update(replace(batch, partners=batch.images[partners]))
    with seeded("step"):
        objective(batch.images, batch.labels).backward()
    for ours, theirs in [
        (classifier, learner.classifier),
        (objective.generator, learner.generator),
    ]:
        torch.testing.assert_close(*([w.grad for w in n.parameters()] for n in (ours, theirs)))
