from random import Random

import numpy as np
import pytest
import torch
from helpers import small, train
from PIL import ImageEnhance
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from mbdg_repro import InputError
from mbdg_repro.core.augmentation import domainbed_augmentation
from mbdg_repro.core.operations import STAINS, carry_out, plan_of, stains
from mbdg_repro.core.transformations.registry import fixed_transformations, make_transformation

DRAWS = {name: g.sample for name, g in fixed_transformations().items()} | {
    "domainbed": domainbed_augmentation
}
IMAGE = torch.randint(30, 220, (1, 3, 24, 24), generator=torch.Generator().manual_seed(0)) / 255


@pytest.mark.parametrize("name", DRAWS)
def test_each_image_gets_its_own_draw(name):
    changed = DRAWS[name](IMAGE.repeat(40, 1, 4, 4))
    assert len(changed.unique(dim=0)) > 30


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("name", DRAWS)
def test_blank_images_stay_in_range(name, channels):
    images = torch.tensor([0.0, 1.0]).repeat(30).view(-1, 1, 1, 1).expand(-1, channels, 8, 8)
    changed = DRAWS[name](images)
    assert changed.shape == images.shape
    assert ((changed >= 0) & (changed <= 1)).all()


def test_cj_is_pillows_colour_enhancement():
    factor = 1 + Random(5).uniform(-0.9, 0.9)
    expected = pil_to_tensor(ImageEnhance.Color(to_pil_image(IMAGE[0])).enhance(factor)) / 255
    np.testing.assert_allclose(
        make_transformation("cj")(IMAGE, torch.tensor([5]))[0], expected, atol=2.5 / 255
    )


def test_colour_operations_move_nothing_and_geometric_ones_add_no_colour():
    image = torch.full((60, 3, 16, 16), 0.3)
    image[:, 0, :, :8] = 0.6
    codes = torch.arange(60)
    coloured = make_transformation("ra-color")(image, codes)
    # Sharpening leaves the border and changes the pixels at the edge.
    assert coloured[:, :, :, :6].std(dim=(2, 3)).max() < 1e-2
    moved = make_transformation("ra-geom")(image, codes)
    torch.testing.assert_close(moved[:, 1], moved[:, 2])


def test_stain_jitter_follows_beer_and_lambert():
    # Twice the haematoxylin squares the light that a pixel of it lets through. Eosin is untouched.
    pixels = (-0.5 * STAINS[:2]).exp().T[None, :, None, :]
    changed = carry_out(pixels.clone(), plan_of([(stains, 2, 1, 1)]))
    torch.testing.assert_close(changed, pixels ** torch.tensor([2, 1]))


def test_a_fixed_g_needs_no_generator_and_cannot_aim_at_a_domain(colored):
    record = train(small(colored, "mbdg", transformation="ra"), colored).record
    assert record.spec.generator is None
    assert max(record.curves["distance"]) > 0
    with pytest.raises(InputError, match="Use constraint=pooled"):
        small(colored, "mbdg", transformation="ra", constraint="per-domain")
