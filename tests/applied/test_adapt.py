"""Ensembles, thresholds, `adapt`, `evaluate`, and the audit of a folder without labels."""

import json
import shlex
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from image_sets import picture, save, write_csv, write_folder
from PIL import Image
from scipy.special import expit, logit

import mbdg_repro
from mbdg_repro import InputError, RunError
from mbdg_repro.applied.shipping.centring import Anchors, centre
from mbdg_repro.applied.shipping.combined import (
    ENSEMBLE,
    THRESHOLDED,
    CombinedRun,
    combined_spec,
    heads_of,
    unsaved,
)
from mbdg_repro.applied.shipping.combined import save as save_run
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.experiments.plugins import CODE

SHADES = {"dark": 60, "light": 120}
LEARNS = {"steps": 40, "learning_rate": 0.01, "augmentation": "none"}
QUICK = {"profiles": "smoke", "workers": 1, "progress": False}


def write_site(root, offset=0, count=15, classes=SHADES, flat=False):
    """A class is a shade of grey, and a site makes every image brighter by `offset`."""
    for name in classes:
        for n in range(count):
            image = picture([offset, SHADES[name], n], SHADES[name] + offset)
            save(image, root / (f"{name}-{n}.png" if flat else f"{name}/{n}.png"))
    return root


@pytest.fixture
def sites(tmp_path):
    for offset in (0, 4, 8):
        write_site(tmp_path / f"sites/site-{offset}", offset)
    return tmp_path / "sites"


@pytest.fixture
def run(sites):
    """Its features are linear in the shade, so a brighter site moves them all alike."""
    backbone = torch.nn.Conv2d(3, 4, 1)
    settings = LEARNS | {"steps": 150, "learning_rate": 0.1}
    return mbdg_repro.fit(sites, "erm", backbone=backbone, profile="smoke", settings=settings)


def balanced(run, data):
    return run.evaluate(data)["balanced_accuracy"].mean()


def test_centring_undoes_a_shift_and_leaves_the_old_run_alone(run, tmp_path):
    labelled = write_site(tmp_path / "new", 70)
    files = {file: file.read_bytes() for file in run.path.iterdir()}
    adapted = run.adapt(write_site(tmp_path / "flat", 70, flat=True))
    assert balanced(run, labelled) == 0.5 and balanced(adapted, labelled) == 1
    assert files == {file: file.read_bytes() for file in run.path.iterdir()}
    assert "nothing can say how accurate" in adapted.record.adaptation["verdict"]
    assert adapted.adapt(tmp_path / "flat").path == adapted.path


@pytest.mark.parametrize(
    ("sample", "reason"),
    [({"count": 5}, "needs 20 different"), ({"count": 50, "classes": ["dark"]}, "one class")],
)
def test_a_bad_sample_changes_nothing_and_says_why(run, tmp_path, sample, reason):
    folder = write_site(tmp_path / "flat", 2, flat=True, **sample)
    for file in list(folder.iterdir()):  # Copies add nothing.
        for n in range(3):
            shutil.copy(file, folder / f"{n}-{file.name}")
    adapted = run.adapt(folder)
    assert reason in adapted.record.adaptation["verdict"]
    before, after = (each.predict(folder)["probability"] for each in (run, adapted))
    np.testing.assert_allclose(before, after, atol=1e-5)


def test_centring_holds_under_an_uneven_mix_of_classes():
    labels = torch.tensor([0] * 550 + [1] * 300 + [2] * 150)
    source = torch.arange(3).repeat(300)
    anchors = Anchors.of(5 * F.one_hot(source) + torch.randn(900, 3), source)
    shift = torch.tensor([-3.0, 3, 0])
    logits = 5 * F.one_hot(labels) + torch.randn(1000, 3) + shift
    (found,) = centre([logits], [anchors], torch.ones(1)).shifts
    assert (found + shift).norm() < shift.norm() / 3


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(("gap", "noise"), [(6, 1), (6, 2), (4, 1), (9, 1.5), (1.5, 1)])
@pytest.mark.parametrize("rare", [1, 7, 20])
def test_centring_does_no_harm_where_one_class_in_twenty_is_rare(classes, gap, noise, rare):
    """At the site, the classes may be nearer, farther or more spread than they were in training."""
    source = torch.arange(classes).repeat(100)
    anchors = Anchors.of(
        min(gap, 6) * F.one_hot(source) + torch.randn(len(source), classes), source
    )

    def at_the_site(labels):
        return gap * F.one_hot(labels, classes) + noise * torch.randn(len(labels), classes)

    sample = at_the_site(torch.tensor([0] * 19 * rare + [1] * rare))
    (shift,) = centre([sample], [anchors], torch.ones(1)).shifts
    logits = at_the_site(source)
    before, after = (
        ((logits + each).argmax(dim=1) == source).double().mean() for each in (0, shift)
    )
    assert after >= before - 0.02


def test_labels_mend_what_centring_cannot_and_are_never_scored(run, tmp_path):
    site = write_site(tmp_path / "new", 2)
    (site / "dark").rename(site / "swap")
    (site / "light").rename(site / "dark")
    (site / "swap").rename(site / "light")
    for name in SHADES:
        for n in range(5):
            (tmp_path / "few" / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(site / name / f"{n}.png", tmp_path / "few" / name)
    adapted = run.adapt(site, tmp_path / "few")
    (row,) = adapted.evaluate(site).itertuples()
    assert (row.images, row.left_out, row.accuracy) == (20, 10, 1)
    checked = adapted.record.adaptation["cross_validation"]
    assert (checked["before"], checked["balanced_accuracy"]) == (0, 1) and checked["low"] < 0.8


def test_shuffled_labels_are_refused_or_change_nothing(run, tmp_path):
    site = write_site(tmp_path / "new", 2, count=30)
    files = sorted(site.glob("*/*"))
    for number, file in enumerate(files):
        for folder in ["many", "few"] if number % 30 < 4 else ["many"]:
            save(Image.open(file), tmp_path / folder / list(SHADES)[number % 2] / f"{number}.png")
    with pytest.raises(InputError, match="labels are mixed up"):
        run.adapt(site, tmp_path / "many")
    adapted = run.adapt(site, tmp_path / "few")
    found = adapted.record.adaptation
    assert (found["refitted"], found["cross_validation"], balanced(adapted, site)) == (
        False,
        None,
        1,
    )


def test_a_refit_needs_new_images_of_every_class(run, sites, tmp_path):
    trained = mbdg_repro.fit(
        sites, "erm", profile="smoke", settings=LEARNS | {"validation_share": 0}
    )
    with pytest.raises(InputError, match="trained on all the labelled images"):
        trained.adapt(sites, sites / "site-0")
    mixed = shutil.copytree(sites / "site-0", tmp_path / "mixed")
    for name in SHADES:
        for n in range(8):
            save(picture([9, SHADES[name], n], SHADES[name]), mixed / f"{name}/new-{n}.png")
    found = trained.adapt(sites, mixed).record.adaptation
    assert found["cross_validation"]["images"] == 16 and "leaves out: 30" in found["verdict"]
    with pytest.raises(InputError, match="light"):
        run.adapt(sites, write_site(tmp_path / "dark", 1, classes=["dark"]))


def test_adapt_refuses_what_it_cannot_use(run, sites, tmp_path):
    with pytest.raises(InputError, match="no folder"):
        run.adapt(tmp_path / "nowhere")
    with pytest.raises(InputError, match="also has cat"):
        run.adapt(sites, write_folder(tmp_path / "pets"))
    with pytest.raises(InputError, match="linear head"):
        mbdg_repro.fit(sites, "mtl", profile="smoke").adapt(sites)


@pytest.fixture
def ensemble(sites):
    """Of two sizes, one on stored features, both cropped, and with a threshold."""
    stored = {"stored_features": True, "pixels": 32}
    members = [
        mbdg_repro.fit(sites, "erm", profile="smoke", settings=LEARNS | {"crop": 0.5} | settings)
        for settings in (stored, {"pixels": 16})
    ]
    specs = [member.record.spec for member in members]
    spec = combined_spec(ENSEMBLE, specs, [0.7, 0.3], {"positive": "dark", "threshold": 0.9})
    heads = heads_of(spec, members)
    return mbdg_repro.open_run(save_run(unsaved(spec, members, heads), heads))


def test_an_ensemble_is_its_members_weighted_mean_under_its_threshold(ensemble):
    images = torch.linspace(0.2, 0.5, 200).view(-1, 1, 1, 1) + torch.rand(200, 3, 32, 32) / 8
    large, small = (member.model() for member in ensemble.members)
    shrunk = F.interpolate(images, 16, mode="bilinear", antialias=True)
    mean = 0.7 * large.predict(images).softmax(dim=1) + 0.3 * small.predict(shrunk).softmax(dim=1)
    predictor = ensemble.predictor()
    logits = predictor.logits(images)
    torch.testing.assert_close(predictor.probabilities(logits), mean, atol=1e-4, rtol=0)
    assert ((logits.argmax(dim=1) == 0) == (mean[:, 0] > 0.9)).all()
    assert ((mean[:, 0] > 0.5) & (mean[:, 0] < 0.9)).any()
    with pytest.raises(InputError, match="is needed by"):
        mbdg_repro.remove_runs(ensemble.members[1].path)


def test_an_adapted_ensembles_file_gives_the_answers_of_predict(ensemble, tmp_path, cli):
    for n in range(40):
        save(picture(n, 50 + 2 * n), tmp_path / f"flat/{n}.png")
    few = write_site(tmp_path / "few", 9, count=5)
    printed = cli("adapt", ensemble.path.name, tmp_path / "flat", "--labelled", few, "--json")[1]
    name = json.loads(printed)["run"]
    answers = json.loads(cli("predict", name, tmp_path / "flat", "--json")[1])
    assert cli("export", name, tmp_path / "model.onnx")[0] == 0

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    value = mbdg_repro.open_run(name).predictor().threshold.value
    assert (about["threshold"], about["crop"]) == ({"positive": "dark", "value": value}, 0.5)
    assert {answer["label"] for answer in answers} == set(SHADES)
    for answer in answers:
        image = Image.open(answer["path"]).resize((32, 32), Image.Resampling.BILINEAR)
        batch = np.asarray(image, "float32").transpose(2, 0, 1)[None] / 255
        logits, probabilities = session.run(None, {"images": batch})
        assert about["classes"][logits.argmax()] == answer["label"]
        assert probabilities[0, logits.argmax()] == pytest.approx(answer["probability"], abs=1e-4)


def test_a_refit_keeps_the_thresholds_meaning_and_adapting_again_restores_it(run, tmp_path):
    """The threshold lies far out among the logits, beyond where a refit's smaller ones reach."""
    site = write_site(tmp_path / "new", 2)
    odds = logit(run.predict(site / "light", probabilities=True)["probability:dark"])
    threshold = {"positive": "dark", "threshold": float(expit(0.9 * odds.max())), "named": True}
    spec = combined_spec(THRESHOLDED, [run.record.spec], [1.0], threshold)
    heads = heads_of(spec, [run])
    shipped = CombinedRun(
        record := unsaved(spec, [run], heads), save_run(record, heads), run.backbone
    )
    adapted = shipped.adapt(site, write_site(tmp_path / "few", 3, count=5))
    for each in (shipped, adapted):
        (row,) = each.evaluate(site).itertuples()
        assert (row.positive, row.sensitivity, row.specificity) == ("dark", 1, 1)
    assert adapted.record.adaptation["cross_validation"]["balanced_accuracy"] == 1
    assert (
        "evaluate"
        in mbdg_repro.audit(
            adapted, write_site(tmp_path / "flat", 2, flat=True), "blur"
        ).next_command()
    )
    again = adapted.adapt(site)
    assert again.predictor().threshold == shipped.predictor().threshold
    assert "without the refit" in again.record.adaptation["verdict"]


def test_a_copied_ensemble_is_adapted_in_another_store(ensemble, tmp_path, new_home):
    site = write_site(tmp_path / "flat", 2, flat=True)
    copies = shutil.copytree(ensemble.path.parent, tmp_path / "copies")
    expected = ensemble.adapt(site).predict(site)
    new_home()
    name = mbdg_repro.open_run(copies / ensemble.path.name).adapt(site).path.name
    shutil.rmtree(copies)
    pd.testing.assert_frame_equal(mbdg_repro.open_run(name).predict(site), expected)


def test_audit_gives_the_probabilities_of_predict_under_a_threshold(ensemble, tmp_path):
    save(picture(0, 85), tmp_path / "flat/0.png")
    (answer,) = ensemble.predict(tmp_path / "flat").itertuples()
    (example,) = mbdg_repro.audit(ensemble, tmp_path / "flat", "blur").worst["blur"]
    assert example.answers[0] == f"{answer.label}, {answer.probability:.0%}"


def test_audit_advises_export_only_for_a_model_that_beats_chance(run, tmp_path):
    for n in range(60):
        save(picture(n, 60), tmp_path / f"alike/{'light' if n < 6 else 'dark'}/{n}.png")
    guessing = mbdg_repro.audit(run, tmp_path / "alike", "blur")
    assert guessing.summary()["accuracy"] == 0.9 and "export" not in repr(guessing)
    assert "export" in repr(mbdg_repro.audit(run, write_site(tmp_path / "new", 2), "blur"))


PLUG_IN = """
from mbdg_repro.core.methods import ALGORITHMS
class Mine(ALGORITHMS["erm"], name="mine"): pass
"""


def test_every_command_that_a_report_advises_runs_as_printed(
    sites, tmp_path, cli, plugins, monkeypatch
):
    """The run has a plug-in, and lies outside the store in a folder with a space in its name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PLUG_IN)
    mbdg_repro.load_plugin("mine.py")
    labelled = write_site(tmp_path / "new", 2)
    (tmp_path / "flat").mkdir()
    for number, file in enumerate(sorted(labelled.rglob("*.png"))):
        shutil.copy(file, tmp_path / f"flat/{number}.png")
    chosen = mbdg_repro.compare(sites, "mine", settings=LEARNS, **QUICK)
    for n in range(60):
        save(picture(n), tmp_path / f"noise/site-{n % 3}/{'ab'[n % 2]}/{n}.png")
    untrained = mbdg_repro.compare("noise", "erm", **QUICK)
    assert "too short" in repr(untrained) and untrained.summary()["recommended"] is None
    printed = [repr(chosen), f"{untrained!r} --profile=smoke --algorithm=erm --dry-run"]
    settings = LEARNS | {"validation_share": 0}
    trained = mbdg_repro.fit(sites, "mine", profile="smoke", settings=settings)
    copy = mbdg_repro.open_run(shutil.copytree(trained.path, tmp_path / "my model"))
    printed += [repr(mbdg_repro.audit(copy, data, "blur")) for data in (labelled, "flat", sites)]

    verbs = []
    given = {"FOLDER_OF_THE_NEW_SITE": "flat", "NEW_LABELLED_IMAGES": labelled}
    for text in printed:
        _, *words = shlex.split(text.rpartition("Next: ")[2])
        del ALGORITHMS["mine"], CODE["algorithm", "mine"]  # As in a new process.
        code, _, error = cli(*(given.get(word, word) for word in words))
        assert code == 0, error
        mbdg_repro.load_plugin("mine.py")
        verbs.append(words[0])
    assert verbs == ["adapt", "compare", "export", "adapt", "evaluate"]


def test_a_crop_hides_the_border_and_keeps_the_backbones_size(sites):
    run = mbdg_repro.fit(sites, "erm", profile="smoke", settings={"crop": 0.5})
    assert run.record.spec.pixels == 48
    images = torch.rand(2, 3, 48, 48)
    images[1, :, 12:36, 12:36] = images[0, :, 12:36, 12:36]
    first, second = run.model().predict(images)
    torch.testing.assert_close(first, second)


def test_compare_ships_an_ensemble_with_the_wanted_sensitivity(sites, tmp_path, cli):
    options = {"settings": LEARNS, "sensitivity": 0.9, "positive": "dark"}
    result = mbdg_repro.compare(sites, ["erm", "mixup"], hold_out="site-8", **options, **QUICK)
    *singles, both = result.summary()["candidates"]
    assert (
        result.summary()["recommended"] == both["run"] and both["threshold"]["positive"] == "dark"
    )
    assert both["megabytes"] == pytest.approx(sum(single["megabytes"] for single in singles))
    (row,) = json.loads(cli("evaluate", both["run"], sites, "--json")[1])
    assert row["balanced_accuracy"] == both["target_balanced_accuracy"]
    assert (row["positive"], row["auroc"]) == ("dark", 1)
    result.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert (
        page.index("The recommended model") < page.index("mbdg-repro adapt") < page.index("<table")
    )


def test_a_sensitivity_needs_a_named_class_and_evaluate_guesses_none(sites, cli):
    code, _, said = cli("compare", sites, "--profile=smoke", "--sensitivity=0.95")
    assert code == 2 and "--positive" in said
    shipped = mbdg_repro.compare(sites, "erm", hold_out="site-8", settings=LEARNS, **QUICK).run
    assert shipped.predictor().threshold and "sensitivity" not in shipped.evaluate(sites)
    assert "recall of dark" in cli("evaluate", shipped.path, sites)[1]


def test_compare_states_the_scores_at_its_threshold_and_names_a_missed_class(sites, tmp_path):
    """Some images of dark are as light as the other class, so finding all costs specificity."""
    for number, site in enumerate(sorted(sites.iterdir())):
        save(picture(number, SHADES["light"] + 4), site / "dark/odd.png")
    options = {"settings": LEARNS, "sensitivity": 1.0, "positive": "dark"}
    result = mbdg_repro.compare(sites, "erm", **options, **QUICK)
    (contender,) = result.contenders
    specificities = []
    for spec in contender.members[0].folds:
        light = sites / spec.held_out[0] / "light"
        answers = mbdg_repro.open_run(spec.key).predict(light, probabilities=True)
        specificities.append(
            (answers["probability:dark"] <= contender.threshold["threshold"]).mean()
        )
    expected = {name: span["mean"] for name, span in result.expected.items()}
    assert expected["sensitivity"] == 1 and np.mean(specificities) < 0.8
    assert expected["specificity"] == pytest.approx(np.mean(specificities), abs=0.03)
    assert expected["balanced_accuracy"] == pytest.approx((1 + expected["specificity"]) / 2)
    assert f"a specificity of {expected['specificity']:.0%}" in result.summary()["verdict"]

    write_site(sites / "bright", 70)
    result = mbdg_repro.compare(sites, "erm", hold_out="bright", settings=LEARNS, **QUICK)
    assert "In bright, 15 of 15 images of dark are missed." in result.warnings


def test_a_report_names_no_file_and_no_path(sites, tmp_path):
    (sites / "site-0/dark/SURNAME.png").write_text("not a picture")
    shutil.copy(sites / "site-0/dark/0.png", sites / "site-4/light/SURNAME-2.png")
    data = mbdg_repro.load(sites, skip_unreadable=True)
    result = mbdg_repro.compare(data, "erm", settings={"steps": 1}, **QUICK)
    run = mbdg_repro.fit(data, "erm", profile="smoke")
    flat = write_site(tmp_path / "flat", 2, flat=True)
    for found in (result, *(mbdg_repro.audit(run, each, "blur") for each in (data, flat))):
        found.report(tmp_path / "report.html")
        page = (tmp_path / "report.html").read_text("utf-8")
        assert not [word for word in ("SURNAME", ".png", tmp_path.name) if word in page]


def test_a_model_no_better_than_chance_is_never_recommended(tmp_path):
    for n in range(60):
        save(picture(n), tmp_path / f"noise/site-{n % 3}/{'ab'[n % 2]}/{n}.png")
    result = mbdg_repro.compare(tmp_path / "noise", "erm", **QUICK)
    assert result.summary()["recommended"] is None and "No model is recommended" in repr(result)
    with pytest.raises(RunError, match="better than chance"):
        result.run  # noqa: B018


def test_ten_patients_a_site_are_too_few_for_a_middling_score(tmp_path):
    """Seven of ten are correct. That is beyond luck for 200 images, but not for patients."""
    rows = []
    for site, patient, n in np.ndindex(2, 10, 20):
        shade = 60 + 60 * ((patient + (patient >= 7)) % 2)
        file = save(picture([site, patient, n], shade), tmp_path / f"{site}-{patient}-{n}.png")
        rows.append([file.name, "ab"[patient % 2], f"site-{site}", f"{site}-{patient}"])
    for column, is_recommended in {"patient": False, "remark": True}.items():
        write_csv(tmp_path / "list.csv", ["path", "label", "domain", column], rows)
        result = mbdg_repro.compare(tmp_path / "list.csv", "erm", settings=LEARNS, **QUICK)
        assert result.candidates["score"].item() == pytest.approx(0.7, abs=0.03)
        assert (result.winner is not None) == is_recommended


def test_an_audit_without_labels_says_how_the_site_differs(sites, tmp_path, cli):
    run = mbdg_repro.fit(sites, "erm", profile="smoke", settings=LEARNS)
    for n in range(20):
        save(picture(n, 200).resize((60, 50), Image.Resampling.BICUBIC), tmp_path / f"flat/{n}.png")
    arguments = [tmp_path / "flat", "--transformation=blur", "--report", tmp_path / "audit.html"]
    found = json.loads(cli("audit", run.path.name, *arguments, "--json")[1])
    assert {"brighter", "larger"} <= set(found["site"]["differences"]) and found["accuracy"] is None
    assert found["site"]["looks"]["brightness"] == pytest.approx(100 * 200 / 255, abs=1)
    assert found["site"]["training_shares"] == {"dark": 0.5, "light": 0.5}
    page = (tmp_path / "audit.html").read_text("utf-8")
    assert "blurs an image" in page and page.index("mbdg-repro adapt") < page.index("<table")
    alike = mbdg_repro.audit(run, write_site(tmp_path / "alike", 2, flat=True), "colour")
    assert alike.summary()["site"]["differences"] == []
