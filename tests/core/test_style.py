"""The style G keeps shapes, and changes the rest."""

import pytest
import torch

from mbdg_repro.core.transformations.style import MANNERS, Style, inked, outlined

SIDE = 96


def square_at(left):
    image = torch.tensor([0.9, 0.8, 0.5]).view(1, 3, 1, 1).repeat(1, 1, SIDE, SIDE)
    image[:, :, 30:60, left : left + 30] = torch.tensor([0.1, 0.2, 0.4]).view(3, 1, 1)
    return image


@pytest.mark.parametrize("code", range(2 * len(MANNERS)))
def test_a_shape_stays_where_it_was(code):
    image = square_at(20)
    styled = Style()(image, torch.tensor([code]))
    edges = styled.diff(dim=3).abs().sum(dim=1)[0, 45]
    assert not torch.allclose(styled, image, atol=0.02)
    assert abs(edges[:35].argmax() - 19.5) < 5 and abs(35 + edges[35:].argmax() - 49.5) < 5


@pytest.mark.parametrize("manner", [inked, outlined])
def test_two_manners_draw_dark_lines_on_white_without_colour(manner):
    styled = Style()(square_at(20), torch.tensor([MANNERS.index(manner)]))
    assert styled.std(dim=1).max() < 1e-6
    assert styled[0, 0, 45, 15:26].min() < 0.5 < styled[0, 0, 45, 35] and styled.median() > 0.85


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_an_image_is_styled_by_its_own_code_alone(channels):
    images = torch.rand(10, channels, 24, 24)
    images[0] = 0
    codes = torch.arange(10)
    together = Style()(images, codes)
    alone = torch.cat([Style()(images[n : n + 1], codes[n : n + 1]) for n in range(10)])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    assert together.shape == images.shape and 0 <= together.min() <= together.max() <= 1
