import copy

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
from hypothesis import given
from hypothesis import strategies as st

from mbdg_repro import InputError
from mbdg_repro.core.batch import Batch
from mbdg_repro.core.methods import ALGORITHMS, Task, ddg, ddg_algorithms
from mbdg_repro.core.networks.ddg import ConcatGenerator, affine_map, warp
from mbdg_repro.experiments.store import checkpoints

DUAL = {"margin": 0.05, "dual_step": 0.5, "multiplier": 3.0}
RATES = {"learning_rate": 0.01, "decoder_rate": 0.002}
ADAIN = {"decoder": "adain", "warp": False, "residual_blocks": 1}


@pytest.fixture
def previous_as_other(monkeypatch):
    """x̃ is the image before x in the batch."""
    monkeypatch.setattr(ddg_algorithms, "derangement", lambda x: torch.arange(len(x)).roll(1))


def parts(learner):
    generator = learner.generator
    return learner.classifier, learner.classifier.featurizer, generator.encode, generator.decode


@pytest.mark.parametrize("algorithm", ["ddg", "ddg-aug"])
def test_printed_step_is_algorithm_1(rotated, previous_as_other, algorithm):
    learner, batch = learner_and_batch(rotated, algorithm, 1, reading="printed", **DUAL, **RATES)
    (f, s, v, decode), x = parts(learner), batch.images
    swaps = decode(s(x), v(x.roll(1, 0)))
    hinged = sum(max(error.abs().mean() - 0.05, 0) for error in swaps - x) / len(x)
    loss = cross_entropy(f(x), batch.labels) + 3 * hinged
    if algorithm == "ddg-aug":
        loss = loss + cross_entropy(f(swaps.detach()), batch.labels)
    classifier = after_first_adam_step(loss, f, 0.01)
    generator = after_first_adam_step(hinged, learner.generator, 0.002)

    learner.update(batch)

    assert_weights(f, classifier)
    assert_weights(learner.generator, generator)
    assert learner.constraint.multiplier.item() == pytest.approx(3 + 0.5 * (hinged.item() - 0.05))


def test_partner_step_equals_hand_arithmetic(rotated):
    weights = {"blurred_weight": 2.0, "variation_weight": 0.4, "class_mean_weight": 0.8}
    settings = {
        "variation_noise": 0,
        "warm_up": 2,
        "strain_weight": 0.6,
        **weights,
        **DUAL,
        **RATES,
    }
    learner, batch = learner_and_batch(rotated, "ddg", 1, **settings)
    (f, s, v, decode), x, y = parts(learner), batch.images, batch.labels
    errors = decode(s(batch.partners), v(x)) - x
    distance = errors.abs().mean()
    blurred = torch.conv2d(errors, torch.ones(1, 1, 5, 5).double() / 25, padding=2).abs().mean()
    variation = sum(code[6:] @ code[6:] for code in v(x)) / len(x)
    class_mean = sum(v(x)[y == label].mean(dim=0).square().sum() for label in y) / len(x)
    linear = v(x)[:, :6].view(-1, 2, 3)[:, :, :2]
    strain = ((linear + linear.mT) / 2).square().sum() / len(x)
    toll = 0.4 * variation + 0.8 * class_mean + 0.6 * strain
    total = distance + 2 * blurred + (1 / 2) ** 2 * toll
    classifier = after_first_adam_step(cross_entropy(f(x), y) + 3 * distance, f, 0.01)
    generator = after_first_adam_step(total, learner.generator, 0.002)

    learner.update(batch)

    assert_weights(f, classifier)
    assert_weights(learner.generator, generator)
    assert learner.constraint.multiplier.item() == pytest.approx(3 + 0.5 * (distance.item() - 0.05))


def test_cycle_and_adversarial_terms_by_hand(rotated, previous_as_other):
    learner, batch = learner_and_batch(rotated, "ddg", 1, variation_noise=0, **ADAIN)
    (_, s, v, decode), x = parts(learner), batch.images
    swaps = decode(s(x), v(x.roll(1, 0)))
    # The next image's swap holds x's variation.
    cycle = (decode(s(swaps), v(swaps.roll(-1, 0))) - x).abs().mean()
    adversarial = 2 * sum(((score - 1) ** 2).mean() for score in learner.discriminator(swaps))
    terms = learner.update(batch)
    torch.testing.assert_close([terms["cycle"], terms["adversarial"]], [cycle, adversarial])


def test_a_run_with_the_earlier_adain_decoder_keeps_its_classifier(rotated):
    stored, _ = learner_and_batch(rotated, "ddg", **ADAIN)
    weights = {name: 2 * tensor for name, tensor in stored.state_dict().items()}
    earlier = {name: weights[name] for name in weights if name.startswith(("classifier", "constr"))}
    earlier |= {"generator.places": torch.zeros(1), "discriminator.scales.0.weight": torch.zeros(1)}
    opened, batch = learner_and_batch(rotated, "ddg", **ADAIN)
    opened.load_state_dict(earlier)
    assert opened.classifier.head.weight.equal(weights["classifier.head.weight"])
    with pytest.raises(InputError, match="AdaIN"):
        opened.swap(batch.images, batch.images)


def gradients(data, algorithm, **settings):
    learner, batch = learner_and_batch(data, algorithm, 1, warm_up=1, **ADAIN, **settings)
    torch.manual_seed(1)
    learner.update(batch)
    classifier, generator = learner.classifier, learner.generator
    groups = {
        "s": classifier.featurizer,
        "head": classifier.head,
        "v": generator.encoder,
        "D": generator.enlarge,
        "discriminator": learner.discriminator,
    }
    return {n: torch.cat([p.grad.flatten() for p in g.parameters()]) for n, g in groups.items()}


@pytest.mark.parametrize(
    ("weight", "trained"),
    [
        ("multiplier", {"s"}),
        ("swap_weight", {"s", "head"}),
        ("blurred_weight", {"v", "D"}),
        ("variation_weight", {"v"}),
        ("class_mean_weight", {"v"}),
        ("class_weight", {"v", "D"}),
        ("adversarial_weight", {"v", "D"}),
        ("cycle_weight", {"v", "D"}),
        ("gradient_penalty", {"discriminator"}),
    ],
)
def test_which_parameters_each_loss_trains(rotated, weight, trained):
    low, high = (gradients(rotated, "ddg-aug", **{weight: value}) for value in (1.0, 100.0))
    changed = {n for n in low if not torch.allclose(low[n], high[n], rtol=1e-9, atol=1e-12)}
    assert changed == trained


def test_domain_labels_are_not_read(rotated):
    learner, batch = learner_and_batch(rotated, "ddg-aug", keep_detail=True)
    twin = copy.deepcopy(learner)
    for model, domains in [(learner, batch.domains), (twin, None)]:
        torch.manual_seed(0)
        model.update(Batch(batch.images, batch.labels, domains, 0, batch.partners))
    assert checkpoints.digest(learner.state_dict()) == checkpoints.digest(twin.state_dict())


def test_a_missing_generator_is_trained_and_then_stays_frozen(rotated):
    spec = small(rotated, "ddg-aug", pretrained=True, variation_size=3)
    assert spec.generator.hyperparameters["variation_size"] == 3
    assert spec.generator == small(rotated, "ddg", pretrained=True, variation_size=3).generator
    model, source = train(spec, rotated).model(), train(spec.generator, rotated).model()
    a, b = rotated.domain("0", 0, 14).train[:8].images().chunk(2)
    assert torch.equal(model.swap(a, b), source.swap(a, b))
    assert not torch.equal(model.predict(a), source.predict(a))


def test_a_swap_with_its_own_variation_and_detail_is_the_image(rotated):
    learner, batch = learner_and_batch(rotated, "ddg-aug", warp=True)
    (_, s, v, decode), x = parts(learner), batch.images
    restored = decode(s(x), v(x)) + learner.generator.detail(x, s(x), v(x))
    torch.testing.assert_close(restored, x, atol=1e-4, rtol=0)


def test_a_pose_is_the_logarithm_of_a_movement():
    image = torch.rand(1, 1, 8, 8, dtype=torch.float64)
    quarter = 10 * torch.pi / 2 * torch.tensor([[0, -1, 0, 1, 0, 0]], dtype=torch.float64)
    turned = warp(image, affine_map(quarter))
    torch.testing.assert_close(turned, image.rot90(1, (2, 3)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("pixels", [28, 97, 224])
@pytest.mark.parametrize("decoder", [{"decoder": "concat", "upsamplings": 4}, ADAIN])
def test_both_generators_take_a_step_on_rgb(rotated, pixels, decoder):
    spec = small(rotated, "ddg-aug", pixels=pixels, downsamplings=4, decoder_width=4, **decoder)
    learner = ALGORITHMS["ddg-aug"](spec, Task(3, ("a", "b"), ("all",)))
    images, labels = torch.rand(2, 3, pixels, pixels), torch.tensor([0, 1])
    images[0] = 1
    terms = learner.update(Batch(images, labels, 0 * labels, partners=images))
    assert all(term.isfinite() for term in terms.values())
    assert learner.swap(images, images.flip(0)).shape == images.shape


@given(st.integers(2, 50))
def test_no_image_is_its_own_variation_donor(count):
    others = ddg.derangement(torch.zeros(count))
    assert sorted(others.tolist()) == list(range(count))
    assert (others != torch.arange(count)).all()


def test_with_a_tint_a_swap_takes_the_variation_donors_colour_from_the_first_step():
    generator = ConcatGenerator((3, 8), 5, 4, 1, 2, 1, warps=False, tints=True)
    primaries = torch.eye(3)[:, :, None, None].expand(3, 3, 8, 8)
    swaps = generator.decode(torch.randn(3, 5), generator.encode(primaries))
    assert swaps.mean(dim=(2, 3)).argmax(dim=1).tolist() == [0, 1, 2]
