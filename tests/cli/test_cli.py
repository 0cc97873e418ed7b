import csv
import json

import pytest
from image_sets import write_folder

import mbdg_repro

DIGITS = ("train", "colored-mnist-5k", "--profile", "smoke")


def test_train_prints_one_json_object(cli):
    arguments = ("--algorithm", "mbdg", "--hold-out=-90%", "--set", "steps=3", "--json")
    code, output, progress = cli(*DIGITS, *arguments)
    result = json.loads(output)
    record = mbdg_repro.open_run(result["run"]).record
    assert (code, result["step"]) == (0, 3)
    assert result["target_accuracy"] == record.evaluations[-1].target["-90%"]
    assert result["weights_sha256"] == record.weights_sha256
    assert "MUNIT, trial 0" in progress


def test_a_folder_goes_from_inspect_to_train_to_predict(cli, folder):
    for domain in folder.iterdir():
        (domain / "cat").rename(domain / "=cat()")
    (folder / "day/dog/bad.jpg").write_text("no image")
    report = json.loads(cli("inspect", folder, "--json")[1])
    assert report["domains"]["day"] == {"=cat()": 5, "dog": 5}
    assert [file["path"] for file in report["skipped"]] == ["day/dog/bad.jpg"]
    assert "day/dog/bad.jpg: not an image" in cli("inspect", folder)[1]

    training = ("train", folder, "--algorithm", "erm", "--profile", "smoke", "--set", "steps=40")
    assert cli(*training)[0] == 2
    result = json.loads(cli(*training, "--skip-unreadable", "--json")[1])
    assert result["skipped"] == ["day/dog/bad.jpg"]

    assert cli("predict", result["run"], folder)[:2] == (2, "")
    _, output, _ = cli(
        "predict", result["run"], folder / "night/=cat()/0.png", folder / "night/dog"
    )
    labels = [row["label"] for row in csv.DictReader(output.splitlines())]
    assert labels == ["'=cat()"] + ["dog"] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*DIGITS, "--algorithm", "sgd"), "Choose from"),
        ((*DIGITS, "--algorithm", "erm", "--set", "steps"), "NAME=VALUE"),
        ((*DIGITS, "--algorithm", "erm", "--set", "steps=many"), "steps='many'"),
        (("train", "colored-mnist", "--algorithm", "erm"), "mbdg-repro download mnist"),
        (("inspect", "pac"), "Did you mean 'pacs'"),
        (("inspect", "no/such.csv"), "no folder or manifest"),
        (("predict", "erm-0", "a.png"), "No finished run"),
        (("download", "imagenet"), "Choose from"),
        (("reproduce", "99"), "00_quickstart"),
        (
            ("reproduce", "--profile", "huge"),
            "'smoke', 'laptop', 'foundation', 'finetune', 'scratch', 'gpu' or 'paper'",
        ),
        (("reproduce", "00", "--set", "trail=1"), "Did you mean 'trial'"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(cli, data_folder, arguments, message):
    code, output, error = cli(*arguments)
    assert (code, output) == (2, "")
    assert message in error
    assert error.count("\n") == 1


@pytest.mark.parametrize(
    ("option", "name"), [("--set", "steps"), ("--map-class", "cat"), ("--slurm", "time")]
)
def test_a_name_that_is_given_two_values_is_refused(folder, cli, option, name):
    sweep = ["sweep", folder, "--algorithm=erm", "--selection=oracle", "--dry-run"]
    code, _, error = cli(*sweep, option, f"{name}=1", option, f"{name}=2")
    assert code == 2 and f"gives {name} twice" in error


def test_a_class_with_an_equals_sign_can_be_mapped(tmp_path, cli):
    root = write_folder(tmp_path / "set", classes=["n=1", "n=2", "x"])
    renames = ["--map-class=n=1=one", "--map-class=n=2=m=2", "--map-class=x=y=0"]
    assert json.loads(cli("inspect", root, "--json", *renames)[1])["classes"] == [
        "m=2",
        "one",
        "y=0",
    ]
