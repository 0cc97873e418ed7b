"""Input that could give a wrong answer in silence gives the right one, a warning or a refusal."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import small, train
from image_sets import picture, save, write_csv, write_folder
from PIL import Image

import mbdg_repro
from mbdg_repro import InputError, RunError
from mbdg_repro.experiments.runs import loop
from mbdg_repro.experiments.store import checkpoints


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


def test_twelve_bits_in_sixteen_are_refused_until_white_is_given(folder, tmp_path):
    for path in folder.rglob("*.png"):
        save(grey := Image.open(path).convert("L"), path)
        deep = (np.asarray(grey) * (4095 / 255)).round().astype(np.uint16)
        save(Image.fromarray(deep), tmp_path / "deep" / path.relative_to(folder))
    with pytest.raises(InputError, match=r"16-bit images of day, dusk, night .*--white 4095"):
        small(mbdg_repro.load(tmp_path / "deep"), "erm")
    data = mbdg_repro.load(tmp_path / "deep", white=4095)
    assert data.fingerprint == mbdg_repro.load(folder).fingerprint
    run = mbdg_repro.open_run(train(small(data, "erm"), data).path)
    plain = train(small(data, "erm", trial=0), data).predict(folder)
    assert run.predict(tmp_path / "deep")["probability"].equals(plain["probability"])
    own = mbdg_repro.load(tmp_path / "deep", white="own").domain("day", 0, 12).train.images()
    assert own.amax(dim=(1, 2, 3)).min() > 0.9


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


def domainbed_rows(target, score, steps=(0, 100), **own):
    """The last step is the best on validation, and has `score` on the target."""
    arguments = {"algorithm": "ERM", "dataset": "D", "test_envs": [target], "hparams_seed": 0}
    for step in steps:
        row = {"args": arguments | {"trial_seed": 0} | own, "step": step}
        for env in range(2):
            row[f"env{env}_in_acc"] = (score if step else 0.1) if env == target else 0.99
            row[f"env{env}_out_acc"] = 0.9 if step else 0.5
        yield json.dumps(row) + "\n"


def test_domainbed_runs_in_one_file_and_a_forks_variants_stay_apart(tmp_path):
    runs = [
        (0, 0.6, "a", 0),
        (1, 0.7, "a", 0),
        (0, 0.8, "b", 0),
        (0, 0.4, "a", 1),
        (1, 0.5, "c", 1),
    ]
    lines = [
        line
        for n, (target, score, mode, trial) in enumerate(runs)
        for line in domainbed_rows(target, score, mode=mode, trial_seed=trial, job_id=n)
    ]
    (tmp_path / "results.jsonl").write_text("".join(lines))
    numbers = mbdg_repro.table(tmp_path, "training-domain")[0].numbers
    means = numbers.query("kind == 'domain'").set_index(["label", "domain"])["mean"].dropna()
    assert means.to_dict() == {
        ("ERM [mode=a]", "env0"): 50,
        ("ERM [mode=a]", "env1"): 70,
        ("ERM [mode=b]", "env0"): 80,
        ("ERM [mode=c]", "env1"): 50,
    }


def test_an_empty_validation_split_names_its_domain(tmp_path, home, caplog):
    mbdg_repro.fit(write_folder(tmp_path / "few", count=2), "erm", "night", profile="smoke")
    assert "validation split of day, dusk is empty" in caplog.text
    with pytest.raises(InputError, match="validation images of day, dusk"):
        mbdg_repro.table(home)
    assert "lacks validation images of night" in mbdg_repro.table(home, "oracle")[0].notes[-1]


@pytest.mark.parametrize(
    "setting",
    [
        "pixels=100000",
        "batch_size=10000000",
        "width=100000",
        "learning_rate=1e40",
        "dual_step=1e40",
        "generator.width=100000",
    ],
)
def test_a_setting_over_its_limit_is_refused_at_once(folder, home, cli, setting):
    code, _, error = cli("train", folder, "--algorithm=mbdg", "--profile=smoke", "--set", setting)
    assert code == 2 and f"{setting.split('=')[0]}=" in error and "over the limit" in error
    assert not home.exists()


def test_running_out_of_memory_names_the_settings(folder, monkeypatch):
    monkeypatch.setattr(loop.Loop, "_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match="Lower batch_size, pixels or width"):
        mbdg_repro.fit(folder, "erm", profile="smoke")


def test_weights_that_may_not_be_read_get_a_message(folder, monkeypatch):
    def forbid(path):
        raise PermissionError(13, "Permission denied")

    run = mbdg_repro.fit(folder, "erm", profile="smoke")
    monkeypatch.setattr(checkpoints.zipfile, "ZipFile", forbid)
    with pytest.raises(InputError, match=r"Cannot read .*weights\.pt: Permission denied"):
        run.model()


def test_a_class_with_an_equals_sign_can_be_mapped(tmp_path, cli):
    root = write_folder(tmp_path / "set", classes=["n=1", "n=2", "x"])
    renames = ["--map-class=n=1=one", "--map-class=n=2=m=2", "--map-class=x=y=0"]
    assert json.loads(cli("inspect", root, "--json", *renames)[1])["classes"] == [
        "m=2",
        "one",
        "y=0",
    ]
