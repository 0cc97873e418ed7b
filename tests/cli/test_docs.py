"""The docs' code runs, their commands exist, and their links lead somewhere."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import nbformat
import pytest
import torch
import typer
from helpers import ROOT
from image_sets import picture, save, write_folder
from PIL import Image

import mbdg_repro
from mbdg_repro.cli import app
from mbdg_repro.experiments.profiles import PROFILES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BESIDE = [
    ROOT / name
    for name in ("CHANGELOG.md", "CONTRIBUTING.md", "figures/README.md", "benchmarks/README.md")
]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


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


def own_loop():
    featurizer = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, 4), torch.nn.Flatten())
    head = torch.nn.Linear(256, 2)
    loader = [(torch.rand(4, 3, 32, 32), torch.tensor([0, 1, 0, 1]))] * 2
    model = torch.nn.Sequential(featurizer, head)
    return {"featurizer": featurizer, "head": head, "model": model, "loader": loader}


def test_the_page_on_the_library(run_page, monkeypatch):
    learn = mbdg_repro.learn_transformation
    monkeypatch.setattr(
        mbdg_repro, "learn_transformation", lambda loader, steps, seen: learn(loader, 2, seen=seen)
    )
    page = run_page("docs/library.md", **own_loop())
    assert page["objective"].terms["multiplier"] != 1
    assert page["G"].seen == ("north", "south")
    assert page["swaps"].shape == page["restyled"].shape == page["images"].shape


def test_the_recipes(monkeypatch, tmp_path):
    """DomainBed and Lightning are no dependencies, so stand-ins make their calls."""

    class ERM(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = own_loop()["model"]
            self.optimizer = torch.optim.Adam(self.parameters())

    learn = mbdg_repro.learn_transformation
    monkeypatch.setattr(
        mbdg_repro, "learn_transformation", lambda x, **given: learn(x, 1, attempts=1, **given)
    )
    monkeypatch.setitem(sys.modules, "lightning", Mock(LightningModule=torch.nn.Module))
    loader = own_loop()["loader"]
    in_domainbed, in_its_script, in_lightning, in_processes = blocks(
        ROOT / "docs/recipes.md", "python"
    )
    page = {"ERM": ERM, "torch": torch, "train_loaders": [loader, loader], "n_steps": 2}
    page |= {"args": Mock(algorithm="MBDG", seed=0), "dataset": Mock(input_shape=(3, 32, 32))}
    exec(in_domainbed, page)
    page["algorithm"] = page["MBDG"]()
    exec(in_its_script, page)
    assert page["algorithm"].update(loader)["multiplier"] != 1

    exec(in_lightning, page)
    module = page["Invariant"](mbdg_repro.MBDGObjective(own_loop()["model"], lambda x: 1 - x))
    module.log_dict = Mock()
    module.training_step(loader[0], 0).backward()
    module.on_before_optimizer_step(module.configure_optimizers())
    assert module.log_dict.call_args.args[0]["multiplier"] != 1

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meet", rank=0, world_size=1)
    before = module.objective.terms["multiplier"]
    try:
        exec(in_processes, {"torch": torch, "objective": module.objective, "loader": loader})
    finally:
        torch.distributed.destroy_process_group()
    assert module.objective.terms["multiplier"] != before


def test_every_page_with_python_is_run_below():
    source = Path(__file__).read_text("utf-8")
    for page in PAGES:
        assert not blocks(page, "python") or f'"{page.relative_to(ROOT).as_posix()}"' in source


def test_the_readme_and_the_api_page(run_page):
    readme = run_page("README.md", **own_loop())
    assert readme["objective"].terms["multiplier"] != 1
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


def test_the_page_on_extending(run_page):
    page = run_page("docs/extending.md")
    assert page["run"].record.spec.transformation == "gamma"
    assert page["steady"].model().constraint.multiplier > 1
    usual = mbdg_repro.fit(page["data"], "mbdg", "-90%", profile="smoke")
    assert page["worst"].record.curves["distance"][0] > usual.record.curves["distance"][0]


@pytest.mark.parametrize("profile", ["laptop", "paper"])
@pytest.mark.parametrize("method", [mbdg_repro.MBDG, mbdg_repro.DDG])
def test_a_subclass_keeps_its_methods_settings_and_search(colored, plugins, method, profile):
    class Mine(method, name="mine"):
        pass

    ours, theirs = (
        mbdg_repro.plan(colored, name, "-90%", profile=profile, settings={"draw": 1})
        for name in (method.name, "mine")
    )
    aside = {"algorithm", "code", "plugins"}
    assert theirs.model_dump(exclude=aside) == ours.model_dump(exclude=aside)


def test_the_page_on_notebooks(run_page):
    page = run_page("docs/notebooks.md")
    assert {record.spec.profile for record in page["trained"]} == {"smoke"}
    assert page["results"].is_recorded and page["scores"]["step"].max() > 1000


@pytest.mark.parametrize(
    "name", ["../README.md", "data.md", "real-images.md", "shipping.md", "extending.md"]
)
def test_commands_run_as_written_at_the_smoke_size(name, run_page, tmp_path, monkeypatch, cli):
    for profile in ("foundation", "finetune", "scratch"):
        monkeypatch.setitem(PROFILES, profile, PROFILES["smoke"])
    (tmp_path / "slides").mkdir()
    for number, domain in enumerate(sorted((tmp_path / "photos").iterdir())):
        shutil.copytree(domain, tmp_path / "slides" / f"lab-{4 - number}")
    algorithm, *_, g_and_backbone = blocks(ROOT / "docs/extending.md", "python")
    definitions = [algorithm.split("data = ")[0], g_and_backbone.split("settings = ")[0]]
    (tmp_path / "mine.py").write_text("".join(definitions), encoding="utf-8")
    write_folder(tmp_path / "labelled", ["new"], count=7)
    for number in range(3):
        save(picture(number), tmp_path / f"new-site/{number}.png")
    run = mbdg_repro.fit("photos", "erm", "night")
    run.export("classifier.onnx")
    for line in "".join(blocks(ROOT / "docs" / name, "sh")).splitlines():
        if line.startswith("mbdg-repro") and "download" not in line:
            line = line.replace("RUN", run.path.name).replace("$MBDG_HOME", str(run.path.parent))
            code, _, errors = cli(*shlex.split(line, True)[1:])
            assert code == 0, (line, errors)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    commands = typer.main.get_command(app).commands
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        program, first, *arguments = shlex.split(line, comments=True)
        if program == "mbdg-repro":
            commands[first].make_context(first, arguments)
        else:
            assert first in targets if program == "make" else (ROOT / first).is_file()


@pytest.mark.parametrize("page", [*PAGES, *BESIDE, *NOTEBOOKS], ids=lambda p: p.name)
def test_a_link_leads_to_its_section_in_jupyterlab_and_on_github(page):
    """JupyterLab needs the heading's own case, and GitHub drops any punctuation."""
    for link, _, anchor in re.findall(r'\]\(([^)#: ]*)(#([^)]*))?(?:\)| ")', prose_of(page)):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            # GitHub follows no link into a notebook, so its headings may hold a full stop.
            letters = r"\w .-" if target.suffix == ".ipynb" else r"\w -"
            headings = re.findall(rf"^#+ ([{letters}]+)$", prose_of(target), re.M)
            assert anchor in [heading.replace(" ", "-") for heading in headings]


def prose_of(page):
    text = page.read_text("utf-8")
    if page.suffix != ".ipynb":
        return text
    return "\n".join(c.source for c in nbformat.reads(text, 4).cells if c.cell_type != "code")


@pytest.mark.parametrize("page", NOTEBOOKS, ids=lambda page: page.name)
def test_a_link_that_names_a_theorem_or_a_table_has_a_section(page):
    named = r"(?:Theorem|Proposition|Lemma|Remark|Table|Figure|Appendix)s? [\dA-Z]"
    assert not re.findall(rf"\[[^\]]*{named}[^\]]*\]\([^)#]*ipynb\)", prose_of(page))
    assert not re.findall(rf"^\| {named}.*ipynb\)", prose_of(page), re.M)


@pytest.mark.parametrize("page", NOTEBOOKS, ids=lambda page: page.name)
def test_an_opening_figure_keeps_labels_of_ten_pixels(page):
    """Ticks have 9.35 points, files 150 dots an inch, and a window of 1280 pixels shows 900."""
    for file, most in re.findall(r'<img src="(.*?)".*max-height: (\d+)px', prose_of(page)):
        width, height = Image.open(page.parent / file).size
        assert 9.35 * 150 / 72 * min(int(most) / height, 900 / width) >= 10
