"""Data as people publish it. Every layout of one dataset must give the same dataset."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from image_sets import picture, save, write_csv

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.applied.images.inspection import inspect
from mbdg_repro.experiments.datasets.decoding import read_image

FOLDERS = [
    "{d}/{c}/{n}.png",
    "top/{d}/{c}/{n}.pnm",
    "{d}/{s}/{c}/{n}.png",
    "{s}/{d}/{c}/{n}.j2k",
    "{d}/{c}/{s}/{n}.png",
    "seg_{s}/{d}/{c}/{n}.png",
    "{d}/images/{c}/{n}.png",
    "{d}/batch{b}/{c}/{n}.png",
    "{d}/{d} shots/{s}/{c}/{n}.png",
    "{d}/{c}/patient {d}{n}/{n}.png",
]


def write(root, items, pattern):
    """Returns the path, class and domain of each item."""
    rows = []
    for n, (d, c) in enumerate(items):
        path = pattern.format(d=d, c=c, n=n, s=("train", "val")[n % 2], b=n % 2)
        save(picture(n), root / path)
        rows.append((path, c, d))
    return rows


def json_lines(file, rows, names):
    file.write_text("".join(json.dumps(dict(zip(names, r, strict=False))) + "\n" for r in rows))


def every_layout(base, items):
    for number, pattern in enumerate(FOLDERS):
        write(base / str(number), items, pattern)
        yield pattern, base / str(number), {}
    write(root := base / "turned", items, "{c}/x/{d}/{n}.png")
    yield "given", root, {"layout": "class/*/domain"}

    rows = write(root := base / "flat", items, "img/{n}.png")
    write_csv(root / "own.csv", ["label", "f", "y", "site"], [("?", *row) for row in rows])
    yield "columns", root / "own.csv", {"columns": {"path": "f", "label": "y", "domain": "site"}}
    write_csv(root / "ids.csv", ["id", "label", "domain"], [(Path(p).stem, *r) for p, *r in rows])
    yield "ids", root / "ids.csv", {}
    json_lines(root / "metadata.jsonl", rows, ["file_name", "label", "domain"])
    yield "json lines", root / "metadata.jsonl", {}
    yield "imagefolder", root, {}

    for name, pattern in {"splits": "{s}/{n}.png", "domains": "{d}/{s}/{n}.png"}.items():
        rows, width = write(root := base / name, items, pattern), 3 if name == "splits" else 2
        for place in {Path(path).parent for path, *_ in rows}:
            own = [(Path(p).name, *r)[:width] for p, *r in rows if Path(p).parent == place]
            write_csv(root / place / "metadata.csv", ["file_name", "label", "domain"][:width], own)
        yield f"imagefolder with {name}", root, {}

    rows = write(root := base / "listed", items, "all/{d}/{c}/{n} copy.png")
    (root / "list.txt").write_text("".join(f"{path}\t{c}\n" for path, c, _ in rows))
    yield "list", root / "list.txt", {}


def names(*choices):
    return st.lists(st.sampled_from(choices), min_size=2, max_size=3, unique=True)


@settings(max_examples=8)
@given(
    names("north", "Süd", "site 3", "2021", "a.b"),
    names("oak", "train", "sea lion", "NA", "a=b", "é"),
    st.randoms(use_true_random=False),
)
def test_every_layout_gives_the_same_images_labels_and_domains(domains, classes, draws):
    items = [(d, c) for d in domains for c in classes for _ in range(draws.randint(2, 3))]
    expected = sorted((d, c, picture(n).tobytes()) for n, (d, c) in enumerate(items))
    with tempfile.TemporaryDirectory() as base, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MBDG_HOME", f"{base}/home")
        fingerprints = set()
        for name, path, options in every_layout(Path(base), items):
            data = mbdg_repro.load(path, **options)
            found = sorted(
                (row.domain, row.label, read_image(data.table.root / row.path).image.tobytes())
                for row in data.readable.itertuples()
            )
            assert (found, data.skipped) == (expected, {}), name
            fingerprints.add(mbdg_repro.load(path, pool_splits=True, **options).fingerprint)
            parities = {"train": 0, "validation": 1}
            splits = dict(zip(data.readable["path"], data.readable["split"], strict=True))
            if "{s}" in name or "imagefolder with" in name:
                assert all(int(Path(p).stem) % 2 == parities[s] for p, s in splits.items()), name
            else:
                assert set(splits.values()) == {""}, name
        assert len(fingerprints) == 1


def made(root, *paths):
    for number, path in enumerate(paths):
        save(picture(number), root / path)
    return root


def crossed(*levels):
    paths = [""]
    for level in levels:
        paths = [f"{path}{name}/" for path in paths for name in level.split()]
    return [f"{path}0.png" for path in paths]


MANY = [f"{n}.png" for n in range(9)]


@pytest.mark.parametrize(
    ("paths", "domains", "skipped"),
    [
        (crossed("train test", "oak pine"), {"all": 4}, 0),
        (crossed("Training_Set Testing_Set", "oak pine"), {"all": 4}, 0),
        (crossed("train2017 val2017", "oak pine"), {"all": 4}, 0),
        (crossed("train", "oak pine") + [f"test/{n}" for n in MANY], {"all": 2}, 9),
        (crossed("a b", "oak pine") + [f"test/{n}" for n in MANY], {"a": 2, "b": 2}, 9),
        (crossed("a b", "train", "oak pine") + [f"a/test/{n}" for n in MANY], {"a": 2, "b": 2}, 9),
        (crossed("a", "train val", "oak pine") + crossed("b", "oak pine"), {"a": 4, "b": 2}, 0),
        (crossed("a", "raw", "oak pine") + crossed("b c", "oak pine"), dict.fromkeys("abc", 2), 0),
        (crossed("test1 test2", "oak pine"), {"test1": 2, "test2": 2}, 0),
    ],
)
def test_splits_are_neither_domains_nor_classes(tmp_path, paths, domains, skipped):
    report = inspect(mbdg_repro.load(made(tmp_path / "set", *paths)))
    assert report["classes"] == ["oak", "pine"] and len(report["skipped"]) == skipped
    assert {name: sum(counts.values()) for name, counts in report["domains"].items()} == domains


@pytest.mark.parametrize(
    ("paths", "cause", "layout", "classes"),
    [
        (crossed("a b", "oak pine", "leaf bark"), "more than one level", "domain/class", 2),
        (crossed("oak pine test"), "a class or unlabelled", "class", 3),
        (crossed("a b", "train test full", "oak pine"), "look like splits", "domain/*/class", 2),
        (crossed("a b", "oak pine") + [f"x/{n}" for n in MANY], "in two ways", "class", 3),
    ],
)
def test_two_readings_are_refused_until_a_layout_is_given(tmp_path, paths, cause, layout, classes):
    with pytest.raises(InputError, match=f"{cause}.*--layout"):
        mbdg_repro.load(made(tmp_path / "set", *paths))
    assert len(mbdg_repro.load(tmp_path / "set", layout=layout).classes) == classes


def test_inspect_says_how_it_read_the_folders(tmp_path, cli):
    root = made(tmp_path / "set", *crossed("a b", "train val", "oak pine"))
    printed = cli("inspect", root)[1]
    assert "DOMAIN/CLASS/IMAGE.\nIts own split is kept: train 4, validation 4." in printed


def test_metadata_beside_class_folders_must_agree_with_them(folder):
    fingerprint = mbdg_repro.load(folder).fingerprint
    paths = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.png"))
    write_csv(folder / "metadata.csv", ["file_name", "label"], [(p, "cat" in p) for p in paths])
    assert mbdg_repro.load(folder).fingerprint == fingerprint
    write_csv(folder / "metadata.csv", ["file_name", "label"], [(p, "0" in p) for p in paths])
    with pytest.raises(InputError, match="two ways"):
        mbdg_repro.load(folder)


def test_lists_that_number_the_classes_differently_are_refused(tmp_path):
    made(tmp_path, *(paths := crossed("a b", "oak pine")))
    (file := tmp_path / "l.txt").write_text("\n".join(map("{} {}".format, paths, [0, 1, 1, 0])))
    with pytest.raises(InputError, match="oak has the label 0 in a, 1 in b"):
        mbdg_repro.load(file)
    rows = mbdg_repro.load(file, class_map={"b/0": "1", "b/1": "0"}).table.rows
    assert rows["label"].tolist() == ["0", "1", "0", "1"]


def test_an_id_that_fits_two_files_is_refused(tmp_path):
    made(tmp_path, "images/1.png", "masks/1.png")
    write_csv(tmp_path / "l.csv", ["image", "label"], [("1", "oak")])
    with pytest.raises(InputError, match=r"images/1\.png or masks/1\.png"):
        mbdg_repro.load(tmp_path / "l.csv")


def test_the_published_cases(real_data, cli):
    cases = json.loads(real_data("layouts/expected.json").read_text())
    for name, case in cases.items():
        root = real_data(f"layouts/{name}")
        if "open" in case:
            code, out, said = cli("inspect", root / case["open"], "--json", *case.get("flags", []))
        elif "train" in case:
            flags = ["--algorithm=erm", "--profile=smoke", "--hold-out", case["hold_out"]]
            code, out, said = cli("train", root, *flags, "--json")
        else:
            code, out, said = cli("table", root, "--selection=training-domain", "--format=csv")
        if code and "or_message" in case:
            assert code == 2 and all(word in said for word in case["or_message"]), name
            continue
        assert code == 0 and all(word in out for word in case.get("message", [])), name
        assert all(f",{mean:.4f}," in out for mean in case.get("means", [])), name
        if "open" in case:
            found = json.loads(out)
            found["images"] = sum(sum(each.values()) for each in found["domains"].values())
            found |= {"class_count": len(found["classes"]), "skipped": len(found["skipped"])}
            assert all(found[key] == case[key] for key in case.keys() & found.keys()), name
