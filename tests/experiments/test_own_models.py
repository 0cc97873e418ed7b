"""fit, evaluate, predict and export, with the user's own backbone and G."""

import json

import pytest
import torch
from helpers import python
from image_sets import write_folder
from torch import nn
from torchvision.transforms import v2

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.core.transformations.function import OwnTransformation


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh())


def fit(folder, algorithm="mbdg", **options):
    settings = {"steps": 40, "learning_rate": 0.05, "augmentation": "none"}
    settings |= options.pop("settings", {})
    data = mbdg_repro.load(folder)
    return mbdg_repro.fit(
        data, algorithm, "night", profile="smoke", settings=settings, progress=False, **options
    )


def flip(images):
    return images.flip(-1)


def test_own_backbone_and_g_learn_and_leave_the_module_alone(folder):
    module = network()
    run = fit(folder, backbone=module, transformation=flip)
    assert torch.equal(module[0].weight, network()[0].weight)
    assert module.training
    assert run.evaluate(mbdg_repro.load(folder)).iloc[:, :4].to_numpy().tolist() == [
        ["day", "validation", 2, 1.0],
        ["dusk", "validation", 2, 1.0],
        ["night", "held out", 8, 1.0],
    ]
    assert run.predict(folder / "night")["label"].tolist() == ["cat"] * 5 + ["dog"] * 5


def test_new_data_is_scored_whole_with_classes_matched_by_name(folder, tmp_path):
    write_folder(folder, classes=["ant"], count=1)
    for path in folder.glob("*/ant/0.png"):
        path.write_bytes((folder / "day/dog/0.png").read_bytes())
    run = fit(folder, "erm", backbone=network())
    scores = run.evaluate(write_folder(tmp_path / "new", "abcd", count=4) / "d")
    assert scores.iloc[:, :4].to_numpy().tolist() == [["all", "all", 8, 1.0]]


def test_the_key_follows_the_weights_and_the_function(folder):
    def key(seed, strength):
        options = {"backbone": network(seed), "transformation": lambda x: strength * x}
        return fit(folder, settings={"steps": 1}, **options).record.spec.key

    assert key(0, 0.5) == key(0, 0.5)
    assert len({key(0, 0.5), key(1, 0.5), key(0, 0.6)}) == 3


def test_a_run_with_an_own_backbone_reopens_with_its_module(folder):
    run = fit(folder, "ddg-aug", backbone=network(), settings={"steps": 2, "pretrained": True})
    with pytest.raises(InputError, match="your own backbone"):
        mbdg_repro.open_run(run.path).predict(folder)
    reopened = mbdg_repro.open_run(run.path, backbone=network(seed=9))
    assert reopened.predict(folder).equals(run.predict(folder))
    edited = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    with pytest.raises(InputError, match="other features"):
        mbdg_repro.open_run(run.path, backbone=edited).predict(folder)


def test_a_torchvision_transform_draws_for_each_image():
    copies = torch.rand(1, 3, 8, 8).expand(5, -1, -1, -1)
    assert len(OwnTransformation(v2.ColorJitter(0.5)).sample(copies).unique(dim=0)) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": nn.Linear(5, 2)}, "fails on images of shape"),
        ({"backbone": nn.Flatten(0)}, r"must return \(2, F\)"),
        ({"backbone": nn.Linear}, "nn.Module instance"),
        ({"transformation": lambda x: x[:, :1]}, "that shape"),
        ({"transformation": lambda x: 2 * x}, r"stay in \[0, 1\]"),
        ({"algorithm": "erm", "transformation": flip}, "Unknown setting of erm"),
    ],
)
def test_an_unfit_module_or_function_is_refused_before_training(folder, home, options, message):
    with pytest.raises(InputError, match=message):
        fit(folder, **options)
    assert not home.exists()


WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["mbdg_repro"] = sys.modules["timm"] = None
import torch
files = {"about.json": ""}
classifier = torch.export.load(sys.argv[1], extra_files=files).module()
images = torch.load(sys.argv[2])
logits = torch.cat([classifier(images[:1]), classifier(images[1:])])
print(json.dumps([json.loads(files["about.json"])["classes"], logits.tolist()]))
"""


def test_an_export_runs_in_plain_pytorch_at_any_batch_size(folder, tmp_path):
    settings = {"steps": 2, "learning_rate": 1e-3, "backbone_weights": "random"}
    run, images = (
        fit(folder, "erm", backbone="test_resnet", settings=settings),
        torch.rand(6, 3, 24, 24),
    )
    run.export(tmp_path / "pets.pt2")
    torch.save(images, tmp_path / "images.pt")
    child = python("-c", WITHOUT_THE_PACKAGE, tmp_path / "pets.pt2", tmp_path / "images.pt")
    assert child.returncode == 0, child.stderr
    classes, logits = json.loads(child.stdout)
    assert classes == ["cat", "dog"]
    torch.testing.assert_close(torch.tensor(logits), run.model().predict(images))
