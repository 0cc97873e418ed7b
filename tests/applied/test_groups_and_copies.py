"""The user's split, groups and copies: no score counts an image that the run knows."""

import json
import shutil

import numpy as np
import pytest
from helpers import small, train
from image_sets import picture, save, write_csv
from PIL import Image

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.applied.images.inspection import inspect

MEMORISING = {"steps": 200, "pixels": 8, "width": 16, "learning_rate": 0.01, "batch_size": 24}
MEMORISING |= {"augmentation": "none", "validation_share": 0.5}
SIZES = {"train": 6, "val": 2, "test": 4}


def blob(*seed):
    """Smooth random colours, which say nothing of a class."""
    pixels = np.random.default_rng(seed).integers(0, 255, (3, 3, 3), dtype="uint8")
    return Image.fromarray(pixels).resize((48, 48))


def paths_in(data, split):
    return {data.table.rows["path"].iloc[row] for row in split.rows.tolist()}


def with_splits(root, pattern, sizes=SIZES):
    """Returns the path, label, domain and split of each image."""
    rows = [
        (pattern.format(d=d, s=s, c=c, n=f"{d}-{s}-{c}-{n}"), c, d, s)
        for d in "ab"
        for s, count in sizes.items()
        for c in "xy"
        for n in range(count)
    ]
    for number, (path, *_) in enumerate(rows):
        save(picture(number), root / path)
    return rows


def as_folders(pattern, **options):
    def write(root):
        with_splits(root, pattern)
        return mbdg_repro.load(root, **options)

    return write


def as_manifest(header, names, pattern="{n}.png"):
    def write(root):
        rows = [(*row[:3], names[row[3]]) for row in with_splits(root, pattern)]
        write_csv(root / "m.csv", ["path", "label", "domain", header], rows)
        return mbdg_repro.load(root / "m.csv")

    return write


def as_metadata(root):
    rows = with_splits(root, "{s}/{n}.png")
    for split in SIZES:
        inside = [(path.split("/")[1], c, d) for path, c, d, s in rows if s == split]
        write_csv(root / split / "metadata.csv", ["file_name", "label", "domain"], inside)
    return mbdg_repro.load(root)


WITH_SPLITS = {
    "in each domain": as_folders("{d}/{s}/{c}/{n}.png"),
    "on top": as_folders("{s}_set/{d}/{c}/{n}.png"),
    "in each class": as_folders("{d}/{c}/{s}/{n}.png"),
    "a given level": as_folders("{d}/{s}/{c}/{n}.png", layout="domain/split/class"),
    "a level passed over": as_folders("{d}/{s}/{c}/{n}.png", layout="domain/*/class"),
    "a column": as_manifest("Split", {"train": "TRAIN", "val": "valid", "test": "Testing"}),
    "by its cells": as_manifest("Usage", {"train": "Training", "val": "dev", "test": "PublicTest"}),
    "numbered": as_manifest("split", {"train": 0, "val": 1, "test": 2}),
    "a manifest's folders": as_manifest("note", dict.fromkeys(SIZES, ""), "{s}/{n}.png"),
    "metadata": as_metadata,
}


@pytest.mark.parametrize("form", WITH_SPLITS)
def test_the_users_split_is_kept(tmp_path, form):
    data = WITH_SPLITS[form](tmp_path / "set")
    for domain in data.domains_for(small(data, "erm", (), trial=3)):
        for part, name in {"train": "train", "validation": "val", "test": "test"}.items():
            found = paths_in(data, domain.parts[part])
            assert len(found) == 2 * SIZES[name] and all(f"-{name}-" in path for path in found)


@pytest.mark.parametrize("settings", [{}, {"stored_features": True, "augmentation": "none"}])
def test_test_images_are_scored_and_reach_no_weight(tmp_path, cli, settings):
    root = tmp_path / "set"
    rows = with_splits(root, "{d}/{s}/{c}/{n}.png")
    options = {"profile": "smoke", "transformation": "colour", "settings": settings}
    run = mbdg_repro.fit(root, "mbdg", **options)
    scores = run.evaluate(root).set_index(["domain", "part"])
    assert scores["images"].tolist() == [4, 8, 4, 8] and run.record.seen == {"a": 12, "b": 12}
    expected = scores["accuracy"][:, "test"].mean()
    assert run.record.summary()["test_accuracy"] == pytest.approx(expected)

    for number, (path, _, _, split) in enumerate(rows):
        if split != "train":
            save(picture(1000 + number), root / path)
    if not settings:  # Stored draws of G are seeded by their place among all the images.
        again = mbdg_repro.fit(root, "mbdg", **options)
        assert again.record.weights_sha256 == run.record.weights_sha256
    pooled = cli("train", root, "--algorithm=erm", "--profile=smoke", "--pool-splits", "--json")
    assert mbdg_repro.open_run(json.loads(pooled[1])["run"]).record.seen == {"a": 20, "b": 20}


def test_without_val_rows_validation_is_drawn_from_train_alone(tmp_path):
    with_splits(tmp_path, "{d}/{s}/{c}/{n}.png", {"train": 10, "test": 10})
    data = mbdg_repro.load(tmp_path)
    domain = data.domain("a", 0, 8)
    assert [len(split) for split in domain.parts.values()] == [16, 4, 20]
    assert all("/train/" in path for path in paths_in(data, domain.validation))


def test_compare_selects_on_no_test_image(tmp_path):
    with_splits(tmp_path / "set", "{d}/{s}/{c}/{n}.png")
    data = mbdg_repro.load(tmp_path / "set")
    for domain in data.domains_for(small(data, "erm", "b", validation_share=0)):
        assert all("/train/" in path for path in paths_in(data, domain.train))


def test_a_domain_of_test_rows_alone_is_never_trained_on(folder):
    files = sorted(path.relative_to(folder) for path in folder.rglob("*.png"))
    rows = [(p, p.parts[1], p.parts[0], "test" if "night" in p.parts else "train") for p in files]
    write_csv(folder / "m.csv", ["path", "label", "domain", "split"], rows)
    run = mbdg_repro.fit(folder / "m.csv", "coral", profile="smoke")
    assert list(run.record.seen) == ["day", "dusk"]
    assert list(run.record.evaluations[-1].test) == ["night"]
    held = mbdg_repro.fit(folder / "m.csv", "erm", "night", profile="smoke")
    assert held.evaluate(folder / "m.csv")["images"].tolist() == [2, 2, 10]
    with pytest.raises(InputError, match="--pool-splits"):
        mbdg_repro.plan(folder / "m.csv", "erm", ["day", "dusk"], profile="smoke")
    with pytest.raises(InputError, match="only val or test images"):
        mbdg_repro.sweep(folder / "m.csv", "erm", "leave-one-domain-out", profile="smoke")


def test_a_flag_is_a_split_and_an_unclear_value_is_refused(tmp_path):
    rows = with_splits(tmp_path, "{n}.png", {"train": 3, "val": 1})
    flags = [(*row[:3], row[3] == "val") for row in rows]
    write_csv(tmp_path / "m.csv", ["path", "label", "domain", "is_valid"], flags)
    assert inspect(mbdg_repro.load(tmp_path / "m.csv"))["splits"] == {"train": 12, "validation": 4}
    write_csv(tmp_path / "m.csv", ["path", "label", "domain", "split"], flags)
    with pytest.raises(InputError, match="line 2: split is 'False'"):
        mbdg_repro.load(tmp_path / "m.csv")
    assert not inspect(mbdg_repro.load(tmp_path / "m.csv", columns={"split": ""}))["splits"]


def test_a_layout_cannot_make_classes_of_splits(tmp_path):
    with_splits(tmp_path, "{d}/{s}/{c}/{n}.png")
    with pytest.raises(InputError, match="makes classes of test, train, val"):
        mbdg_repro.load(tmp_path, layout="domain/class")


REPEATS = {
    "identical": lambda image, n, stem: save(image, stem.with_suffix(".png")),
    "saved again": lambda image, n, stem: save(
        image, stem.with_suffix(".jpg"), quality=95 - 15 * n
    ),
    "resized": lambda image, n, stem: save(
        image.resize((24 + 16 * n,) * 2), stem.with_suffix(".png")
    ),
    "a patient": lambda image, n, stem: save(
        image.point(lambda v: v - 9 * n), stem.with_suffix(".png")
    ),
}


def repeated(root, form, domains_of=lambda picture, n: "ab"[picture % 2], pictures=160):
    """Each picture four times, with a random label."""
    rows = []
    for number in range(pictures):
        for n in range(4):
            file = REPEATS[form](blob(number), n, root / f"{number}-{n}")
            patient = number if form == "a patient" else ""
            rows.append((file.name, "xy"[number // 2 % 2], domains_of(number, n), patient))
    write_csv(root / "m.csv", ["path", "label", "domain", "Patient ID"], rows)
    return mbdg_repro.load(root / "m.csv")


def half_of_b_is_in_a(picture, n):
    return "b" if picture >= 100 or (picture < 60 and n == 3) else "a"


@pytest.mark.parametrize("form", REPEATS)
def test_with_random_labels_no_repetition_lifts_a_score(tmp_path, form):
    data = repeated(tmp_path, form, half_of_b_is_in_a)
    run = train(small(data, "erm", "b", **MEMORISING), data)
    a, b = data.domains_for(run.record.spec)
    known, validating, scored = (
        {path.split("-")[0] for path in paths_in(data, split)}
        for split in (a.train, a.validation, b.whole)
    )
    assert len(validating) >= 45 and not validating & known
    assert scored == {str(number) for number in range(100, 160)}
    assert run.record.summary()["images_left_out"] == 60
    assert (run.predictor().labels(a.train) == a.train.labels).double().mean() > 0.9
    assert run.record.validation_accuracy < 0.7 and run.record.target_accuracy < 0.7
    scores = run.evaluate(data)
    assert scores["accuracy"].tolist() == [
        run.record.validation_accuracy,
        run.record.target_accuracy,
    ]
    assert scores["left_out"][1] == run.record.left_out["target"]["b"]


@pytest.mark.parametrize("form", REPEATS)
def test_other_data_is_scored_without_what_the_run_knows(tmp_path, form, caplog):
    repeated(tmp_path, form, pictures=12)
    header, *lines = (tmp_path / "m.csv").read_text().splitlines()
    (tmp_path / "first.csv").write_text("\n".join([header, *lines[:32:4]]))
    (tmp_path / "second.csv").write_text("\n".join([header, *lines[3::4]]))
    settings = {"validation_share": 0}
    run = mbdg_repro.fit(tmp_path / "first.csv", "erm", profile="smoke", settings=settings)
    scores = run.evaluate(tmp_path / "second.csv")
    assert scores[["images", "left_out"]].to_numpy().tolist() == [[2, 4], [2, 4]]
    assert "4 of a (unseen), 4 of b (unseen)" in caplog.text


def test_compare_counts_what_it_leaves_out_in_every_output(folder, tmp_path, cli):
    save(Image.open(folder / "day/cat/0.png"), folder / "dusk/dog/copy.bmp")
    arguments = ["compare", folder, "--algorithm=erm", "--profile=smoke", "--workers=1"]
    found = json.loads(cli(*arguments, "--json", "--report", tmp_path / "r.html")[1])
    assert found["images_left_out"] == {"day": 1, "dusk": 1}
    for text in (
        " ".join(found["warnings"]),
        cli(*arguments)[1],
        (tmp_path / "r.html").read_text(),
    ):
        assert "1 of day, 1 of dusk" in text
        assert "contradict" in text and "copy.bmp" not in text


def test_a_held_out_domain_of_nothing_but_copies_is_refused(folder):
    shutil.copytree(folder / "day", folder / "again")
    with pytest.raises(InputError, match=r"again.*copies"):
        mbdg_repro.plan(folder, "erm", "again", profile="smoke")


def test_a_group_in_two_domains_is_one_group_unless_told_otherwise(tmp_path):
    rows = [
        (save(blob(d, number, n), tmp_path / f"{d}-{number}-{n}.png").name, "xy"[n], d, name)
        for d, spelling in enumerate(["{:03d}", "{}.0"])
        for number in range(20)
        for name in [spelling.format(number)]
        for n in range(2)
    ]
    write_csv(tmp_path / "m.csv", ["path", "label", "domain", "donor"], rows)
    data = mbdg_repro.load(tmp_path / "m.csv", columns={"group": "donor"})
    assert inspect(data)["groups_from"] == "donor"
    first, second = (
        {path.split("-")[1] for path in paths_in(data, domain.validation)}
        for domain in data.domains_for(small(data, "erm", ()))
    )
    assert first == second and len(first) == 4
    with pytest.raises(InputError, match="--groups-by-domain"):
        small(data, "erm", "1")
    apart = mbdg_repro.load(tmp_path / "m.csv", columns={"group": "donor"}, groups_by_domain=True)
    assert len(apart.domains_for(small(apart, "erm", "1"))[1].whole) == 40


@pytest.mark.parametrize(("name", "layout"), [("patient_", None), ("scan", "class/group")])
def test_folders_name_groups(tmp_path, name, layout):
    for number in range(10):
        for n in range(3):
            save(blob(number, n), tmp_path / "set" / "xy"[number % 2] / f"{name}{number}/{n}.png")
    data = mbdg_repro.load(tmp_path / "set", layout=layout)
    for trial in range(4):
        domain = data.domain(data.domains[0], trial, 8)
        groups = [{p.split("/")[-2] for p in paths_in(data, s)} for s in domain.parts.values()]
        assert len(groups[1]) == 2 and not groups[0] & groups[1]
    assert f"folders such as {name}" in inspect(data)["groups_from"]


def test_pictures_of_one_fixed_scene_are_no_copies(tmp_path):
    scene = np.asarray(blob(0)) // 2 + 60
    for number in range(60):
        noise = np.random.default_rng(number).integers(0, 12, scene.shape, dtype="uint8")
        save(Image.fromarray(scene + noise), tmp_path / "xy"[number % 2] / f"{number}.png")
    assert inspect(mbdg_repro.load(tmp_path))["copies"] == []


def test_real_photographs_match_their_copies_and_no_other(real_data, tmp_path):
    files = sorted(real_data("aerial").glob("*/*/*"))[::6]
    for number, file in enumerate(files):
        image = Image.open(file)
        save(image, tmp_path / "xy"[number % 2] / f"{number}.png")
        save(image.resize((80, 70)), tmp_path / "xy"[number % 2] / f"{number}.jpg", quality=85)
    found = inspect(mbdg_repro.load(tmp_path))["copies"]
    assert all(first[:-3] == second[:-3] for first, second in found)
    assert len(found) >= 0.98 * len(files)
