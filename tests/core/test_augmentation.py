"""Batched operations give torchvision's images, and batched draws have its distributions."""

import math

import pytest
import torch
import torchvision.transforms.v2.functional as TF
from scipy.stats import binomtest, chisquare, ks_2samp
from torchvision.transforms import InterpolationMode, v2

from mbdg_repro.core import operations as op
from mbdg_repro.core.augmentation import Draws, augmix, augmix_steps, domainbed_augmentation
from mbdg_repro.core.seeding import seeded

HEIGHT, WIDTH = 20, 28
BILINEAR = InterpolationMode.BILINEAR
JITTERS = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)


def noise(count, channels=3):
    draws = torch.Generator().manual_seed(0)
    return torch.randint(20, 240, (count, channels, HEIGHT, WIDTH), generator=draws) / 255


def test_domainbeds_augmentation_equals_torchvision_on_each_image():
    images = noise(60)
    images[0], images[1], images[2, 1] = 0, 1, images[2, 0]
    with seeded("test"):
        draws = Draws.of(len(images), HEIGHT, WIDTH)
    result = domainbed_augmentation(images, draws)
    for row, image in enumerate(images):
        image = TF.resized_crop(image, *draws.boxes[row].int().tolist(), [HEIGHT, WIDTH])
        image = TF.horizontal_flip(image) if draws.flips[row] else image
        for position in draws.orders[row]:
            image = JITTERS[position](image, draws.strengths[row, position].item())
        image = TF.rgb_to_grayscale(image, 3) if draws.greys[row] else image
        torch.testing.assert_close(result[row], image, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(224, 224), (60, 100), (20, 200)])
def test_the_draws_have_torchvisions_distributions(size):
    count, image = 1500, torch.empty(3, *size)
    crop, jitter = v2.RandomResizedCrop(size, (0.7, 1)), v2.ColorJitter(0.3, 0.3, 0.3, 0.3)
    with seeded("test"):
        draws = Draws.of(count, *size)
        theirs = [crop.make_params([image]) | jitter.make_params([image]) for _ in range(count)]
    factors = [f"{name}_factor" for name in ("brightness", "contrast", "saturation", "hue")]
    ours = torch.cat([draws.boxes, draws.strengths], dim=1).T
    for name, values in zip(["top", "left", "height", "width", *factors], ours, strict=True):
        assert ks_2samp(values, [each[name] for each in theirs], method="asymp").pvalue > 1e-3, name
    orders = draws.orders.unique(dim=0, return_counts=True)[1]
    assert len(orders) == 24 and chisquare(orders).pvalue > 1e-3
    for drawn, share in [(draws.flips, 0.5), (draws.greys, 0.1)]:
        assert binomtest(int(drawn.sum()), count, share).pvalue > 1e-3


@pytest.mark.parametrize("channels", [1, 3])
def test_augmix_has_each_of_torchvisions_operations_at_each_level(channels):
    theirs, image, expected = v2.AugMix(severity=4), noise(1, channels), []
    for level, sign in ((level, sign) for level in range(4) for sign in (1, -1)):
        for name, (levels, signed) in theirs._AUGMENTATION_SPACE.items():
            sizes = levels(theirs._PARAMETER_MAX, HEIGHT, WIDTH)
            size = 0.0 if sizes is None else float(sizes[level]) * (sign if signed else 1)
            apply = theirs._apply_image_or_video_transform
            expected.append(apply(image, name, size, BILINEAR, theirs._fill))
    steps = augmix_steps(4, HEIGHT, WIDTH)
    result = op.carry_out(image.repeat(len(steps), 1, 1, 1), steps)
    torch.testing.assert_close(result, torch.cat(expected), atol=2e-4, rtol=0)


def test_augmix_changes_an_image_as_much_as_torchvisions():
    image = TF.gaussian_blur(noise(1), [5, 5])
    with seeded("test"):
        ours = augmix(image.repeat(500, 1, 1, 1))
        theirs = torch.cat([v2.AugMix()(image) for _ in range(500)])
    for measure in (lambda x: x - image, lambda x: (x - image).abs()):
        assert ks_2samp(*(measure(x).mean(dim=(1, 2, 3)) for x in (ours, theirs))).pvalue > 0.01


def affine(image, angle=0.0, translate=(0, 0), shear=(0.0, 0.0)):
    """Padded with grey, by moving grey to zero and back."""
    return TF.affine(image - 0.5, angle, [*translate], 1.0, [*shear], BILINEAR) + 0.5


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (op.turn(25, WIDTH / HEIGHT, 0.5), lambda x: affine(x, 25)),
        (op.shear(0.2, 0, WIDTH / HEIGHT, 0.5), lambda x: affine(x, shear=(11.30993, 0))),
        (op.shear(0, -1, WIDTH / HEIGHT, 0.5), lambda x: affine(x, shear=(0, -45))),
        (op.shift(0.25, -0.1, 0.5), lambda x: affine(x, translate=(7, -2))),
        ((op.cut_out, 3, 5, 4, 0.5), lambda x: TF.erase(x, 3, 5, 4, 4, torch.tensor(0.5))),
        ((op.solarize, 0), TF.invert),
        ((op.NOTHING, math.nan), lambda x: x),
    ],
)
def test_the_operations_of_a_fixed_g_equal_torchvisions(step, expected):
    images = noise(2)
    result = op.carry_out(images.clone(), op.plan_of([(op.NOTHING,), step]))
    torch.testing.assert_close(result[1], expected(images[1]), atol=1e-4, rtol=0)
    assert torch.equal(result[0], images[0])
