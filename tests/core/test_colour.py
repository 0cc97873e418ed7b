"""The colour G, the strength of a G, and getting a run's G back."""

import numpy as np
import pytest
import torch
from helpers import small, train
from scipy.fft import dct

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.transformations.colour import ColourShift
from mbdg_repro.core.transformations.fixed import RECIPES
from mbdg_repro.core.transformations.registry import make_transformation

IMAGES = 0.4 + 0.2 * torch.rand(64, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def statistics(images):
    """The opponent channels are the discrete cosine transform of red, green and blue."""
    channels = dct(images.double().numpy(), axis=1, norm="ortho")
    deviations = np.sqrt(channels.var(axis=(2, 3)) + 0.01**2)
    return np.hstack([channels.mean(axis=(2, 3)), np.log(deviations)])


@pytest.mark.parametrize("strength", [0.25, 1, 2])
def test_an_image_moves_to_the_drawn_statistics_and_keeps_its_detail(strength):
    mean, deviation = torch.tensor([0.9, 0.05, -0.05, -3, -2.7, -2.9]), torch.full((6,), 0.02)
    G = ColourShift(mean, deviation, ()).at_strength(strength)
    torch.manual_seed(0)
    changed, before = G(IMAGES, codes := G.draw_codes(len(IMAGES))), statistics(IMAGES)
    expected = before + min(1, strength) * ((mean + codes * deviation).numpy() - before)
    np.testing.assert_allclose(statistics(changed), expected, atol=0.01)
    assert codes.std() == pytest.approx(max(1, strength), rel=0.1)
    assert np.corrcoef(IMAGES[0].sum(0).flatten(), changed[0].sum(0).flatten())[0, 1] > 0.9999


def test_it_learns_the_training_images_statistics(folder):
    data = mbdg_repro.load(folder)
    G = train(small(data, "colour", steps=40, batch_size=64), data).transformation()
    each = statistics(torch.cat([data.domain(d, 0, 24).train.images() for d in G.seen]))
    assert G.seen == ("day", "dusk")
    np.testing.assert_allclose(G.mean, each.mean(axis=0), atol=0.03)
    np.testing.assert_allclose(G.deviation, each.std(axis=0), rtol=0.05)
    assert G.sample(torch.full((2, 3, 8, 8), 0.5)).isfinite().all()


@pytest.mark.parametrize("name", [*RECIPES, "blur"])
def test_a_stronger_fixed_g_changes_images_more(name):
    images, codes = IMAGES.repeat(4, 1, 1, 1), torch.arange(256)
    changes = [
        (make_transformation(name).at_strength(s)(images, codes) - images).abs()
        for s in (0.1, 1, 2)
    ]
    assert changes[0].mean() < changes[1].mean() < changes[2].mean()


@pytest.mark.parametrize("name", ["colour", "learned", "stain"])
def test_a_reopened_run_gives_the_g_that_it_trained_with(folder, monkeypatch, name):
    data, used = mbdg_repro.load(folder), []
    algorithm = mbdg_repro.core.methods.ALGORITHMS["mbdg"]
    draw = algorithm.draw
    monkeypatch.setattr(algorithm, "draw", lambda a, b: used.append(a.transformation) or draw(a, b))
    strength = {} if name == "learned" else {"strength": 0.5}
    run = train(small(data, "mbdg", transformation=name, **strength), data)
    G, codes = mbdg_repro.open_run(run.path).transformation(), used[0].draw_codes(len(IMAGES))
    assert getattr(G, "strength", None) == strength.get("strength")
    assert torch.equal(G(IMAGES, codes), used[0](IMAGES, codes))


def test_known_own_and_validation_gs_come_back_too(colored):
    digits = torch.rand(2, 2, 14, 14)
    G = train(small(colored, "erm", validate_under="known"), colored).transformation()
    assert not G(digits, torch.tensor([0, 0]))[:, 1].any()
    run = mbdg_repro.fit(colored, "mbda", "-90%", transformation=torch.sqrt, profile="smoke")
    assert torch.equal(run.transformation().sample(digits), digits.sqrt())
    with pytest.raises(InputError, match="code is not stored"):
        mbdg_repro.open_run(run.path).transformation()
    with pytest.raises(InputError, match="no G"):
        train(small(colored, "erm"), colored).transformation()


def test_strength_is_refused_where_it_would_do_nothing(folder):
    data = mbdg_repro.load(folder)
    with pytest.raises(InputError, match=r"learned.*strength"):
        small(data, "mbdg", strength=2)
    with pytest.raises(InputError, match="'strength'"):
        small(data, "erm", strength=2)
    specs = [
        mbdg_repro.plan(data, "mbdg", "day", profile="scratch", settings={"transformation": name})
        for name in ("colour", "learned")
    ]
    assert [spec.strength for spec in specs] == [2, 1]


def test_the_zoom_scales_about_the_centre():
    square = torch.zeros(1, 3, 60, 60)
    square[..., 20:40, 20:40] = 1
    G = make_transformation("zoom")
    areas = [G(square, torch.tensor([zoom])).mean().item() * 9 for zoom in (-1.0, 0.0, 1.0)]
    assert areas == pytest.approx([1.3**2, 1, 1.3**-2], rel=0.05)
