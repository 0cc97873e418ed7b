"""The docs' code runs, their commands exist, and their links lead somewhere."""

import re
import shlex
from unittest.mock import Mock

import pytest
import torch
import typer
from helpers import ROOT
from image_sets import write_folder

import mbdg_repro
from mbdg_repro import cli
from mbdg_repro.profiles import PROFILES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.fixture
def run_page(tmp_path, monkeypatch, plugins):
    """In a folder of photos, with the laptop profile shrunk to the smoke one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PROFILES, "laptop", PROFILES["smoke"])
    write_folder(tmp_path / "photos")
    write_folder(tmp_path / "new-photos", count=1)

    def run(name, **given):
        for block in blocks(ROOT / name, "python"):
            exec(block, given)
        return given

    return run


def test_every_page_with_python_is_run_below():
    with_python = {page.name for page in PAGES if blocks(page, "python")}
    assert with_python == {"README.md", "api.md", "extending.md", "shipping.md"}


def test_the_readme_and_the_api_page(run_page):
    model = torch.nn.Linear(4, 2)
    readme = run_page(
        "README.md",
        model=model,
        G=lambda x: -9 * x,
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
        loader=[(torch.eye(4), torch.tensor([0, 1, 0, 1]))] * 3,
    )
    assert readme["constraint"].multiplier != 1

    pixels = readme["run"].record.spec.pixels
    api = run_page(
        "docs/api.md",
        mbdg_repro=mbdg_repro,
        torch=torch,
        data=readme["data"],
        my_module=torch.nn.Conv2d(3, 4, 3),
        my_function=lambda images: 1 - images,
        writer=(writer := Mock()),
    )
    assert api["run"].record.spec.backbone.startswith("own:")
    assert writer.add_scalar.call_args.args[::2] == ("target/night", 10)

    readme["run"].export("classifier.onnx")
    shipped = run_page("docs/shipping.md", images=(images := torch.rand(5, 3, pixels, pixels)))
    assert shipped["about"]["classes"] == ["cat", "dog"]
    torch.testing.assert_close(shipped["logits"], readme["run"].model().predict(images))


def test_the_page_on_extending(run_page, home):
    assert run_page("docs/extending.md")["run"].record.spec.transformation == "gamma"
    trained = {folder.name.rsplit("-", 1)[0] for folder in (home / "runs").iterdir()}
    assert trained == {"logit-decay", "logit-pairing", "munit", "mbdg"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_resolve(page):
    commands = typer.main.get_command(cli.app).commands
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        program, first, *arguments = shlex.split(line, comments=True)
        if program == "mbdg-repro":
            commands[first].make_context(first, arguments)
        else:
            assert first in targets if program == "make" else (ROOT / first).is_file()

    for link, _, anchor in re.findall(r"\]\(([^)#:]*)(#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
