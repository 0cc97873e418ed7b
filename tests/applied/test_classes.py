"""What is no class does not become one."""

import re
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from image_sets import picture, save, write_csv, write_folder
from PIL import Image

import mbdg_repro
from mbdg_repro import InputError


def mask(number):
    pixels = np.zeros((32, 32), "uint8")
    pixels[8:16, 8 : 9 + number] = 255
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{c}/images/{n}.png", "{c}/masks/{n}.png"),
        ("train/{c}/imgs/{n}.png", "train/{c}/labels/{n}.png"),
        ("images/{c}/{n}.png", "annotations/{c}/{n}.png"),
        ("{c}/{n}.png", "{c}/{n}_mask.png"),
        ("{c}/{n}.png", "{c}/masks/{n}.jpg"),
        ("{c}/{n}.png", "{c}_masks/{n}.png"),
        ("{c}/{n}.png", "ground_truth/{c}{n}.jpg"),
    ],
)
def test_masks_are_left_out(tmp_path, images, masks):
    for c in ("healthy", "viral"):
        for n in range(4):
            save(picture([len(c), n]), tmp_path / images.format(c=c, n=n))
            save(mask(n), tmp_path / masks.format(c=c, n=n))
    data = mbdg_repro.load(tmp_path)
    assert (data.classes, data.domains, len(data.readable)) == (("healthy", "viral"), ("all",), 8)
    assert list(data.skipped.values()) == ["a mask, and no image of a class"] * 8


@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("gloves", "masks"), ("a+", "a-")])
def test_real_classes_with_such_names_stay(tmp_path, classes):
    assert mbdg_repro.load(write_folder(tmp_path / "set", classes=classes)).classes == classes


@pytest.mark.parametrize(
    "name", ["unlabeled", "day/Unlabelled_images", "day/to label", "unsorted/x"]
)
def test_a_folder_of_unlabelled_images_is_left_out(folder, name):
    expected = mbdg_repro.load(folder).fingerprint
    save(picture(0), folder / name / "0.png")
    for layout in (None, "domain/class"):
        data = mbdg_repro.load(folder, layout=layout)
        assert (data.fingerprint, data.skipped) == (expected, {f"{name}/0.png": "it has no label"})


def with_labels(root, labels_by_place, column="domain"):
    rows = [(label, place) for place, labels in labels_by_place.items() for label in labels]
    rows = [(save(picture(n), root / f"{n}.png").name, *row) for n, row in enumerate(rows)]
    write_csv(root / "m.csv", ["path", "label", column], rows)
    return root / "m.csv"


@pytest.mark.parametrize("mark", ["", "-1"])
def test_test_rows_without_labels_are_left_out(tmp_path, mark):
    data = mbdg_repro.load(with_labels(tmp_path, {"train": "01", "test": [mark] * 3}, "split"))
    assert data.classes == ("0", "1") and len(data.skipped) == 3


def test_minus_one_beside_zero_must_be_explained(tmp_path):
    file = with_labels(tmp_path, {"a": ["-1", "0", "1"]})
    with pytest.raises(InputError, match="label -1"):
        mbdg_repro.load(file)
    assert mbdg_repro.load(file, class_map={"-1": "unlabelled"}).classes == ("0", "1")
    assert mbdg_repro.load(file, class_map={"-1": "-1"}).classes == ("-1", "0", "1")


@pytest.mark.parametrize(
    "names",
    [
        ("sea lion", "sea_lion"),
        ("cat", "Cats"),
        ("tumor", "tumour"),
        ("1", "1.0"),
        ("fox", "foxes"),
    ],
)
def test_one_class_in_two_spellings_is_refused_until_it_is_mapped(tmp_path, names):
    file = with_labels(tmp_path, {"a": [*names, "other"]})
    with pytest.raises(InputError, match="has the classes"):
        mbdg_repro.load(file)
    assert len(mbdg_repro.load(file, class_map={names[1]: names[0]}).classes) == 2
    assert len(mbdg_repro.load(file, class_map={names[1]: names[1]}).classes) == 3


@pytest.mark.parametrize(
    ("labels", "column"),
    [
        ({"a": "012", "b": "123"}, "domain"),
        ({"a": "012", "b": "012", "c": "123", "d": "123"}, "domain"),
        ({"a": "012", "b": "123", "c": "0123"}, "domain"),
        ({"a": "xy", "b": "xy", "c": "xz", "d": "xz"}, "domain"),
        ({"train": "012", "test": "123"}, "split"),
    ],
)
def test_shifted_numbers_and_other_names_are_refused(tmp_path, labels, column):
    with pytest.raises(InputError, match=f"The {column}s disagree on their class names"):
        mbdg_repro.load(with_labels(tmp_path, labels, column))


def test_domains_may_lack_classes(tmp_path):
    labels = {"a": "012", "b": "012", "c": "12", "d": "0"}
    assert mbdg_repro.load(with_labels(tmp_path, labels)).classes == ("0", "1", "2")


@pytest.mark.parametrize("bits", [("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE")])
def test_a_column_for_each_class(tmp_path, bits):
    root = tmp_path / "set"
    header, marks = ["image", "raw", "ripe", "age", "never"], [(1, 0), (0, 1), (1, 0), (0, 0)]
    rows = [
        (save(picture(n), root / f"{n}.png").stem, bits[raw], bits[ripe], 7, bits[0])
        for n, (raw, ripe) in enumerate(marks)
    ]
    write_csv(root / "_classes.csv", header, rows)
    for path in (root / "_classes.csv", root):
        data = mbdg_repro.load(path)
        assert data.table.rows["label"].tolist() == ["raw", "ripe", "raw"]
        assert data.skipped == {"3.png": "it has no label"}
    write_csv(root / "_classes.csv", header, [*rows[:3], ("3", bits[1], bits[1], 7, bits[0])])
    with pytest.raises(InputError, match=r"line 5.*raw and ripe"):
        mbdg_repro.load(root / "_classes.csv")


@pytest.mark.parametrize("spelling", ["{d}{c}{n}.png", "{d}{c}{n}", "{c}/{d}{c}{n}.png"])
def test_file_names_are_found_in_the_folders_below(folder, spelling):
    expected, rows = mbdg_repro.load(folder).fingerprint, []
    for file in list(folder.rglob("*.png")):
        names = {"d": file.parts[-3], "c": file.parts[-2], "n": file.stem}
        file.rename(file.with_name("{d}{c}{n}.png".format(**names)))
        rows.append((spelling.format(**names), names["c"], names["d"]))
    write_csv(folder / "m.csv", ["file", "label", "domain"], rows)
    assert mbdg_repro.load(folder / "m.csv").fingerprint == expected


@pytest.mark.parametrize("name", ["_unlabeled", "00 Unlabelled", "unlabeled (2)", "new_unlabeled"])
def test_marks_and_numbers_make_no_class_of_unlabelled_images(folder, name):
    save(picture(99), folder / "day" / name / "0.png")
    data = mbdg_repro.load(folder)
    assert (data.classes, list(data.skipped)) == (("cat", "dog"), [f"day/{name}/0.png"])


@pytest.mark.parametrize(
    ("label", "is_one"),
    [("Fluid|Lump", False), ("Fluid|Scar", False), ("Fluid; Lump", False), ("Fluid, Lump", False),
     ("['Fluid', 'Lump']", False), ("tench, Tinca tinca", True), ("Fluid and gas", True)],
)  # fmt: skip
def test_a_label_of_several_findings_is_refused_until_it_is_mapped(folder, label, is_one):
    files = sorted(folder.rglob("*.png"))
    labels = [["Fluid", "Lump", label][n % 3] for n in range(len(files))]
    manifest = folder / "list.csv"
    pd.DataFrame({"path": files, "label": labels}).to_csv(manifest, index=False)
    with nullcontext() if is_one else pytest.raises(InputError, match=re.escape(label)):
        mbdg_repro.load(manifest)
    assert label in mbdg_repro.load(manifest, class_map={label: label}).classes
