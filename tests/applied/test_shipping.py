"""From a finished run to a model in use: its scores, its chosen checkpoint and its export."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, interrupt, small, train
from image_sets import picture, save, write_folder
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.applied.shipping.metrics import scores_of
from mbdg_repro.experiments.store.folder import RunFolder
from mbdg_repro.experiments.store.record import Balanced, Evaluation
from mbdg_repro.experiments.tables.selection import chosen_step

UNSTEADY = {"steps": 12, "evaluate_every": 2, "learning_rate": 0.05}
STORED = {"stored_features": True, "augmentation": "none"}


@pytest.fixture
def noise(tmp_path):
    """Classes of uneven sizes that cannot be learned."""
    for d, domain in enumerate("abc"):
        for c, (name, count) in enumerate({"x": 20, "y": 12, "z": 8}.items()):
            for n in range(count):
                save(
                    picture([d, c, n], 40 + n * 37 % 170),
                    tmp_path / f"noise/{domain}/{name}/{n}.png",
                )
    return tmp_path / "noise"


def test_scores_agree_with_scikit_learn_and_scipy(folder, noise):
    run = mbdg_repro.fit(noise, "erm", profile="smoke", settings=UNSTEADY)
    other = write_folder(folder.with_name("other"), ["new"], "xyz", 7)
    (row,) = run.evaluate(other).itertuples()
    answers = run.predict(other)
    pair = [path.split("/")[-2] for path in answers["path"]], answers["label"]
    assert [[*each.values()] for each in row.confusion.values()] == confusion_matrix(*pair).tolist()
    assert row.balanced_accuracy == pytest.approx(balanced_accuracy_score(*pair))
    wilson = binomtest(round(21 * row.accuracy), 21).proportion_ci(method="wilson")
    assert (row.accuracy_low, row.accuracy_high) == pytest.approx(wilson)
    assert list(run.evaluate(other))[:4] == ["domain", "part", "images", "accuracy"]


def test_the_balanced_interval_covers_the_truth_95_times_in_100():
    sizes, recalls, draws = (
        np.array([150, 20, 12]),
        np.array([0.9, 0.3, 0.6]),
        np.random.default_rng(0),
    )
    covered = []
    for hits in draws.binomial(sizes, recalls, (2000, 3)):
        found = scores_of(np.diag(hits) + np.roll(np.diag(sizes - hits), 1, axis=1), "abc")
        covered.append(found["balanced_low"] <= recalls.mean() <= found["balanced_high"])
    assert 0.93 < np.mean(covered) < 0.98


@pytest.mark.parametrize("settings", [{}, STORED])
def test_train_and_evaluate_agree_under_bfloat16(noise, settings):
    data = mbdg_repro.load(noise)
    spec = small(data, "erm", precision="bfloat16", **settings)
    with pytest.MonkeyPatch.context() as patch:
        types = set()
        plain = torch.nn.Conv2d.forward

        def spy(layer, images):
            out = plain(layer, images)
            types.add((layer.training, out.dtype))
            return out

        patch.setattr(torch.nn.Conv2d, "forward", spy)
        run = train(spec, data)
        if settings:
            types.clear()
        scores = run.evaluate(data).set_index("domain")["accuracy"]
    assert types == (set() if settings else {(True, torch.bfloat16), (False, torch.float32)})
    last = run.record.evaluations[-1]
    assert scores.to_dict() == last.validation | last.target


def test_training_images_are_known_by_their_pixels_in_other_data(noise):
    run = mbdg_repro.fit(noise, "erm", "c", profile="smoke")
    save(picture(99), noise / "a/x/new.png")
    Image.open(noise / "b/x/0.png").save(noise / "b/x/renamed.bmp")
    (noise / "b/x/0.png").unlink()
    expected = [["a", "unseen", 9], ["b", "unseen", 8], ["c", "all", 40]]
    assert run.evaluate(noise)[["domain", "part", "images"]].to_numpy().tolist() == expected


def test_an_older_run_warns_until_it_has_a_list_of_its_images(noise, caplog):
    run = mbdg_repro.fit(noise, "erm", "c", profile="smoke")
    RunFolder(run.path).images_file.unlink()
    other = shutil.copytree(noise / "a", noise.with_name("part"))
    assert run.evaluate(other)["images"].item() == 40 and "no list of its training" in caplog.text
    assert mbdg_repro.fit(noise, "erm", "c", profile="smoke").evaluate(other)["images"].item() == 8


@pytest.mark.parametrize("score_target", ["always", "selected"])
def test_the_chosen_checkpoint_is_that_of_a_run_stopped_there(noise, home, score_target):
    data, rule = mbdg_repro.load(noise), "training-domain"
    spec = small(data, "erm", score_target=score_target, **UNSTEADY)
    interrupt(spec, data, at=9)
    run = train(spec, data)
    (table,) = mbdg_repro.table(home, rule)
    cell = table.numbers.set_index("domain").loc["c"]
    assert cell["runs"] == f"{spec.key}@{run.step(rule)}" and run.step(rule) < run.step() == 12
    assert 100 * run.evaluate(data, selection=rule)["accuracy"][2] == pytest.approx(cell["mean"])
    stopped = train(small(data, "erm", **UNSTEADY | {"steps": run.step(rule)}), data)
    chosen = run.model(selection=rule).state_dict()
    torch.testing.assert_close(chosen, stopped.model().state_dict(), rtol=0, atol=0)
    assert run.predict(noise, selection=rule).equals(stopped.predict(noise))

    next(run.path.glob("weights-*.pt")).write_bytes(b"damaged")
    with pytest.raises(InputError, match="missing or damaged"):
        run.model(selection=rule)
    with pytest.raises(InputError, match=r"picks no step.*validate_under"):
        run.model(selection="transformed-validation")


def test_leave_one_domain_out_picks_the_tables_step(noise):
    rule, settings = "leave-one-domain-out", UNSTEADY | {"keep_every_checkpoint": True}
    size = {"profile": "smoke", "draws": 1, "trials": 1, "workers": 1}
    result = mbdg_repro.sweep(noise, "erm", rule, hold_out="c", settings=settings, **size)
    key, step = result.table.numbers["runs"].item().split("@")
    run = mbdg_repro.open_run(key)
    assert run.step(rule) == int(step) and list(run.record.kept) == [2, 4, 6, 8, 10]
    score = 100 * run.evaluate(noise, selection=rule)["accuracy"][2]
    assert score == pytest.approx(result.table.numbers["mean"].item())


@pytest.mark.parametrize(("metric", "step"), [("accuracy", 1), ("balanced_accuracy", 2)])
def test_a_setting_chooses_the_metric_that_selects(folder, metric, step):
    evaluations = [
        Evaluation(
            step=n, validation={"day": a}, target={}, balanced=Balanced(validation={"day": b})
        )
        for n, a, b in [(1, 0.9, 0.5), (2, 0.8, 0.7)]
    ]
    spec = small(mbdg_repro.load(folder), "erm", select_by=metric)
    assert chosen_step(spec, ["day", "night"], evaluations, "training-domain") == step


@pytest.mark.parametrize(("share", "seen"), [(0, 10), (0.5, 5)])
def test_the_validation_share_reaches_the_classifier_and_its_generator(folder, share, seen):
    data = mbdg_repro.load(folder)
    run = train(small(data, "mbdg", transformation="colour", validation_share=share), data)
    generator = mbdg_repro.open_run(run.record.spec.generator.key)
    assert run.record.seen == generator.record.seen == {"day": seen, "dusk": seen}


@pytest.mark.parametrize(
    "settings", [{"backbone": "resnet10t", "backbone_weights": "random"}, STORED]
)
def test_onnx_runtime_gives_the_librarys_answers(noise, tmp_path, cli, settings):
    data, file = mbdg_repro.load(noise), tmp_path / "c.onnx"
    run = train(small(data, "erm", **settings), data)
    assert cli("export", run.path, file)[0] == 0 and str(ROOT).encode() not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    expected = run.predict(noise / "c", probabilities=True)
    size = (about["pixels"],) * 2
    images = [Image.open(path).resize(size, Image.Resampling.BILINEAR) for path in expected["path"]]
    batch = np.stack(images).transpose(0, 3, 1, 2).astype("float32") / 255
    (found,) = session.run(["probabilities"], {"images": batch})
    assert [about["classes"][i] for i in found.argmax(axis=1)] == list(expected["label"])
    np.testing.assert_allclose(found, expected[[f"probability:{c}" for c in "xyz"]], atol=1e-4)
    assert session.run(None, {"images": batch[:1]})[0].shape == (1, 3)


def test_a_callback_meets_each_logged_step_once_even_after_a_resume(folder):
    data = mbdg_repro.load(folder)
    interrupt(small(data, "erm"), data, at=3)
    for _ in ("resumed", "reused"):
        seen = []
        options = {"profile": "smoke", "settings": {"steps": 6, "batch_size": 4}}
        run = mbdg_repro.fit(
            data, "erm", "night", callback=lambda *a, s=seen: s.append(a), **options
        )
        assert [step for step, _ in seen] == [1, 2, 3, 4, 5, 6]
        assert [values["loss"] for _, values in seen] == run.record.curves["loss"]
        assert seen[-1][1]["target/night"] == run.record.target_accuracy


def test_an_onnx_file_needs_no_later_runtime_than_its_operators(folder, tmp_path):
    onnx = pytest.importorskip("onnx")
    mbdg_repro.fit(folder, "erm", profile="smoke").export(tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    assert (model.ir_version, model.opset_import[0].version) == (8, 18)
    onnx.checker.check_model(model)
