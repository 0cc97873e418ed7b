"""One step of ERM and of each MBDG variant, against the pseudocode written out."""

import pytest
import torch
from helpers import after_first_adam_step, assert_weights, cross_entropy, kl, learner_and_batch

from mbdg_repro.core.transformations import Transformation
from mbdg_repro.core.transformations.known import Recolouring

DUAL = {"margin": 0.001, "dual_step": 0.5, "multiplier": 3.0}


class Dimming(Transformation):
    """Its n-th draw swaps the colours and divides by n + 1, so a test can tell draws apart."""

    draws = 0

    def __call__(self, images, codes):
        return images.flip(1) / codes[:, None, None, None]

    def draw_codes(self, count):
        self.draws += 1
        return torch.full((count,), self.draws + 1.0)


@pytest.mark.parametrize(
    ("algorithm", "settings", "objective"),
    [
        ("erm", {}, lambda clean, first, second, d: clean),
        ("mbdg", DUAL, lambda clean, first, second, d: clean + 3 * (d - 0.001)),
        ("mbda", {}, lambda clean, first, second, d: clean + first),
        ("mbdg-da", DUAL, lambda clean, first, second, d: clean + first + second + 3 * (d - 0.001)),
        ("mbdg-reg", {"weight": 7.0}, lambda clean, first, second, d: clean + first + 7 * d),
    ],
)
def test_one_step_equals_hand_arithmetic(colored, algorithm, settings, objective):
    learner, batch = learner_and_batch(colored, algorithm, learning_rate=0.01, **settings)
    learner.transformation = Dimming()
    views = [batch.images, batch.images.flip(1) / 2, batch.images.flip(1) / 3]
    logits = [learner.classifier(view) for view in views]
    distance = kl(logits[0], logits[1])
    loss = objective(*(cross_entropy(each, batch.labels) for each in logits), distance)
    expected = after_first_adam_step(loss, learner.classifier, 0.01)

    terms = learner.update(batch)

    assert terms["loss"].item() == pytest.approx(loss.item(), abs=1e-12)
    assert_weights(learner.classifier, expected)
    if settings is DUAL:
        multiplier = 3 + 0.5 * (distance.item() - 0.001)
        assert learner.constraint.multiplier.item() == pytest.approx(multiplier, abs=1e-12)


def test_per_domain_constraints_send_pooled_images_to_each_domain(colored):
    learner, batch = learner_and_batch(colored, "mbdg", constraint="per-domain", **DUAL)
    learner.transformation = Recolouring()
    # The first domain is all red and the second all green, so "towards" has one answer.
    shapes, blank = batch.images.sum(dim=1), torch.zeros(8, 14, 14, dtype=torch.float64)
    red, green = torch.stack([shapes, blank], dim=1), torch.stack([blank, shapes], dim=1)
    batch.images[:4], batch.images[4:] = red[:4], green[4:]
    torch.manual_seed(1)
    first, second = torch.randperm(8).chunk(2)
    f = learner.classifier
    distances = [
        kl(f(batch.images[first]), f(red[first])),
        kl(f(batch.images[second]), f(green[second])),
    ]
    loss = cross_entropy(f(batch.images), batch.labels) + 3 * (sum(distances) / 2 - 0.001)
    expected = after_first_adam_step(loss, f, 0.001)

    torch.manual_seed(1)
    terms = learner.update(batch)

    assert_weights(f, expected)
    for domain, distance in zip(("+90%", "+80%"), distances, strict=True):
        assert distance > 0
        multiplier = 3 + 0.5 * (distance.item() - 0.001)
        assert terms[f"multiplier {domain}"].item() == pytest.approx(multiplier, abs=1e-12)


def test_cosine_schedule_halves_the_rate_midway(colored):
    learner, batch = learner_and_batch(colored, "erm", step=3, steps=6, schedule="cosine")
    loss = cross_entropy(learner.classifier(batch.images), batch.labels)
    expected = after_first_adam_step(loss, learner.classifier, 0.0005)
    learner.update(batch)
    assert_weights(learner.classifier, expected)
