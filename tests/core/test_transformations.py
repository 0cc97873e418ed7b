import numpy as np
import pytest
import torch
from helpers import learner_and_batch, small, train

from mbdg_repro import InputError
from mbdg_repro.core.networks.layers import adaptive_instance_norm
from mbdg_repro.core.transformations.known import Recolouring, Rotation


def test_recolouring_moves_the_digit_and_keeps_its_shape():
    digit = torch.rand(1, 5, 5)
    red, green = torch.cat([digit, 0 * digit]), torch.cat([0 * digit, digit])
    moved = Recolouring()(torch.stack([red, red, green]), torch.tensor([0, 1, 0]))
    assert torch.equal(moved, torch.stack([red, green, red]))


def test_rotation_is_counter_clockwise():
    image = torch.rand(1, 1, 6, 6)
    turned = Rotation()(image, torch.tensor([90.0]))
    np.testing.assert_allclose(turned[0, 0], np.rot90(image[0, 0]), atol=1e-5)


def test_adain_sets_each_channels_mean_and_spread():
    scale, shift = torch.tensor([[2.0, 3.0]]), torch.tensor([[-1.0, 5.0]])
    maps = adaptive_instance_norm(7 * torch.randn(1, 2, 8, 8) + 4, scale, shift)
    torch.testing.assert_close(maps.mean(dim=(2, 3)), shift)
    torch.testing.assert_close(maps.std(dim=(2, 3), correction=0), scale)


def test_munit_terms_are_the_papers(colored):
    munit, batch = learner_and_batch(colored, "munit", cycle_weight=1.0)
    x, styles = 2 * batch.images - 1, torch.randn(8, 2, dtype=torch.float64)
    munit._draw_styles = lambda images: styles
    expected = dict.fromkeys(["image", "adversarial", "content", "style", "cycle"], 0)
    discriminator = 0
    for own, other in [(0, 1), (1, 0)]:
        a, b, judge = (
            munit.autoencoders[own],
            munit.autoencoders[other],
            munit.discriminators[other],
        )
        content, style = a.encode(x)
        fake = b.decode(content, styles)
        expected["image"] += (a.decode(content, style) - x).abs().mean()
        expected["adversarial"] += sum(((score - 1) ** 2).mean() for score in judge(fake))
        expected["content"] += (b.content_encoder(fake) - content).abs().mean()
        expected["style"] += (b.style_encoder(fake) - styles).abs().mean()
        expected["cycle"] += (a.decode(b.content_encoder(fake), style) - x).abs().mean()
        discriminator += sum((score**2).mean() for score in judge(fake))
        discriminator += sum(((score - 1) ** 2).mean() for score in judge(x))
    codes = [side.encode(x) for side in munit.autoencoders]
    torch.testing.assert_close(munit.autoencoder_terms(x, codes), expected)
    torch.testing.assert_close(munit.discriminator_loss(x, codes), discriminator)


@pytest.mark.parametrize("shade", [0.0, 1.0])
def test_blank_images_stay_finite_through_g_and_its_training(colored, shade):
    munit, batch = learner_and_batch(colored, "munit")
    batch.images.fill_(shade)
    assert all(term.isfinite() for term in munit.update(batch).values())
    assert all(weight.isfinite().all() for weight in munit.parameters())
    restyled = munit.as_transformation().sample(batch.images)
    assert ((restyled >= 0) & (restyled <= 1)).all()


def test_a_colour_blind_start_leaves_colour_to_the_style(colored):
    munit, batch = learner_and_batch(colored, "munit", colour_blind_start=True)
    encode = munit.autoencoders[0].encode
    (content, style), (same, other) = encode(batch.images), encode(batch.images.flip(1))
    torch.testing.assert_close(content, same)
    assert not torch.allclose(style, other)


def test_learned_g_records_what_it_saw_and_reads_its_code(colored):
    run = train(small(colored, "munit"), colored)
    g, images = run.transformation(), colored.domain("+90%", 0, 28).train[:4].images()
    assert run.record.seen == {"+90%": 1334, "+80%": 1334}
    assert g.seen == ("+90%", "+80%")
    codes = g.draw_codes(4)
    assert g(images, codes).shape == images.shape
    assert torch.equal(g(images, codes), g(images, codes))
    assert not torch.equal(g(images, codes), g(images, -codes))


def test_a_classifier_is_no_transformation(colored):
    with pytest.raises(InputError, match="has no G"):
        train(small(colored, "erm"), colored).transformation()
