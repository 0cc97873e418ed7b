"""A constraint that fails says so."""

import pytest
import torch

import mbdg_repro
from mbdg_repro import InputError


def fit(folder, transformation, **settings):
    settings = {"steps": 60, "learning_rate": 0.01, "augmentation": "none"} | settings
    options = {"profile": "smoke", "settings": settings, "progress": False}
    return mbdg_repro.fit(
        mbdg_repro.load(folder), "mbdg", "day", transformation=transformation, **options
    )


@pytest.mark.parametrize("dual_step", [0.05, "auto"])
def test_a_g_that_destroys_the_class_is_reported(folder, caplog, dual_step):
    run = fit(folder, torch.rand_like, dual_step=dual_step)
    assert "G may destroy the class" in caplog.text
    assert run.warnings and all(text in caplog.text for text in run.warnings)


def test_an_unmet_margin_is_reported_with_what_to_try(folder, caplog):
    fit(folder, torch.rand_like, multiplier=0, dual_step=1e-4)
    assert "margin is unmet" in caplog.text and "still rising. Try dual_step=auto" in caplog.text


def test_a_harmless_g_and_a_fixed_weight_are_not(folder, caplog):
    assert not fit(folder, lambda images: images.flip(3)).warnings
    assert not caplog.text
    assert "unmet" not in str(fit(folder, torch.rand_like, multiplier=0, dual_step=0).warnings)


def test_an_automatic_step_needs_a_margin(folder):
    with pytest.raises(InputError, match="Set a margin above 0"):
        fit(folder, "cj", dual_step="auto", margin=0)
