"""One's own algorithm, G and backbone, from a file outside the package."""

import json
import os

import pytest
from helpers import small, train
from warm import python

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.experiments.plugins import CODE

PLUGIN = """
from torch import nn
from torch.nn.functional import cross_entropy

from mbdg_repro import ModelBased, register_backbone, register_transformation
from my_constants import WEIGHT


class Pairing(ModelBased, name="pairing", title="Pairing"):
    def terms(self, labels, clean, transformed):
        distance = (clean - transformed).square().mean()
        return {"loss": cross_entropy(clean, labels) + WEIGHT * distance}


@register_transformation("dim")
def dim(images):
    return 0.5 * images


@register_backbone("one-layer")
def one_layer():
    return nn.Conv2d(3, 5, 3)
"""
OWN = {"transformation": "dim", "backbone": "one-layer"}
FLAGS = ["--profile=smoke", "--algorithm=pairing", *(f"--set={k}={v}" for k, v in OWN.items())]


@pytest.fixture
def file(tmp_path, plugins):
    (folder := tmp_path / "my code").mkdir()
    (folder / "my_constants.py").write_text("WEIGHT = 1.0")
    (folder / "mine.py").write_text(PLUGIN)
    return folder / "mine.py"


def test_a_two_worker_sweep_trains_what_train_does(file, folder, cli, new_home):
    sweep = ["sweep", folder, "--selection=oracle", "--draws=1", "--trials=1", "--workers=2"]
    code, table, _ = cli(*sweep, "--plugin", file, *FLAGS)
    assert code == 0 and "Pairing (dim G)" in table
    arguments = ["train", folder, "--hold-out=night", "--plugin", file, *FLAGS, "--json"]
    swept = mbdg_repro.list_runs().set_index("held_out")["run"]["night"]
    weights = mbdg_repro.open_run(swept).record.weights_sha256
    new_home()
    alone = json.loads(cli(*arguments)[1])
    assert (alone["run"], alone["weights_sha256"]) == (swept, weights)
    assert mbdg_repro.open_run(swept).model().classifier.head.in_features == 5


@pytest.mark.parametrize(
    ("name", "old", "new"), [("mine.py", "0.5", "0.1"), ("my_constants.py", "1.0", "9.0")]
)
def test_an_edit_gives_a_new_run_and_a_row_of_its_own(file, folder, home, name, old, new):
    data = mbdg_repro.load(folder)
    mbdg_repro.load_plugin(file)
    before = train(small(data, "pairing", **OWN), data)
    edited, times = file.with_name(name), file.with_name(name).stat()
    edited.write_text(edited.read_text().replace(old, new))
    os.utime(edited, ns=(times.st_atime_ns, times.st_mtime_ns))
    mbdg_repro.load_plugin(file)
    after = train(small(data, "pairing", **OWN), data)
    assert after.record.weights_sha256 != before.record.weights_sha256
    assert mbdg_repro.table(home, "oracle")[0].numbers["label"].nunique() == 2


def test_a_name_holds_when_the_file_moves_and_other_runs_keep_theirs(file, folder):
    data = mbdg_repro.load(folder)
    plain = small(data, "erm").key
    mbdg_repro.load_plugin(file)
    key = small(data, "pairing", **OWN).key
    mbdg_repro.load_plugin(file.parent.rename(file.parent.with_name("moved")) / file.name)
    assert (small(data, "pairing", **OWN).key, small(data, "erm").key) == (key, plain)


def test_code_that_was_edited_after_planning_is_not_trained(file, folder):
    data = mbdg_repro.load(folder)
    mbdg_repro.load_plugin(file)
    spec = small(data, "pairing", **OWN)
    file.write_text(PLUGIN.replace("0.5", "0.1"))
    CODE.clear()  # As in a worker.
    with pytest.raises(InputError, match=r"edited after \S+ was planned"):
        train(spec, data)


@pytest.mark.parametrize("name", ["mine.py", "my_constants.py"])
def test_a_finished_run_refuses_code_that_was_edited(file, folder, tmp_path, cli, name):
    mbdg_repro.load_plugin(file)
    run = mbdg_repro.fit(folder, "erm", profile="smoke", backbone="one-layer").path
    source = file.with_name(name).read_text()
    file.with_name(name).write_text(source + "\nEDITED = True")
    uses = [("predict", run, folder), ("audit", run, folder), ("export", run, tmp_path / "m.pt2")]
    for arguments in uses:
        code, _, error = cli(*arguments, "--plugin", file)
        assert code == 2 and "backbone one-layer was edited" in error
    file.with_name(name).write_text(source)
    assert cli(*uses[0], "--plugin", file)[0] == 0


def test_a_plug_in_cannot_stand_in_for_the_packages_own_algorithm(folder, tmp_path, plugins):
    run = mbdg_repro.fit(folder, "erm", profile="smoke")
    source = "from mbdg_repro import Algorithm\nclass Other(Algorithm, name='erm'): pass"
    (tmp_path / "other.py").write_text(source)
    mbdg_repro.load_plugin(tmp_path / "other.py")
    with pytest.raises(InputError, match="replaces the algorithm erm"):
        run.predict(folder)


def test_opening_a_run_needs_its_plug_in_to_be_named(file, folder):
    data = mbdg_repro.load(folder)
    mbdg_repro.load_plugin(file)
    predict = [
        "-m",
        "mbdg_repro",
        "predict",
        train(small(data, "pairing", **OWN), data).path,
        folder,
    ]
    refused = python(*predict)
    assert refused.returncode == 2 and "--plugin" in refused.stderr and str(file) in refused.stderr
    assert python(*predict, "--plugin", file).stdout.count("\n") == 31


def test_a_faulty_plug_in_is_named_with_its_line(file, folder, cli):
    file.write_text("\n1 / 0")
    for plugin, cause in [
        (file, "line 2. ZeroDivisionError"),
        ("no.py", "no plug-in"),
        ("no", "'no'"),
    ]:
        code, _, error = cli("train", folder, "--algorithm=erm", "--plugin", plugin)
        assert code == 2 and cause in error
