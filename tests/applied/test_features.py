"""Stored features: what is shared, what never is, and that they equal the backbone's output."""

import shutil

import pytest
import torch
from helpers import first_steps, interrupt, outcome, small, train
from image_sets import picture, save, write_folder

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.applied.foundation.stem import Stem
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.runs.inputs import inputs_of
from mbdg_repro.experiments.runs.trainer import Trainer
from mbdg_repro.experiments.tables.selection import outcome_of

STORED = {"stored_features": True, "augmentation": "none"}
WITH_G = STORED | {"transformation": "colour", "stored_draws": 2}


@pytest.fixture
def data(tmp_path):
    return mbdg_repro.load(write_folder(tmp_path / "pets", count=20))


@pytest.fixture
def met(monkeypatch):
    """The size of each batch that the backbone is given."""
    sizes, encode = [], Stem.encode
    monkeypatch.setattr(Stem, "encode", lambda *call: sizes.append(len(call[1])) or encode(*call))
    return sizes


def settings_for(name):
    usual = WITH_G if ALGORITHMS[name].uses_transformation else STORED
    return usual | ({"blurred_weight": 0} if name.startswith("ddg") else {})


def test_the_backbone_meets_each_image_once_and_once_for_each_draw(data, met):
    for trial, held_out, algorithm in [(0, "day", "erm"), (1, "night", "coral")]:
        train(small(data, algorithm, held_out, trial, **STORED), data).evaluate(data)
    assert sum(met) == 120
    for trial, algorithm in enumerate(["mbdg", "mbda"]):
        train(small(data, algorithm, "night", trial, **WITH_G), data)
    assert sum(met) == 120 + 2 * 80


def test_an_added_image_is_the_only_one_that_is_computed(data, tmp_path, met):
    train(small(data, "erm", **STORED), data)
    save(picture(999), tmp_path / "pets/day/cat/new.png")
    met.clear()
    grown = mbdg_repro.load(tmp_path / "pets")
    assert train(small(grown, "erm", **STORED), grown).record.seen["day"] == 33 and met == [1]


@pytest.mark.parametrize("change", [{"pixels": 16}, {"width": 16}, {"precision": "bfloat16"}])
def test_another_backbone_shares_no_feature(data, met, change):
    for settings in (STORED, STORED | change):
        train(small(data, "erm", **settings), data)
    assert sum(met) == 240


@pytest.mark.parametrize(("name", "domains"), [("colour", 4), ("learned", 4), ("stain", 3)])
def test_only_a_g_that_learned_nothing_is_shared_between_held_out_domains(data, met, name, domains):
    for held_out in ("day", "night"):
        train(small(data, "mbdg", held_out, **WITH_G | {"transformation": name}), data)
    assert sum(met) == 120 + 2 * 40 * domains


def test_the_draws_of_a_g_that_saw_the_target_are_refused(data):
    leaky = small(data, "mbdg", "day", **WITH_G).generator
    with pytest.raises(InputError, match=r"seen.*night"):
        small(data, "mbdg", "night", generator=leaky, **WITH_G)


@pytest.mark.parametrize(
    "name", [n for n, each in ALGORITHMS.items() if each.classifies and not each.needs_pixels]
)
def test_every_algorithm_scores_images_as_it_scored_their_features(data, name):
    spec = small(data, name, trial=2, learning_rate=0.01, **settings_for(name))
    run = train(spec, data)
    last, scores = run.record.evaluations[-1], run.evaluate(data).set_index("domain")["accuracy"]
    assert scores.to_dict() == last.validation | last.target


def test_each_row_has_its_own_images_features_in_any_trial_and_after_renaming(data, tmp_path):
    run = train(spec := small(data, "erm", trial=3, **STORED), data)
    for number, file in enumerate(sorted((tmp_path / "pets").rglob("*.png"))):
        file.rename(file.with_name(f"other-{-number}.png"))
    renamed = mbdg_repro.load(tmp_path / "pets")
    backbone = run.model().classifier.featurizer.backbone
    inputs = inputs_of(spec)
    inputs.open(Trainer(renamed, CPU).train, CPU, progress=False)
    stem = inputs.stem
    stem.encode = None  # Every feature is in the cache.
    (_, stored, _), _ = stem.in_place_of(renamed, None)
    raw = backbone(renamed.domain("dusk", 3, spec.pixels).train.images())
    expected = (raw - raw.mean(1, keepdim=True)) / (raw.var(1, False, True) + 1e-5).sqrt()
    torch.testing.assert_close(stored.train.images()[:, 0, :, 0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["mbdg", "ddg-aug"])
def test_resume_is_exact_and_held_out_images_reach_no_weight(data, tmp_path, new_home, name):
    settings = settings_for(name) | {"weight_averaging": 0.5, "balance_classes": True}
    unbroken = train(spec := small(data, name, **settings), data)

    new_home()
    interrupt(spec, data, at=4)
    resumed = train(spec, data)
    assert first_steps(resumed) == [0, 4] and outcome(resumed) == outcome(unbroken)

    for domain, same in [("night", True), ("day", False)]:
        for number, file in enumerate((tmp_path / "pets" / domain).rglob("*.png")):
            save(picture([len(domain), number]), file)
        noisy = mbdg_repro.load(tmp_path / "pets")
        digest = train(small(noisy, name, **settings), noisy).record.weights_sha256
        assert (digest == unbroken.record.weights_sha256) == same


def test_interrupted_or_damaged_features_are_completed_exactly(data, home, met, monkeypatch):
    spec, encode = small(data, "mbdg", **WITH_G), Stem.encode

    def stopping(self, images):
        if len(met) == 13:
            raise KeyboardInterrupt
        return encode(self, images)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stem, "encode", stopping)
        train(spec, data)
    resumed = train(spec, data)
    assert sum(met) == 120 + 2 * 80
    shutil.rmtree(resumed.path)
    for file in home.glob("cache/features/*/*.pt"):
        file.write_bytes(file.read_bytes()[:300])
    assert outcome(train(spec, data)) == outcome(resumed) and sum(met) == 2 * (120 + 2 * 80)


def test_a_run_exports_and_moves_with_its_backbone(data, tmp_path, new_home):
    run = train(spec := small(data, "erm", weight_averaging=0.5, **STORED), data)
    images = torch.rand(3, 3, spec.pixels, spec.pixels)
    run.export(tmp_path / "model.pt2")
    expected = torch.export.load(tmp_path / "model.pt2").module()(images)

    new_home()
    moved = mbdg_repro.open_run(shutil.copytree(run.path, tmp_path / "kept" / spec.key))
    with pytest.raises(InputError, match=f"needs the run {spec.needs['backbone'].key}"):
        moved.model()
    shutil.copytree(run.path.parent, tmp_path / "kept", dirs_exist_ok=True)
    torch.testing.assert_close(moved.model().predict(images), expected)


def test_a_sweep_is_costed_and_run_and_has_no_published_column(data):
    arguments = (data, ["erm", "mbdg"], "transformed-validation")
    options = {"profile": "smoke", "draws": 1, "trials": 1, "settings": WITH_G, "hold_out": "day"}
    planned = mbdg_repro.sweep(*arguments, dry_run=True, **options).runs
    assert set(planned["algorithm"]) == {"backbone", "colour", "erm", "mbdg"}
    assert (planned.query("algorithm != 'backbone'")["seconds"] > 0).all()
    result = mbdg_repro.sweep(*arguments, workers=1, progress=False, **options)
    assert set(result.runs["state"]) == {"done"} and len(result.records) == 2
    assert not any(outcome_of(r).method.as_published for r in result.records)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("arm", STORED, "arm works on the images themselves"),
        ("augmix", STORED, "augmix works on the images themselves"),
        ("erm", {"stored_features": True}, "cannot be augmented"),
        ("ddg", STORED | {"decoder": "adain"}, "decoder=adain needs images"),
        ("mbdg", WITH_G | {"stored_draws": 0}, "stored_draws=1 or more"),
        ("mbdg", WITH_G | {"constraint": "per-domain"}, "without stored features"),
        ("mbdg", {"stored_draws": 1}, "needs stored_features=true"),
    ],
)
def test_what_needs_images_is_refused(data, algorithm, settings, message):
    with pytest.raises(InputError, match=message):
        small(data, algorithm, **settings)


def test_digits_are_refused(colored):
    with pytest.raises(InputError, match="deals the digits"):
        small(colored, "erm", **STORED)
    with pytest.raises(InputError, match=r"foundation.*digits"):
        mbdg_repro.plan(colored, "erm", "-90%", profile="foundation")
