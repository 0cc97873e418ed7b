"""DDG as released: its steps against arithmetic by hand, its partners, and its units."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    after_first_adam_step,
    assert_weights,
    cross_entropy,
    learner_and_batch,
    small,
    train,
)

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.batch import Batch
from mbdg_repro.core.methods import ddg_first_stage, ddg_released
from mbdg_repro.core.methods.base import Task, build_algorithm
from mbdg_repro.core.networks.ddg_released import (
    MapGenerator,
    ReleasedDiscriminator,
    VectorGenerator,
)
from mbdg_repro.core.networks.munit import Autoencoder
from mbdg_repro.experiments.datasets import Sources
from mbdg_repro.experiments.datasets.outlines import OUTLINES

DEVIATION = (0.229 + 0.224 + 0.225) / 3


@pytest.fixture(autouse=True)
def previous_as_other(monkeypatch):
    """x̃ is the image before x in the batch."""
    for module in (ddg_first_stage, ddg_released):
        monkeypatch.setattr(module, "derangement", lambda x: torch.arange(len(x)).roll(1))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ddg-released", {"largest_multiplier": 9}),
        ("ddg-released", {"largest_multiplier": 2}),
        ("ddg-aug-released", {"largest_multiplier": 9, "swap_label": "semantics"}),
        ("ddg-aug-released", {"largest_multiplier": 9, "swap_label": "variation"}),
    ],
)
def test_the_second_stage_equals_hand_arithmetic(rotated, algorithm, settings):
    dual = {"margin": 0.05, "dual_step": 0.5, "multiplier": 3.0}
    rates = {"learning_rate": 0.01, "decoder_rate": 0.002, "decoder_decay": 0}
    learner, batch = learner_and_batch(rotated, algorithm, 1, **dual, **rates, **settings)
    f, generator, x, y = learner.classifier, learner.generator, batch.images, batch.labels
    rebuilt = generator.decode(f.featurizer(batch.partners), generator.encode(x))
    errors = [error.abs().mean() for error in rebuilt - x]
    multiplier = 3 + 0.5 * (sum(errors).item() / len(x) - 0.05)
    multiplier = min(multiplier, settings["largest_multiplier"])
    loss = cross_entropy(f(x), y) + cross_entropy(f(batch.partners), y)
    loss = loss + multiplier * sum(max(error - 0.05, 0) for error in errors) / len(x)
    if algorithm == "ddg-aug-released":
        swaps = learner.first_stage.eval().swap(x.roll(1, 0), x)
        labels = y.roll(1) if settings["swap_label"] == "semantics" else y
        loss = loss + 0.5 * cross_entropy(f(swaps), labels)
    classifier = after_first_adam_step(loss, f, 0.01)
    last_layer = after_first_adam_step(loss, generator.enlarge[-1], 0.002)

    learner.update(batch)

    assert_weights(f, classifier)
    assert_weights(generator.enlarge[-1], last_layer)
    assert learner.constraint.multiplier.item() == pytest.approx(multiplier)


def test_the_first_stages_terms_equal_hand_arithmetic(rotated, monkeypatch):
    settings = {"steps": 10, "cycle_steps": 4, "gradient_penalty": 0}
    learner, batch = learner_and_batch(rotated, "ddg-first-stage", 3, **settings)
    monkeypatch.setattr(torch, "rand", lambda shape: 0.0)
    before = copy.deepcopy(learner)
    s, v, decode, x = (
        before.semantics,
        before.generator.encode,
        before.generator.decode,
        batch.images,
    )
    swaps = decode(s(x.roll(1, 0)), v(x))
    image = (decode(s(x), v(x)) - x).abs().mean()
    # The next image's swap holds x's semantics.
    cycle = (decode(s(swaps.roll(-1, 0)), v(swaps)) - x).abs().mean()
    pairs = zip(before.discriminator(x), before.discriminator(swaps), strict=True)
    judged = sum(((real - 1) ** 2).mean() + (fake**2).mean() for real, fake in pairs)

    terms = learner.update(batch)

    adversarial = sum(2 * ((score - 1) ** 2).mean() for score in learner.discriminator(swaps))
    # The cycle starts at step 2 of 10, so it has a quarter of its weight of 2.
    expected = [judged, adversarial + 0.5 * image + 0.5 * cycle]
    torch.testing.assert_close([terms["discriminator"], terms["loss"]], expected)
    torch.testing.assert_close(learner.classifier.state_dict(), before.classifier.state_dict())
    assert [learner.rate_factor(step) for step in (5, 6, 9)] == [1, 0.1, 0.01]


def test_the_second_stage_trains_its_generator_and_swaps_with_the_first_stages(rotated):
    spec = small(rotated, "ddg-aug-released")
    assert spec.generator == small(rotated, "ddg-released").generator
    model, first = train(spec, rotated).model(), train(spec.generator, rotated).model()
    a, b = rotated.domain("0", 0, 14).train[:8].images().chunk(2)
    torch.testing.assert_close(model.swap(a, b), first.swap(a, b))
    moved = (model.generator.enlarge[-1].weight - first.generator.enlarge[-1].weight).abs().max()
    assert 0 < moved < 0.01


def test_the_control_takes_the_steps_of_a_ddg_whose_multiplier_is_zero(rotated):
    control = train(small(rotated, "erm-paired"), rotated)
    idle = train(small(rotated, "ddg-released", largest_multiplier=0), rotated)
    assert control.record.curves["risk"] == idle.record.curves["risk"]
    assert control.record.curves != train(small(rotated, "erm"), rotated).record.curves


def test_a_digits_partner_is_itself_at_another_training_angle(rotated):
    angles = ["0", "30", "60"]
    domains = [rotated.domain(name, 0, 28) for name in angles]
    batch = Sources(domains, 0, partners="fixed").batch(0, 12)
    upright = torch.from_numpy(rotated.digits.images)
    found = set()
    for image, partner, position in zip(batch.images, batch.partners, batch.domains, strict=True):
        own = domains[position].train.array
        row = (own == (255 * image).round().byte().numpy()).all(axis=(1, 2, 3)).argmax()
        digit = upright[rotated.dealt(angles[position], 0)[row]][None]
        turned = {name: rotated.render(digit, None, name, None)[0][0] for name in rotated.domains}
        (angle,) = [name for name in turned if turned[name].equal((255 * partner).round().byte())]
        found.add((angles[position], angle))
    assert found == {(own, other) for own in angles for other in angles if own != other}


def test_any_other_partner_is_one_training_image_of_the_class_and_domain(colored):
    domains = [colored.domain(name, 0, 14) for name in colored.domains[:2]]
    for domain in domains:  # Each image's first two pixels now say which it is.
        rows = np.arange(len(domain.train.array))
        domain.train.array[:, 0, 0, :2] = np.stack([rows // 256, rows % 256], axis=1)
        domain.train.array[:, 0, 0, 2] = colored.domains.index(domain.name)
    batch = Sources(domains, 0, partners="fixed").batch(0, 2000)
    own, theirs = ((255 * x[:, 0, 0, :3]).round().long() for x in (batch.images, batch.partners))
    assert theirs[:, 2].equal(batch.domains)
    labels = [
        dict(zip(d.train.rows.tolist(), d.train.labels.tolist(), strict=True)) for d in domains
    ]
    assert [
        labels[d][256 * high + low] for high, low, d in theirs.tolist()
    ] == batch.labels.tolist()
    assert len(torch.cat([own, theirs], dim=1).unique(dim=0)) == len(own.unique(dim=0))


def test_the_networks_have_the_sizes_of_the_authors():
    """The counts are from their code. For photographs, it reads each feature four times."""

    def size(network):
        return sum(weight.numel() for weight in network.parameters())

    with torch.device("meta"):
        assert size(VectorGenerator(1, 28, 16, 2, 1, 128)) == 463169
        assert size(MapGenerator(3, 224, 16, 4, 4, 2048)) == 23715971 - 8 * 3 * 512 * 512
        assert size(ReleasedDiscriminator(1, 16, 1, 1, 2)) == 18658
        assert size(ReleasedDiscriminator(3, 32, 2, 4, 3)) == 1025571


@pytest.mark.parametrize("profile", ["smoke", "laptop", "finetune", "scratch", "gpu", "paper"])
@pytest.mark.parametrize("algorithm", ["ddg", "ddg-aug", "ddg-released", "ddg-aug-released"])
def test_on_images_the_constraint_is_the_authors_in_their_unit(profile, algorithm):
    """Their λ (r − 0.25) starts at λ = 0.5, and moves by 0.01 (r − 0.25), with r normalised."""
    settings = {"augmentation": "none"}
    spec = mbdg_repro.plan(
        OUTLINES["pacs"], algorithm, "sketch", profile=profile, settings=settings
    )
    ours = spec.hyperparameters
    error = 0.2
    violation = error / DEVIATION - 0.25
    multiplier = ours["multiplier"] + 100 * ours["dual_step"] * (error - ours["margin"])
    theirs = (0.5 + 100 * 0.01 * violation) * violation
    assert multiplier * (error - ours["margin"]) == pytest.approx(theirs, rel=0.03)


def test_the_search_over_margins_is_the_authors_in_their_unit():
    specs = [
        mbdg_repro.plan(OUTLINES["pacs"], name, "sketch", profile="paper", settings={"draw": draw})
        for name in ("ddg", "ddg-released")
        for draw in range(1, 15)
    ]
    margins = sorted({spec.hyperparameters["margin"] / DEVIATION for spec in specs})
    assert margins == pytest.approx([0.1, 0.25, 0.5, 0.75], rel=0.02)


def test_a_first_stage_that_does_not_fit_is_refused(rotated):
    with pytest.raises(InputError, match="The generator has width=16"):
        small(rotated, "ddg-released", generator__width=16)
    with pytest.raises(InputError, match="at least 17 pixels"):
        small(rotated, "ddg-released", generator__downsamplings=4)


def at_the_authors_size(data, algorithm):
    spec = mbdg_repro.plan(data, algorithm, "0", profile="paper", trial=100)
    task = Task(1, data.classes, data.sources(("0",)))
    learner = build_algorithm(algorithm, spec, task).double().train()
    frozen = getattr(learner, "first_stage", learner)
    frozen.generator.enlarge[-1].bias.data += 0.7  # Then no swap is clipped, which only we do.
    return learner


def strokes(step):
    """Four images with a partner each. The authors' second batch is these, with pairs exchanged."""
    images = torch.zeros(2, 4, 1, 28, 28, dtype=torch.float64)
    for number, image in enumerate(images.view(8, 28, 28)):
        left = 3 + 2 * number + step
        image[4 + number : 24, left : left + 4] = torch.linspace(0.2, 1, 20 - number)[:, None]
    labels = torch.arange(4) + step
    return Batch(images[0], labels, torch.zeros(4), step, images[1])


OF_THE_AUTHORS = {
    "ddg-first-stage": {
        "discriminator": [1.999998, 1.999412, 1.998827],
        "adversarial": [3.998757, 3.997560, 3.996358],
        "image": [0.463092, 0.451333, 0.439155],
        "cycle": [0.465258, 0.452392, 0.438940],
    },
    "ddg-aug-released": {
        "risk": [6.136523, 5.772242, 5.077866],
        "distance": [0.267523, 0.253072, 0.232404],
        "multiplier": [0.502425, 0.504706, 0.506780],
        "loss": [6.258373, 5.887351, 5.182974],
    },
}
"""What their code gave from our weights, with our layer norm. Sums over two batches are halved."""


@pytest.mark.parametrize("algorithm", OF_THE_AUTHORS)
def test_each_stage_has_the_losses_of_the_authors_code(rotated, algorithm, monkeypatch):
    for module in (ddg_first_stage, ddg_released):
        monkeypatch.setattr(module, "derangement", lambda _: torch.tensor([1, 0, 3, 2]))
    monkeypatch.setattr(ddg_first_stage.FirstStage, "cycle_weight", lambda *_: 2.0)
    learner = at_the_authors_size(rotated, algorithm)
    monkeypatch.setattr(torch, "rand", lambda _: torch.zeros(()))  # The cycle's coin.
    steps = [learner.update(strokes(step)) for step in range(3)]
    for name, expected in OF_THE_AUTHORS[algorithm].items():
        assert [terms[name].item() for terms in steps] == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("kind", ["ddg", "munit"])
def test_a_blank_image_leaves_a_generators_gradient_small(kind):
    """A crop of a sketch can be all white."""
    torch.manual_seed(0)
    images = torch.stack([torch.ones(3, 32, 32), torch.rand(3, 32, 32)])
    if kind == "ddg":
        generator = MapGenerator(3, 32, 8, 3, 4, 16)
        rebuilt = generator.decode(torch.randn(2, 16), generator.encode(images))
    else:
        generator = Autoencoder(3, 8, 2, 4, 2, 3)
        rebuilt = generator.decode(*generator.encode(images))
    (rebuilt - torch.rand_like(images)).abs().mean().backward()
    assert max(weights.grad.abs().max() for weights in generator.parameters()) < 100
