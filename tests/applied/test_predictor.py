"""predict, evaluate, audit and an exported file all answer alike."""

import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, python
from image_sets import picture, save, write_folder
from PIL import Image

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.applied.shipping import export

LEARNS = {"steps": 30, "augmentation": "none", "learning_rate": 0.01}
WHITE = 16383


def deepened(folder):
    for file in folder.rglob("*.png"):
        grey = np.asarray(Image.open(file).convert("L"))
        save(Image.fromarray((grey * (WHITE / 255)).astype("uint16")), file)
    return folder


def test_every_use_remembers_white(folder, tmp_path, new_home):
    data = mbdg_repro.load(deepened(folder), white=WHITE)
    run = mbdg_repro.fit(data, "erm", "night", profile="smoke", settings=LEARNS)
    assert run.evaluate(folder).equals(run.evaluate(data))
    run.export(tmp_path / "m.pt2")
    told = mbdg_repro.audit(run, data, "b+c")
    assert told.summary()["accuracy"] == 1
    for model in (run, tmp_path / "m.pt2"):
        np.testing.assert_allclose(
            mbdg_repro.audit(model, folder, "b+c").numbers["distance"],
            told.numbers["distance"],
            1e-3,
        )
    new_home()
    alone = mbdg_repro.audit(tmp_path / "m.pt2", folder, "b+c").summary()
    assert alone["accuracy"] == 1 and "training images are unknown" in alone["warnings"][0]


FOLLOW = """
import sys
sys.modules["torch"] = sys.modules["mbdg_repro"] = None
{recipe}
print(json.dumps([answer(path)[1].tolist() for path in sys.argv[1:]]))
"""


def test_the_exported_recipe_gives_predicts_answers(folder, tmp_path):
    run = mbdg_repro.fit(mbdg_repro.load(folder, white=WHITE), "erm", profile="smoke")
    run.export(tmp_path / "classifier.onnx")
    ramp = np.linspace(0, 1, 20 * 30).reshape(20, 30)
    colours = Image.fromarray((255 * np.dstack([ramp, ramp**3, 1 - ramp])).astype("uint8"))
    clear, turned = colours.convert("RGBA"), Image.Exif()
    clear.putalpha(colours.getchannel("B"))
    turned[0x0112] = 6
    files = [
        save(colours, tmp_path / "rgb.png"),
        save(colours.convert("L"), tmp_path / "grey.png"),
        save(clear, tmp_path / "transparent.png"),
        save(colours.quantize(4), tmp_path / "palette.png", transparency=0),
        save(Image.fromarray((WHITE * ramp**2).astype("uint16")), tmp_path / "deep.png"),
        save(colours, tmp_path / "turned.jpg", exif=turned),
        save(colours.convert("L"), tmp_path / "turned.tif", exif=turned),
    ]
    recipe = re.search(r"```python\n(.*?)```", (ROOT / "docs/shipping.md").read_text(), re.S)[1]
    child = python("-c", FOLLOW.format(recipe=recipe), *files, cwd=tmp_path)
    assert child.returncode == 0, child.stderr
    expected = run.predict(files, probabilities=True).iloc[:, 3:].to_numpy()
    np.testing.assert_allclose(json.loads(child.stdout), expected, atol=1e-5)
    assert np.diff(np.sort(expected[:, 0])).min() > 1e-4, "the files must get different answers"

    about = onnxruntime.InferenceSession(tmp_path / "classifier.onnx").get_modelmeta()
    for step in ("EXIF", str(WHITE), "white background", "24 x 24"):
        assert step in about.custom_metadata_map["preprocessing"]


def test_predict_gives_a_model_that_reads_its_batch_no_batch_of_classmates(folder, tmp_path):
    run = mbdg_repro.fit(folder, "arm", profile="smoke", settings={"batch_size": 8})
    new, brightness = write_folder(tmp_path / "new", ["site"], count=32), []

    def note(module, inputs):
        if inputs[0].shape[1:] == (3, 24, 24):
            brightness.append((len(inputs[0]), inputs[0].mean().item()))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        run.predict(new)
    assert {size for size, _ in brightness} == {8}
    assert all(0.15 < mean < 0.85 for _, mean in brightness)


def test_audit_measures_unseen_images_and_shows_up_a_model_with_one_answer(folder, cli):
    run = mbdg_repro.fit(folder, "erm", "night", profile="smoke", settings=LEARNS)
    assert mbdg_repro.audit(run, folder, "hue").numbers["images"].tolist() == [2, 2, 8]
    assert "accuracy before G (%)" in cli("audit", run.path, folder, "--transformation=hue")[1]

    def always_cat(images):
        return torch.tensor([1.0, 0.0]).expand(len(images), 2)

    found = mbdg_repro.audit(always_cat, folder, "hue", pixels=8).summary()
    assert found["accuracy"] == 0.5 and "one answer, cat," in found["verdict"]


def test_audit_gives_no_accuracy_on_training_images(folder):
    run = mbdg_repro.fit(folder, "erm", profile="smoke", settings=LEARNS | {"validation_share": 0})
    found = mbdg_repro.audit(run, folder, "hue").summary()
    assert found["accuracy"] is None and "trained on all of these" in found["warnings"][0]


@pytest.mark.parametrize("name", ["m.pt2", "m.onnx", "m.onnx.data"])
def test_a_damaged_export_is_refused(folder, tmp_path, monkeypatch, name):
    run, file = mbdg_repro.fit(folder, "erm", profile="smoke"), tmp_path / name
    model = tmp_path / name.removesuffix(".data")
    if name.endswith(".data"):
        monkeypatch.setattr(export, "MOST_ONNX_BYTES", 0)
    run.export(model)
    images = torch.rand(3, 3, 24, 24)
    found = export.open_exported(model)[0].logits(images)
    torch.testing.assert_close(found, run.model().predict(images), atol=1e-4, rtol=0)

    weights = run.weights()["classifier.featurizer.6.weight"].numpy().tobytes()
    assert weights in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(weights, bytes(len(weights))))
    with pytest.raises(InputError, match="damaged"):
        mbdg_repro.audit(model, folder, "hue")


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda path: (path / "weights.pt").write_text("")])
def test_training_again_rebuilds_the_backbone_and_the_generator(folder, harm):
    settings = {"stored_features": True, "augmentation": "none", "transformation": "colour"}
    run = mbdg_repro.fit(folder, "mbdg", profile="smoke", settings=settings)
    spec, answers = run.record.spec, run.predict(folder)
    for needed, use in [(spec.needs["backbone"], run.model), (spec.generator, run.transformation)]:
        harm(run.path.parent / needed.key)
        with pytest.raises(InputError, match=r"[Tt]rain the run again"):
            use()
        mbdg_repro.fit(folder, "mbdg", profile="smoke", settings=settings)
        use()
    assert run.predict(folder).equals(answers)


def test_a_backbone_that_was_rebuilt_with_other_weights_is_refused(folder, monkeypatch):
    settings = {"stored_features": True, "augmentation": "none"}
    run = mbdg_repro.fit(folder, "erm", profile="smoke", settings=settings)
    shutil.rmtree(run.path.parent / run.record.spec.needs["backbone"].key)
    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", torch.nn.init.kaiming_normal_)
    mbdg_repro.fit(folder, "erm", profile="smoke", settings=settings)
    with pytest.raises(InputError, match="other weights"):
        run.predict(folder)


def test_new_images_may_have_a_white_of_their_own(folder, tmp_path):
    run = mbdg_repro.fit(folder, "erm", profile="smoke")
    grey = picture(0, 200).convert("L")
    deep = save(Image.fromarray(np.asarray(grey).astype(np.uint16) * 16), tmp_path / "deep.png")
    expected = run.predict(save(grey, tmp_path / "grey.png"))["probability"]
    assert run.predict(deep, white=16 * 255)["probability"].equals(expected)
    with pytest.raises(InputError, match="white"):
        run.predict(deep, white=0)


def test_predict_gives_no_answer_on_an_image_that_it_would_read_as_black(folder, tmp_path):
    run = mbdg_repro.fit(folder, "erm", profile="smoke")
    twelve_bits = np.random.default_rng(0).integers(0, 4096, (24, 24), dtype=np.uint16)
    Image.fromarray(twelve_bits).save(tmp_path / "scan.png")
    with pytest.raises(InputError, match=r"scan\.png.*--white"):
        run.predict([folder / "day", tmp_path / "scan.png"])
    assert len(run.predict(tmp_path / "scan.png", white=4095)) == 1
