"""A notebook's parameters, and whose results it shows."""

import logging
from types import SimpleNamespace

import pytest
from image_sets import save
from IPython.core.interactiveshell import InteractiveShell
from PIL import Image

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.notebook import Study
from mbdg_repro.notebook.parameters import declared_parameters, find_notebooks


@pytest.fixture
def shell(plugins):
    """A notebook's kernel."""
    yield InteractiveShell.instance()
    InteractiveShell.clear_instance()


def study_of(name, **given):
    (path,) = find_notebooks([name])
    return Study(path.stem, **declared_parameters(path) | given)


def test_a_study_leaves_the_readers_warnings_on(shell, folder, caplog):
    study_of("00")
    save(Image.open(folder / "day/cat/0.png"), folder / "night/cat/copy.bmp")
    with caplog.at_level(logging.WARNING):
        mbdg_repro.fit(folder, "erm", "night", profile="smoke", progress=False)
    assert "left out of the scores" in caplog.text


@pytest.mark.parametrize(("given", "meant"), [(1, "01"), (0, "00"), (1.5, "1.50"), ("01", "01")])
def test_a_number_from_papermill_finds_the_domain_that_was_typed(given, meant):
    data = SimpleNamespace(name="sites", domains=("00", "01", "1.50", "02", "2"))
    assert study_of("08", held_out=given).domain(data, given) == meant
    with pytest.raises(InputError, match=r"02 or 2.*-r"):
        study_of("08", held_out=2).domain(data, 2)


def test_a_generators_setting_reaches_every_algorithm_that_learns_one():
    study = study_of("06", settings="generator.steps=3")
    data = study.load()
    assert [study.plan(data, name, "0").generator.steps for name in ("mbdg", "ddg-released")] == [
        3,
        3,
    ]
    assert study.plan(data, "erm", "0").changed == {}


def test_a_setting_that_no_run_takes_is_refused_before_training(home):
    study = study_of("00", settings="alpha=0.5")
    data = study.load()
    with pytest.raises(InputError, match="alpha"):
        study.train([study.plan(data, "erm", "-90%")], data)
    assert not list(home.glob("runs/*"))


def test_only_the_cell_of_parameters_is_read_for_them(shell):
    cell = "options = dict(\n    profile='smoke',\n    device='cpu',\n    progress=False,\n)"
    shell.run_cell(cell, store_history=True).raise_error()
    assert study_of("00").changed == {}


@pytest.mark.parametrize(("notebook", "usual"), [("00", "-90%"), ("08", "ink")])
def test_an_empty_held_out_domain_is_the_notebooks_own(notebook, usual):
    study = study_of(notebook, held_out="", dataset="")
    assert study.domain(study.load(), "") == usual and not study.changed


def test_any_edited_run_is_the_readers_own():
    """Notebook 03 records runs with this margin, so only the run's name shows the edit."""
    study = study_of("03")
    data = study.load()
    usual, edited = (study.plan(data, "mbdg", "-90%", **own) for own in ({}, {"margin": 0.0002}))
    assert study.is_only_a_check(study.train([usual], data))
    assert not study.is_only_a_check(study.train([edited], data))
