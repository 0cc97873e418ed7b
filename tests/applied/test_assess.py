"""`compare`, `audit`, their reports, and the warnings of `inspect`."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import kl
from image_sets import picture, save
from PIL import Image

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.applied.images.inspection import inspect
from mbdg_repro.applied.shipping.recommendation import recommend
from mbdg_repro.core.transformations.registry import make_transformation

MARKUP = "<b>x</b>"
FAILING = "from mbdg_repro import Algorithm\nclass Failing(Algorithm, name='failing'): pass"
LEARNS = {"steps": 30, "learning_rate": 0.01, "augmentation": "none"}
QUICK = {"profiles": "smoke", "workers": 1, "progress": False}


@pytest.mark.parametrize(
    ("second", "images", "chosen"),
    [
        ([0.70, 0.71, 0.72], 2000, 1),
        ([0.90, 0.55, 0.50], 2000, 0),  # Ahead on average, by one domain.
        ([0.62, 0.62, 0.62], 100, 0),  # Ahead everywhere, by fewer images than chance moves.
        ([0.62, 0.62, 0.62], 200_000, 1),
    ],
)
def test_the_simpler_candidate_wins_within_noise(second, images, chosen):
    result = recommend(np.array([[0.6] * 3, second]), np.full(3, images))
    assert (result.best, result.chosen) == (1, chosen)


def assert_is_a_safe_page(file):
    page = file.read_text("utf-8")
    assert MARKUP not in page and "&lt;b&gt;x&lt;/b&gt;" in page and "<script" not in page
    addresses = re.findall(r'(?:src|href)="([^"]{0,22})', page)
    assert set(addresses) == {"data:image/png;base64,"}
    assert all(f"<h2>{t}</h2>" in page for t in ("The data", "Errors", "Training", "What G does"))


def test_compare_scores_unseen_domains_and_never_looks_at_the_held_out_one(folder, tmp_path, cli):
    arguments = ["compare", folder, "--hold-out=night", "--profile=smoke", "--workers=1", "--json"]
    arguments += [f"--set={name}={value}" for name, value in LEARNS.items()]
    arguments += [f"--map-class=cat={MARKUP}", "--report", tmp_path / "r.html"]
    _, printed, progress = cli(*arguments)
    first = json.loads(printed)
    assert re.search(r"\d+ runs to make", progress)
    assert_is_a_safe_page(tmp_path / "r.html")

    data = mbdg_repro.load(folder, class_map={"cat": MARKUP})
    alone = LEARNS | {"validation_share": 0, "balance_classes": True}
    fold = mbdg_repro.fit(data, "erm", ["day", "night"], profile="smoke", settings=alone)
    assert list(fold.record.seen) == ["dusk"]
    assert first["candidates"][0]["scores"]["day"] == fold.evaluate(data)["balanced_accuracy"][0]
    shipped = mbdg_repro.open_run(first["recommended"]).record
    assert shipped.seen == {"day": 10, "dusk": 10}
    assert "Every run is in the store" in cli(*arguments)[2]

    for number, file in enumerate(sorted(folder.glob("night/*/*"))):
        save(picture(1000 + number), file)
    second = json.loads(cli(*arguments)[1])
    assert [c["scores"] for c in second["candidates"]] == [c["scores"] for c in first["candidates"]]
    again = mbdg_repro.open_run(second["recommended"]).record
    assert again.spec.key != shipped.spec.key and again.weights_sha256 == shipped.weights_sha256


def test_compare_trains_only_the_winner_on_everything_and_spares_it_a_failure(
    folder, tmp_path, plugins
):
    (file := tmp_path / "failing.py").write_text(FAILING)
    mbdg_repro.load_plugin(file)
    result = mbdg_repro.compare(folder, ["failing", "mtl", "erm"], settings=LEARNS, **QUICK)
    assert [title.split(",")[0] for title in result.summary()["left_out"]] == ["failing"]
    rows = result.candidates
    assert rows["title"][0].startswith("ERM") and rows["trained"].sum() == 1
    assert result.run.record.seen == {"day": 10, "dusk": 10, "night": 10}
    scores = list(rows.set_index("run")["scores"][result.summary()["recommended"]].values())
    expected = {"mean": np.mean(scores), "low": min(scores), "high": max(scores)}
    assert result.expected["balanced_accuracy"] == pytest.approx(expected)


def test_compare_refuses_before_it_trains(folder):
    with pytest.raises(InputError, match="two or more"):
        mbdg_repro.compare(folder, hold_out=["day", "night"], **QUICK)
    with pytest.raises(InputError, match="Did you mean 'margin'"):
        mbdg_repro.compare(folder, settings={"margn": 1}, **QUICK)
    with pytest.raises(InputError, match=r"leave out generator\.steps"):
        mbdg_repro.compare(folder, "erm", settings={"generator.steps": 1}, **QUICK)
    assert mbdg_repro.compare(folder, dry_run=True, **QUICK) is None
    assert mbdg_repro.list_runs().empty


@pytest.fixture
def painted(tmp_path):
    """The class is red or blue, at one brightness."""
    draws = np.random.default_rng(0)
    for domain in "ab":
        for name, colour in {"red": (170, 90, 90), "blue": (90, 90, 170)}.items():
            for n in range(20):
                pixels = (colour + draws.integers(-30, 30, (8, 8, 1))).astype("uint8")
                save(Image.fromarray(pixels), tmp_path / f"painted/{domain}/{name}/{n}.png")
    return tmp_path / "painted"


def by_colour(images):
    return 20 * images.mean(dim=(2, 3))[:, [2, 0]]


def by_shade(images):
    return 20 * images.mean(dim=1)[:, 0, :2]


def test_audit_finds_colour_where_it_is_used_and_nowhere_else(painted):
    seeing, blind = (
        mbdg_repro.audit(model, painted, "hue", pixels=8).summary()["transformations"]["hue"]
        for model in (by_colour, by_shade)
    )
    assert 0.3 < seeing["flip_rate"] < 0.7 and seeing["distance"] > 1
    assert blind["flip_rate"] <= 2 / 80 and blind["distance"] < 1e-9  # Two equal pixels are a tie.


def test_audit_measures_the_constraints_distance(painted):
    swap = {"swap": lambda images: images.flip(1)}
    rows = mbdg_repro.audit(by_colour, painted, swap, pixels=8).numbers
    images = mbdg_repro.load(painted).domain("a", 0, 8, 0).train.images()
    expected = kl(by_colour(images).double(), by_colour(images.flip(1)).double()).item()
    assert rows["flip_rate"].tolist() == [1, 1] and rows["distance"][0] == pytest.approx(expected)
    with pytest.raises(InputError, match="logits of shape"):
        mbdg_repro.audit(torch.nn.Flatten(), painted, swap, pixels=8)


def test_a_third_of_a_turn_of_hue_takes_red_to_green():
    red = torch.tensor([0.8, 0.2, 0.2]).view(1, 3, 1, 1)
    turned = make_transformation("hue")(red, torch.tensor([2 * torch.pi / 3]))
    torch.testing.assert_close(turned.flatten(), torch.tensor([0.2, 0.8, 0.2]))


def test_a_run_and_its_exports_are_audited_alike(painted, tmp_path, cli):
    data = mbdg_repro.load(painted, class_map={"red": MARKUP})
    settings = {"steps": 30, "augmentation": "none"}
    run = mbdg_repro.fit(data, "erm", "b", profile="smoke", settings=settings)
    arguments = [painted, f"--map-class=red={MARKUP}", "--json", "--report", tmp_path / "a.html"]
    found = json.loads(cli("audit", run.path.name, *arguments)[1])["transformations"]
    assert found["hue"]["flip_rate"] > 0.3
    assert_is_a_safe_page(tmp_path / "a.html")
    for name in ("c.pt2", "c.onnx"):
        run.export(tmp_path / name)
        same = json.loads(cli("audit", tmp_path / name, *arguments)[1])["transformations"]
        frames = [pd.DataFrame(each).drop("domains").astype(float) for each in (same, found)]
        pd.testing.assert_frame_equal(*frames, atol=1e-4)
        shutil.copy(painted / "a/red/0.png", tmp_path / name)
        assert "not a classifier that `export` wrote" in cli("audit", tmp_path / name, painted)[2]


def test_inspect_warns_of_uneven_classes(folder):
    assert inspect(mbdg_repro.load(folder))["warnings"] == []
    for number in range(55):
        save(picture(number), folder / f"night/cat/more-{number}.png")
    imbalance, link = inspect(mbdg_repro.load(folder))["warnings"]
    assert "night has 60 images of cat and 5 of dog" in imbalance
    assert link.startswith("Classes go with domains: dog is 50% of day, and 13% of the others")
