"""No default mirrors a user's images, or changes what their training images need."""

import numpy as np
import pytest
from image_sets import save
from PIL import Image, ImageDraw

import mbdg_repro
from mbdg_repro.applied.assess.candidates import plan_candidates
from mbdg_repro.experiments.datasets.outlines import OUTLINES
from mbdg_repro.experiments.sweeps.grid import plan_grid
from mbdg_repro.notebook.example import example_folder

SIDE = 48


def scene(draws, paint, kind):
    """A thing near the middle of a background of random, smooth colours."""
    image = Image.fromarray(draws.integers(30, 150, (4, 4, 3), dtype="uint8")).resize((SIDE, SIDE))
    paint(ImageDraw.Draw(image), *(SIDE // 2 + draws.integers(-5, 6, 2)).tolist(), kind, draws)
    return image


def shapes(canvas, x, y, kind, draws):
    """A triangle or a hexagon, of any size, angle and colour."""
    colour = tuple(draws.integers(30, 150, 3))
    canvas.regular_polygon(
        (x, y, draws.uniform(6, 16)), (3, 6)[kind], draws.uniform(0, 360), colour
    )


def arrows(canvas, x, y, kind, draws):
    way = (-1, 1)[kind]
    canvas.polygon([x + 9 * way, y, x - 6 * way, y - 7, x - 6 * way, y + 7], "white")


def gloves(canvas, x, y, kind, draws):
    """An L at any angle, so that only a mirror changes the class."""
    angle = draws.uniform(0, 7)
    for turn, length in [(0, 16), ((-1, 1)[kind] * np.pi / 2, 8)]:
        end = (x + length * np.cos(angle + turn), y + length * np.sin(angle + turn))
        canvas.line([(x, y), end], "white", 3)


def lamps(canvas, x, y, kind, draws):
    canvas.ellipse([x - 3, y - 3, x + 3, y + 3], ("red", "lime")[kind])


def discs(canvas, x, y, kind, draws):
    radius = (8, 10)[kind]
    canvas.ellipse([x - radius, y - radius, x + radius, y + radius], "white")


def write(root, paint, domains="abc", count=30):
    for domain in domains:
        draws = np.random.default_rng(ord(domain))
        for kind in (0, 1):
            for n in range(count):
                save(scene(draws, paint, kind), root / domain / f"class-{kind}/{n}.png")
    return root


def planned(data, algorithm="mbdg", profile="scratch", **settings):
    return mbdg_repro.plan(data, algorithm, "c", profile=profile, settings=settings)


@pytest.mark.parametrize("profile", ["scratch", "finetune", "laptop", "gpu"])
def test_no_profile_mirrors_the_users_images_unasked(tmp_path, profile):
    assert planned(write(tmp_path / "set", gloves), "erm", profile).augmentation == "none"


def test_a_named_dataset_keeps_an_augmentation_that_suits_it():
    def augmentation(name, profile):
        data = OUTLINES[name]
        return mbdg_repro.plan(data, "erm", data.domains[0], profile=profile).augmentation

    assert (
        augmentation("blood-cells", "scratch") == augmentation("camelyon17", "scratch") == "turns"
    )
    assert (augmentation("pacs", "laptop"), augmentation("pacs", "scratch")) == (
        "domainbed",
        "none",
    )


def test_digits_stay_upright_in_fit_and_in_every_fold_of_compare():
    data = mbdg_repro.load(example_folder())
    run = mbdg_repro.fit(data, "erm", profile="scratch", settings={"steps": 1})
    assert run.record.spec.augmentation == "none"
    (candidate,) = plan_candidates(data, ["erm"], ["scratch"], (), 0, {})
    assert {spec.augmentation for spec in (candidate.final, *candidate.folds)} == {"none"}


@pytest.mark.parametrize(
    ("paint", "kept", "lost"),
    [(shapes, {"colour", "hue", "zoom"}, set()), (lamps, {"zoom"}, {"colour", "hue"}),
     (discs, set(), {"zoom"})],
)  # fmt: skip
def test_the_default_g_leaves_alone_what_tells_the_class(tmp_path, paint, kept, lost):
    spec = planned(write(tmp_path / "set", paint), profile="finetune")
    links = set(spec.transformation.split("+"))
    assert kept <= links and not lost & links


def test_a_default_has_the_name_of_the_same_choice_by_hand_and_a_choice_stands(tmp_path):
    data = mbdg_repro.load(write(tmp_path / "set", arrows))
    usual, none, turns = (
        planned(data, "erm", **settings)
        for settings in ({}, {"augmentation": "none"}, {"augmentation": "turns"})
    )
    assert usual.key == none.key and turns.augmentation == "turns"
    assert (usual.changed, turns.changed) == ({}, {"augmentation": "turns"})
    red_or_green = write(tmp_path / "lamps", lamps)
    assert planned(red_or_green, transformation="colour").transformation == "colour"


def test_a_few_images_show_nothing(tmp_path):
    spec = planned(write(tmp_path / "set", shapes, count=5))
    assert (spec.augmentation, spec.transformation) == ("none", "blur")


def test_a_held_out_domain_has_no_say(tmp_path):
    folder = write(write(tmp_path / "set", shapes, "ab"), lamps, "cd")
    specs = [mbdg_repro.plan(folder, "mbdg", list(out), profile="scratch") for out in ("cd", "ab")]
    assert [spec.transformation for spec in specs] == ["colour", "blur"]


def test_a_sweep_validates_under_a_supported_g_and_has_one_for_a_row(tmp_path):
    def grid(folder, algorithm, rule):
        data = mbdg_repro.load(folder)
        return plan_grid(data, algorithm, rule, (), "scratch", {"trials": 1}, {}).classifiers

    specs = grid(write(tmp_path / "lamps", lamps, "ab"), "erm", "transformed-validation")
    assert {spec.validate_under for spec in specs} == {"blur"}
    mixed = write(write(tmp_path / "mixed", lamps, "a"), lambda *_: None, "b", count=100)
    alone = {mbdg_repro.plan(mixed, "mbdg", out, profile="scratch").transformation for out in "ab"}
    together = {spec.transformation for spec in grid(mixed, "mbdg", "training-domain")}
    assert (alone, together) == ({"colour", "blur"}, {"blur"})


@pytest.mark.parametrize(
    ("name", "augmentation", "G"),
    [("blood-cells", "turns", "colour+hue+zoom"), ("aerial", "none", "blur+zoom"),
     ("PACS-sample", "none", None)],
)  # fmt: skip
def test_real_images_get_what_suits_them(real_data, name, augmentation, G):
    data = mbdg_repro.load(real_data(name))
    for domain in data.domains:
        spec = mbdg_repro.plan(data, "mbdg", domain, profile="finetune")
        assert spec.augmentation == augmentation and G in (None, spec.transformation)
