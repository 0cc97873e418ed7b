"""One registry of G, and chains of them."""

import numpy as np
import pytest
import torch
from helpers import small, train
from scipy.ndimage import gaussian_filter

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.registry import links_of, make_transformation

IMAGES = torch.rand(4, 3, 50, 50, generator=torch.Generator().manual_seed(0))


def test_the_blur_is_scipys_gaussian():
    G = make_transformation("blur", strength=2)
    expected = gaussian_filter(IMAGES.numpy(), (0, 0, 1.5, 1.5))
    found = G(IMAGES, torch.full((4,), 0.75))
    np.testing.assert_allclose(found[..., 7:-7, 7:-7], expected[..., 7:-7, 7:-7], atol=1e-4)
    torch.testing.assert_close(G(IMAGES, torch.zeros(4)), IMAGES)


def test_a_chain_applies_its_links_in_order_and_shares_out_its_strength():
    chain = make_transformation("b+c+blur+zoom", strength=0.5)
    codes = chain.draw_codes(4)
    expected = make_transformation("b+c", 0.5)(IMAGES, codes[:, 0].long())
    expected = make_transformation("blur", 0.5)(expected, codes[:, 1])
    expected = make_transformation("zoom")(expected, codes[:, 2])
    torch.testing.assert_close(chain(IMAGES, codes), expected)
    assert list(links_of("zoom+b+c")) == ["zoom", "b+c"]


def test_each_learned_link_has_a_run_that_never_saw_the_target(folder):
    data = mbdg_repro.load(folder)
    spec = small(data, "mbdg", transformation="colour+blur+learned")
    assert [run.algorithm for run in spec.prerequisites] == ["colour", "munit"]
    assert spec.generator == small(data, "mbdg", transformation="colour").generator
    G = mbdg_repro.open_run(train(spec, data).path).transformation()
    assert G.seen == ("day", "dusk") and G.sample(IMAGES).shape == IMAGES.shape


def test_a_plug_ins_g_chains_and_enters_the_name(folder, tmp_path, plugins):
    keys = set()
    for factor in (0.5, 0.25):
        source = "import mbdg_repro\n@mbdg_repro.register_transformation('dim')\n"
        (tmp_path / "g.py").write_text(source + f"def dim(images): return {factor} * images")
        mbdg_repro.load_plugin(tmp_path / "g.py")
        run = mbdg_repro.fit(folder, "mbda", transformation="hue+dim", profile="smoke")
        keys.add(run.record.spec.key)
        with seeded("test"):
            shades = run.transformation().sample(IMAGES).mean(dim=1)
        torch.testing.assert_close(shades, factor * IMAGES.mean(dim=1))
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transformation": "colour+blurr"}, "Did you mean 'blur'"),
        ({"transformation": "zoom+zoom"}, "has zoom twice"),
        ({"transformation": "blur+"}, "Unknown transformation ''"),
        ({"transformation": "hue+zoom", "strength": 2}, "has no strength"),
        ({"transformation": "blur+known"}, "only for colored-mnist and rotated-mnist"),
        ({"transformation": "colour+zoom", "constraint": "per-domain"}, "to a given domain"),
    ],
)
def test_a_chain_that_cannot_serve_is_refused(folder, settings, message):
    with pytest.raises(InputError, match=message):
        small(mbdg_repro.load(folder), "mbdg", **settings)
