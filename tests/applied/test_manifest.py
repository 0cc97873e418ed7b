import unicodedata

import pytest
from image_sets import picture, save, write_csv, write_folder

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.applied.images.layouts import sheets


def clean_text(folder):
    paths = sorted(path.relative_to(folder) for path in folder.rglob("*.png"))
    return "path,label,domain\n" + "".join(f"{p},{p.parts[1]},{p.parts[0]}\n" for p in paths)


def load(folder, content):
    (folder / "list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return mbdg_repro.load(folder / "list.csv")


CHANGES = {
    "none": lambda text: text,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "Windows title": lambda text: f"Légende, août\n\n{text}".encode("cp1252"),
    "header": lambda text: text.replace("path,label,domain", " File Name ,CLASS,Domain"),
    "blank rows": lambda text: text.replace("\n", "\n,,\n\n"),
    "backslashes": lambda text: text.replace("/", "\\"),
    "spaces and an empty column": lambda text: text.replace(",", " , ").replace("\n", ",\n"),
    "pasted twice": lambda text: text + text,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_manifest_as_people_save_it_equals_the_folder(folder, change):
    data = load(folder, CHANGES[change](clean_text(folder)))
    assert data.fingerprint == mbdg_repro.load(folder).fingerprint


def test_labels_stay_text_and_domains_are_optional(folder):
    rows = [f"day/cat/{n}.png,{label}" for n, label in enumerate(["01", "1", "NA", '"a,b"'])]
    data = load(folder, "\n".join(["path,label", *rows]))
    assert (data.classes, data.domains) == (("01", "1", "NA", "a,b"), ("all",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.png,cat\n", "no header"),
        ("path,label\n", "no labelled images"),
        ("title\npath,label\na.png,cat\nb.png,\n", "line 4: no label"),
        ("path,label\na,b.png,cat\n", "line 2: more cells"),
        ('path,label\na.png,"cat\nb.png,dog\n', "spans lines"),
        ("path,label,domain\na.png,cat,x\nb.png,dog,\n", "line 3: no domain"),
        ("path,label\na.png,cat\na.png,dog\n", "lines 2 and 3"),
        ("path,label,Label\na.png,cat,dog\n", "two columns named label"),
        ("path,label,domain\na.png,cat,day\nb.png,dog,Day\n", "domains 'day' and 'Day'"),
        ("path,label\na.png,cat\nb.png,Cat\n", "classes 'Cat' and 'cat'"),
        (b"PK\x03\x04", "spreadsheet"),
    ],
)
def test_a_bad_manifest_names_the_cause(folder, content, message):
    with pytest.raises(InputError, match=message):
        load(folder, content)


def test_a_missing_file_is_named(folder):
    data = load(folder, clean_text(folder) + "day/cat/gone.png,cat,day\n")
    assert data.skipped == {"day/cat/gone.png": "No such file or directory"}


def test_too_many_rows_are_refused(folder, monkeypatch):
    monkeypatch.setattr(sheets, "MOST_ROWS", 29)
    with pytest.raises(InputError, match="over 29 rows"):
        load(folder, clean_text(folder))


@pytest.mark.parametrize("images", ["", "images", "data/kfold"])
@pytest.mark.parametrize("suffix", [".png", ""])
def test_a_list_finds_the_images_beside_its_folder(tmp_path, images, suffix):
    root = write_folder(tmp_path / "set" / images)
    rows = [(file.relative_to(root), file.parent.name) for file in root.glob("*/*/*.png")]
    lines = [f"{path.with_suffix(suffix)},{label},{path.parts[0]}" for path, label in rows]
    file = tmp_path / "set/splits/all.csv"
    expected = mbdg_repro.load(root).fingerprint
    file.parent.mkdir()
    file.write_text("\n".join(["path,label,domain", *lines]))
    assert mbdg_repro.load(file).fingerprint == expected
    write_folder(tmp_path / "set/masks")
    with pytest.raises(InputError, match="may start from"):
        mbdg_repro.load(file)


def manifest(folder, notes, suffix=".png"):
    paths = sorted(path.relative_to(folder).with_suffix("") for path in folder.rglob("*.png"))
    lines = [
        f"{p}{suffix},{p.parts[1]},{p.parts[0]},{notes.get(n, '')}" for n, p in enumerate(paths)
    ]
    (folder / "l.csv").write_text("\n".join(["path,label,domain,notes", *lines]))
    return folder / "l.csv"


@pytest.mark.parametrize("suffix", [".png", ""])
@pytest.mark.parametrize("notes", [{22: '"blurry'}, {22: '"blurry', 25: 'about 5"'}])
def test_a_stray_quote_swallows_no_row(folder, notes, suffix):
    with pytest.raises(InputError, match=r"line 24: .*Close its quote"):
        mbdg_repro.load(manifest(folder, notes, suffix))


def test_a_note_may_still_span_lines(folder):
    assert (
        len(mbdg_repro.load(manifest(folder, {3: '"dark,\nwet, cold, far, dim"'})).readable) == 30
    )


def test_a_file_counts_once_however_its_path_is_spelt(folder, caplog):
    save(picture(77), folder / "day/cat/é.png")
    (folder / "linked").symlink_to("day")
    decomposed = unicodedata.normalize("NFD", "day/cat/é.png")
    spellings = ["day//cat/é.png", "night/../day/cat/é.png", folder / "day/cat/é.png"]
    spellings += ["linked/cat/é.png", decomposed, "day/cat/é"]
    rows = [("day/dog/0.png", "dog"), ("day/cat/é.png", "cat")]
    write_csv(folder / "l.csv", ["path", "label"], rows + [(each, "cat") for each in spellings])
    assert len(mbdg_repro.load(folder / "l.csv").readable) == 2 and "6 rows" in caplog.text
    for spelling in spellings:
        write_csv(folder / "l.csv", ["path", "label"], [*rows, (spelling, "dog")])
        with pytest.raises(InputError, match="lines 3 and 4"):
            mbdg_repro.load(folder / "l.csv")
