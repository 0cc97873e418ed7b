"""Ordinary files, requests and machines that once gave a wrong result."""

import json
import logging
import os
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from image_sets import picture, save, write_folder
from IPython.core.interactiveshell import InteractiveShell
from PIL import Image

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.experiments import system
from mbdg_repro.notebook import Study
from mbdg_repro.notebook.kernels import OwnKernel
from mbdg_repro.notebook.parameters import declared_parameters, find_notebooks

CELL = """
import functools, mbdg_repro
class Mine(mbdg_repro.Algorithm, name="mine"):
    def loss(self, batch): return {"loss": self.classifier(batch.images).square().mean()}
    %s
"""


@pytest.fixture
def shell(plugins):
    """A notebook's kernel."""
    yield InteractiveShell.instance()
    InteractiveShell.clear_instance()


def study_of(name, **given):
    (path,) = find_notebooks([name])
    return Study(path.stem, **declared_parameters(path) | given)


@pytest.mark.parametrize(
    "member",
    [
        "@staticmethod\n    def weight(): return N",
        "@classmethod\n    def weight(cls): return N",
        "@property\n    def weight(self): return N",
        "@functools.cached_property\n    def weight(self): return N",
        "@staticmethod\n    @functools.cache\n    def weight(): return N",
        "weight = N",
        "weight = {'a', 'b', N}",
        "class Inner:\n        def weight(self): return N",
    ],
)
def test_any_edited_member_of_a_notebooks_class_renames_its_run(shell, colored, member):
    names = []
    for value in "121":
        shell.run_cell(CELL % member.replace("N", value), store_history=True).raise_error()
        names.append(mbdg_repro.plan(colored, "mine", "-90%", profile="smoke").key)
    assert names[0] == names[2] != names[1]


def test_a_run_that_was_named_by_its_methods_alone_still_opens(shell, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mbdg_repro.experiments.plugins._other_members_of", lambda _: "")
        shell.run_cell(CELL % "weight = 1", store_history=True)
        earlier = mbdg_repro.fit(folder, "mine", profile="smoke")
    shell.run_cell(CELL % "weight = 1", store_history=True)
    assert len(earlier.predict(folder)) == 30


def test_a_subclass_adds_to_its_bases_search(colored, plugins):
    class Mine(mbdg_repro.MBDG, name="mine"):
        class Hyperparameters(mbdg_repro.MBDG.Hyperparameters):
            rho: float = 1.0

        search = {"rho": {"choices": [7.0]}, "dual_step": False}  # noqa: RUF012

    def drawn(algorithm, draw):
        spec = mbdg_repro.plan(colored, algorithm, "-90%", profile="paper", settings={"draw": draw})
        return spec.hyperparameters

    usual = drawn("mbdg", 0)
    assert drawn("mbdg", 1)["margin"] != usual["margin"]
    assert drawn("mine", 1) == drawn("mbdg", 1) | {"rho": 7.0, "dual_step": usual["dual_step"]}


@pytest.mark.parametrize(
    ("option", "name"), [("--set", "steps"), ("--map-class", "cat"), ("--slurm", "time")]
)
def test_a_name_that_is_given_two_values_is_refused(folder, cli, option, name):
    sweep = ["sweep", folder, "--algorithm=erm", "--selection=oracle", "--dry-run"]
    code, _, error = cli(*sweep, option, f"{name}=1", option, f"{name}=2")
    assert code == 2 and f"gives {name} twice" in error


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


@pytest.mark.parametrize("below", ["dog", "site/dog", "test/dog"])
def test_one_class_is_scored_and_not_trained_on(folder, tmp_path, below):
    run = mbdg_repro.fit(folder, "erm", profile="smoke")
    for number in range(4):
        save(picture(number, 220), tmp_path / "new" / below / f"{number}.png")
    hits = run.predict(tmp_path / "new")["label"] == "dog"
    scores = run.evaluate(tmp_path / "new")
    assert (scores["images"].item(), scores["accuracy"].item()) == (4, hits.mean())
    with pytest.raises(InputError, match=r"only the class 'dog'|all marked val or test"):
        mbdg_repro.fit(tmp_path / "new", "erm", profile="smoke")


def test_new_images_may_have_a_white_of_their_own(folder, tmp_path):
    run = mbdg_repro.fit(folder, "erm", profile="smoke")
    grey = picture(0, 200).convert("L")
    deep = save(Image.fromarray(np.asarray(grey).astype(np.uint16) * 16), tmp_path / "deep.png")
    expected = run.predict(save(grey, tmp_path / "grey.png"))["probability"]
    assert run.predict(deep, white=16 * 255)["probability"].equals(expected)
    with pytest.raises(InputError, match="white"):
        run.predict(deep, white=0)


@pytest.mark.parametrize("name", ["_unlabeled", "00 Unlabelled", "unlabeled (2)", "new_unlabeled"])
def test_marks_and_numbers_make_no_class_of_unlabelled_images(folder, name):
    save(picture(99), folder / "day" / name / "0.png")
    data = mbdg_repro.load(folder)
    assert (data.classes, list(data.skipped)) == (("cat", "dog"), [f"day/{name}/0.png"])


@pytest.mark.parametrize("images", ["", "images", "data/kfold"])
@pytest.mark.parametrize("suffix", [".png", ""])
def test_a_list_finds_the_images_beside_its_folder(tmp_path, images, suffix):
    root = write_folder(tmp_path / "set" / images)
    rows = [(file.relative_to(root), file.parent.name) for file in root.glob("*/*/*.png")]
    lines = [f"{path.with_suffix(suffix)},{label},{path.parts[0]}" for path, label in rows]
    file = tmp_path / "set/splits/all.csv"
    expected = mbdg_repro.load(root).fingerprint
    file.parent.mkdir()
    file.write_text("\n".join(["path,label,domain", *lines]))
    assert mbdg_repro.load(file).fingerprint == expected
    write_folder(tmp_path / "set/masks")
    with pytest.raises(InputError, match="may start from"):
        mbdg_repro.load(file)


def test_a_forks_results_are_named_as_such(tmp_path, cli, caplog):
    arguments = {"dataset": "PACS", "algorithm": "ERM", "test_envs": [[0], [1]], "trial_seed": 0}
    line = {"args": arguments, "step": 0, "env0_in": 0.5, "env0_out": 0.5}
    (tmp_path / "results.jsonl").write_text(json.dumps(line))
    assert cli("table", tmp_path)[0] == 2
    assert "not in DomainBed's form" in caplog.text and "Error" not in caplog.text


@pytest.mark.skipif(os.name != "posix", reason="needs Unix sockets")
def test_a_kernels_sockets_fit_under_a_long_temporary_folder(tmp_path, monkeypatch):
    (scratch := tmp_path / ("long" * 25)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert len(f"{OwnKernel().ip}-5") <= 103


@pytest.mark.parametrize(
    ("groups", "limits", "workers"),
    [
        ("0::/", {"memory.max": "max"}, 16),
        ("0::/", {"memory.max": 5 * 2**30}, 2),
        ("0::/job/step", {"job/memory.max": 6 * 2**30, "job/step/memory.max": "max"}, 3),
        ("5:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 8 * 2**30}, 4),
    ],
)
def test_workers_fit_a_containers_limits(tmp_path, monkeypatch, groups, limits, workers):
    for name, limit in {"own": groups, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sysconf", lambda _: 2**19, raising=False)
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    assert system.capacity() == workers


def test_an_onnx_file_needs_no_later_runtime_than_its_operators(folder, tmp_path):
    onnx = pytest.importorskip("onnx")
    mbdg_repro.fit(folder, "erm", profile="smoke").export(tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    assert (model.ir_version, model.opset_import[0].version) == (8, 18)
    onnx.checker.check_model(model)
