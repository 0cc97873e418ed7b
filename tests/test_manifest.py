import pytest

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
