"""A constraint that fails says so."""

import pytest
import torch
from image_sets import write_folder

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


def test_compare_reports_it_without_validation_images(folder, tmp_path, plugins):
    source = "import mbdg_repro, torch\n@mbdg_repro.register_transformation('noise')\n"
    (tmp_path / "g.py").write_text(source + "def noise(images): return torch.rand_like(images)")
    mbdg_repro.load_plugin(tmp_path / "g.py")
    settings = {"steps": 50, "pixels": 8, "learning_rate": 0.01, "transformation": "noise"}
    options = {"profiles": "smoke", "workers": 1, "hold_out": "day", "settings": settings}
    result = mbdg_repro.compare(folder, "mbda", **options)
    result.report(tmp_path / "r.html")
    for text in (
        str(result.summary()["warnings"]),
        repr(result),
        (tmp_path / "r.html").read_text(),
    ):
        assert "G may destroy the class: balanced training accuracy" in text


def test_the_known_g_is_never_blamed(few):
    settings = {"steps": 50, "learning_rate": 1e-9, "transformation": "known"}
    run = mbdg_repro.fit(few["rotated"], "mbda", "0", profile="smoke", settings=settings)
    assert run.record.validation_accuracy < 0.2 and not run.warnings


def test_an_unmet_margin_is_reported_with_what_to_try(folder, caplog):
    fit(folder, torch.rand_like, multiplier=0, dual_step=1e-4)
    assert "margin is unmet" in caplog.text and "still rising. Try dual_step=auto" in caplog.text


def test_a_g_that_changes_nothing_is_only_slack_and_a_fixed_weight_has_no_margin(folder):
    (warning,) = fit(folder, lambda images: images.flip(3)).warnings
    assert "slack" in warning and "or a G that changes more" in warning
    assert not fit(folder, lambda images: images.flip(3), dual_step=0).warnings
    assert "unmet" not in str(fit(folder, torch.rand_like, multiplier=0, dual_step=0).warnings)


def test_an_automatic_step_needs_a_margin(folder):
    with pytest.raises(InputError, match="margin"):
        fit(folder, "cj", dual_step="auto", margin=0)


def test_an_empty_validation_split_names_its_domain(tmp_path, home, caplog):
    mbdg_repro.fit(write_folder(tmp_path / "few", count=2), "erm", "night", profile="smoke")
    assert "validation split of day, dusk is empty" in caplog.text
    with pytest.raises(InputError, match="validation images of day, dusk"):
        mbdg_repro.table(home)
    assert "lacks validation images of night" in mbdg_repro.table(home, "oracle")[0].notes[-1]
