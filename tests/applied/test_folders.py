import os
import shutil
import unicodedata
from pathlib import Path

import pytest
from helpers import small, train
from image_sets import picture, save, write_folder
from PIL import Image

import mbdg_repro
from mbdg_repro import InputError, MissingDataError
from mbdg_repro.applied.images.inspection import inspect
from mbdg_repro.experiments.datasets import cache, catalog, table


def test_a_messy_copy_trains_to_the_same_weights(folder, tmp_path):
    messy = tmp_path / "messy" / "Extra top"
    suffixes = [".BMP", ".tiff", ".PNG"]
    for number, path in enumerate(sorted(folder.rglob("*.png"), reverse=True)):
        name = f"é copy {number}{suffixes[number % 3]}"
        save(Image.open(path), messy / path.parent.relative_to(folder) / name)
    for clutter in (".DS_Store", "day/cat/._0.png", "day/Thumbs.db", "../__MACOSX/day/cat/0.png"):
        (messy / clutter).parent.mkdir(parents=True, exist_ok=True)
        (messy / clutter).write_text("clutter")
    save(picture(1), messy / "day/cat/.ipynb_checkpoints/0.png")
    (messy / "night").rename(tmp_path / "elsewhere")
    (messy / "night").symlink_to(tmp_path / "elsewhere")
    (messy / "day/loop").symlink_to(messy)

    clean, copy = mbdg_repro.load(folder), mbdg_repro.load(messy.parent)
    assert (copy.fingerprint, copy.skipped) == (clean.fingerprint, {})
    first, second = (train(small(data, "erm"), data).record for data in (clean, copy))
    assert first.weights_sha256 == second.weights_sha256


def test_domains_are_optional(folder):
    data = mbdg_repro.load(folder / "day")
    assert (data.domains, data.classes) == (("all",), ("cat", "dog"))
    for algorithm in ("mbdg", "ddg-aug"):
        assert train(small(data, algorithm, ()), data).record.seen == {"all": 8}


def test_a_missing_class_shifts_no_label(folder):
    shutil.rmtree(folder / "dusk" / "cat")
    assert mbdg_repro.load(folder).domain("dusk", 0, 8).train.labels.tolist() == [1] * 4


def test_accents_match_across_spellings(tmp_path):
    for domain, form in [("a", "NFC"), ("b", "NFD")]:
        write_folder(tmp_path / "set", [domain], [unicodedata.normalize(form, "café"), "thé"])
    assert mbdg_repro.load(tmp_path / "set").classes == ("café", "thé")


def test_disagreeing_class_names_are_shown_and_can_be_mapped(folder):
    fingerprint = mbdg_repro.load(folder).fingerprint
    (folder / "dusk" / "dog").rename(folder / "dusk" / "Hund")
    with pytest.raises(InputError, match=r"dusk: Hund, cat\n.*night: cat, dog"):
        mbdg_repro.load(folder)
    for key in ("Hund", "dusk/Hund"):
        assert mbdg_repro.load(folder, class_map={key: "dog"}).fingerprint == fingerprint
    assert mbdg_repro.load(folder, class_map={"Hund": "Hund"}).classes == ("Hund", "cat", "dog")
    with pytest.raises(InputError, match="Hnud"):
        mbdg_repro.load(folder, class_map={"Hnud": "dog"})


def test_real_mismatched_vlcs_gets_a_message(real_data):
    with pytest.raises(InputError, match="caltech: auto, hund, mensch, stuhl, vogel"):
        mbdg_repro.load(real_data("vlcs-mismatched"))


def test_unreadable_images_are_listed_refused_or_skipped_and_recorded(folder):
    (folder / "day/cat/empty.jpg").touch()
    (folder / "day/dog/gone.png").symlink_to("nowhere")
    (folder / "night/dog/0.png").write_bytes((folder / "night/dog/0.png").read_bytes()[:150])
    bad = ["day/cat/empty.jpg", "day/dog/gone.png", "night/dog/0.png"]
    assert [file["path"] for file in inspect(mbdg_repro.load(folder))["skipped"]] == bad
    with pytest.raises(InputError, match=r"(?s)empty\.jpg: the file is empty.*--skip-unreadable"):
        small(mbdg_repro.load(folder), "erm")
    data = mbdg_repro.load(folder, skip_unreadable=True)
    assert list(train(small(data, "erm"), data).record.skipped) == bad


def test_a_stray_image_is_reported_and_changes_nothing(folder):
    fingerprint = mbdg_repro.load(folder).fingerprint
    save(picture(1), folder / "day" / "preview.png")
    data = mbdg_repro.load(folder)
    assert data.fingerprint == fingerprint
    assert data.skipped == {"day/preview.png": "not inside a class folder"}


def test_identical_images_in_two_domains_are_found_across_formats(folder):
    save(Image.open(folder / "day/cat/0.png"), folder / "night/cat/again.bmp")
    shutil.copy(folder / "day/dog/0.png", folder / "day/dog/same domain.png")
    report = inspect(mbdg_repro.load(folder))
    assert report["duplicates"] == [["day/cat/0.png", "night/cat/again.bmp"]]
    assert report["domains"]["night"] == {"cat": 6, "dog": 5}


def test_a_change_of_equal_size_and_date_changes_the_key(folder):
    path = save(picture(1), folder / "day/cat/x.bmp")
    before, stamp = small(mbdg_repro.load(folder), "erm").key, path.stat()
    save(picture(2), path)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert small(mbdg_repro.load(folder), "erm").key != before


def test_images_are_decoded_once_and_only_after_the_settings_are_checked(folder, monkeypatch):
    read, paths = cache.read_image, []
    monkeypatch.setattr(cache, "read_image", lambda *given: paths.append(given) or read(*given))
    with pytest.raises(InputError, match="Unknown setting"):
        small(mbdg_repro.load(folder), "erm", stps=1)
    assert not paths
    for trial in (0, 1):
        data = mbdg_repro.load(folder)
        train(small(data, "erm", trial=trial), data)
    assert len(paths) == 30


def test_a_cut_off_cache_is_rebuilt(folder, home):
    expected = mbdg_repro.load(folder).domain("night", 0, 8).train.images()
    for path in home.glob("cache/*/*/*"):
        path.write_bytes(path.read_bytes()[:50])
    assert mbdg_repro.load(folder).domain("night", 0, 8).train.images().equal(expected)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "holds no images"),
        (["a.png", "b.png"], "not in class folders"),
        (["a/cat/1.png", "b/cat/1.png"], "only the class 'cat'"),
        (["a/x/cat/1.png", "b/y/dog/1.png"], "too deep.*a/x/cat"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, paths, message):
    for path in paths:
        save(picture(0), tmp_path / path)
    with pytest.raises(InputError, match=message):
        mbdg_repro.plan(tmp_path, "erm", profile="smoke")


def test_too_many_domains_are_refused(folder, monkeypatch):
    monkeypatch.setattr(table, "MOST_DOMAINS", 2)
    with pytest.raises(InputError, match="3 domains"):
        mbdg_repro.load(folder)


def test_a_benchmark_is_partial_unless_it_has_the_official_counts(data_folder, monkeypatch):
    with pytest.raises(MissingDataError, match="mbdg-repro download pacs"):
        mbdg_repro.load("pacs")
    domains = list(catalog.OFFICIAL_COUNTS["pacs"])
    write_folder(data_folder / "PACS" / "kfold", domains)
    assert small(mbdg_repro.load("pacs"), "erm").dataset == "pacs-partial"
    monkeypatch.setitem(catalog.OFFICIAL_COUNTS, "pacs", dict.fromkeys(domains, 10))
    assert small(mbdg_repro.load("pacs"), "erm").dataset == "pacs"
    (data_folder / "PACS/kfold/photo/cat/0.png").write_text("damaged")
    assert small(mbdg_repro.load("pacs", skip_unreadable=True), "erm").dataset == "pacs-partial"


@pytest.mark.parametrize("below", ["dog", "site/dog", "test/dog"])
def test_one_class_is_scored_and_not_trained_on(folder, tmp_path, below):
    run = mbdg_repro.fit(folder, "erm", profile="smoke")
    for number in range(4):
        save(picture(number, 220), tmp_path / "new" / below / f"{number}.png")
    hits = run.predict(tmp_path / "new")["label"] == "dog"
    scores = run.evaluate(tmp_path / "new")
    assert (scores["images"].item(), scores["accuracy"].item()) == (4, hits.mean())
    with pytest.raises(InputError, match=r"only the class 'dog'|all marked val or test"):
        mbdg_repro.fit(tmp_path / "new", "erm", profile="smoke")


def test_held_out_images_that_are_also_in_training_are_counted(folder, caplog):
    save(Image.open(folder / "night/cat/0.png"), folder / "day/cat/copy.bmp")
    (folder / "dusk/dog/link.png").symlink_to(folder / "night/dog/1.png")
    run = mbdg_repro.fit(folder, "erm", "night", profile="smoke")
    assert mbdg_repro.open_run(run.path).record.identical == 2
    counts = "in training: 1 of night (target), 1 of night (validation)."
    assert counts in caplog.text
    caplog.clear()
    mbdg_repro.sweep(folder, "erm", "oracle", hold_out="night", profile="smoke", draws=1, trials=1)
    assert counts in caplog.text
    assert mbdg_repro.fit(folder, "erm", None, profile="smoke").record.identical == 0


def test_no_file_that_may_be_an_image_is_dropped_in_silence(folder):
    for name in ("scan.dcm", "photo.CR2", "icon.ico", "no suffix", "0.png.bak"):
        save(picture(1), folder / "day/cat" / name, format="PNG")
    (folder / "day/cat/0.txt").write_text("a box")
    (folder / "day/notes.txt").symlink_to("nowhere")
    reported = {Path(path).name for path in mbdg_repro.load(folder).skipped}
    assert reported == {"scan.dcm", "photo.CR2", "icon.ico", "no suffix", "0.png.bak", "notes.txt"}
    (folder / "site.v2").symlink_to("unmounted")
    with pytest.raises(InputError, match=r"site\.v2 leads nowhere"):
        mbdg_repro.load(folder)


@pytest.mark.parametrize("name", ["8.rgb", "survey.json"])
def test_a_cache_that_is_damaged_at_the_same_size_is_rebuilt(folder, home, name):
    first = mbdg_repro.load(folder)
    expected, fingerprint = first.domain("day", 0, 8).train.images(), first.fingerprint
    (file,) = home.glob(f"cache/*/*/{name}")
    content = file.read_bytes()
    file.write_bytes(content[:14] + b"0" * 8 + content[22:] if "json" in name else content[::-1])
    again = mbdg_repro.load(folder)
    assert again.domain("day", 0, 8).train.images().equal(expected)
    assert again.fingerprint == fingerprint
