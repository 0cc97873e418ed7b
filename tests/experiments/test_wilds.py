import csv
import shutil
from collections import Counter

import pytest
import torch
from helpers import small, train
from image_sets import patch_path, write_camelyon17, write_fmow

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.experiments.runs.scoring import worst_region


def sizes(data):
    domains = [data.domain(name, 0, 8) for name in data.domains]
    return {domain.name: (len(domain.train), len(domain.validation)) for domain in domains}


def test_camelyon17s_two_protocols_have_their_own_names_and_splits(data_folder):
    write_camelyon17(data_folder)
    by_hospital, official = mbdg_repro.load("camelyon17"), mbdg_repro.load("camelyon17-wilds")
    assert (by_hospital.name, official.name) == ("camelyon17-partial", "camelyon17-wilds-partial")
    assert sizes(by_hospital) == {f"hospital-{n}": (8, 2) for n in range(5)}
    training = {f"hospital-{n}": (8, 2) for n in (0, 3, 4)}
    assert sizes(official) == training | {"ood-validation": (0, 10), "test": (10, 0)}
    assert by_hospital.domain("hospital-0", 0, 224).train.images().shape == (8, 3, 224, 224)


def test_the_official_split_trains_nothing_on_its_validation_or_test_hospital(data_folder):
    write_camelyon17(data_folder)
    data = mbdg_repro.load("camelyon17-wilds")
    spec = small(data, "mbdg", ())
    record, generator = train(spec, data).record, train(spec.generator, data).record
    assert list(record.seen) == list(generator.seen) == ["hospital-0", "hospital-3", "hospital-4"]
    assert list(record.evaluations[-1].target) == ["test"]
    assert record.summary()["ood_validation_accuracy"] is not None
    with pytest.raises(InputError, match="official split"):
        small(data, "erm", "hospital-0")


def test_real_camelyon17_metadata_resaved_by_pandas(real_data, monkeypatch, tmp_path):
    source = real_data("camelyon17-metadata/metadata.csv")
    shutil.copytree(source.parent, tmp_path / "camelyon17_v1.0", copy_function=shutil.copyfile)
    monkeypatch.setenv("MBDG_DATA", str(tmp_path))
    rows = list(csv.DictReader(source.read_text().splitlines()))
    listed = mbdg_repro.load("camelyon17-wilds").table.rows
    places = [(row["patient"], row["node"], row["x_coord"], row["y_coord"]) for row in rows]
    assert listed["path"].tolist() == [patch_path(*place) for place in places]
    counts = Counter((row["center"], row["split"]) for row in rows)
    assert (listed["split"] == "train").sum() == sum(counts[center, "0"] for center in "034")
    assert (listed["domain"] == "test").sum() == counts["2", "0"] + counts["2", "1"]


def test_fmow_is_split_by_time(data_folder):
    write_fmow(data_folder)
    data = mbdg_repro.load("fmow-wilds")

    def rows(split):
        return sorted(round(25.5 * image.mean().item()) for image in split.images())

    domains = {name: data.domain(name, 0, 8) for name in data.domains}
    assert {name: (rows(d.train), rows(d.validation)) for name, d in domains.items()} == {
        "2011": ([1], []),
        "2012": ([2], [3]),
        "ood-validation": ([], [6, 7]),
        "test": ([9, 10, 11], []),
    }
    assert data.classes == ("airport", "barn", "zoo")

    run, test = train(small(data, "erm", ()), data), data.domain("test", 0, 24).train
    hits = run.model().predict(test.images()).argmax(dim=1) == test.labels
    in_a_region = test.images().mean(dim=(1, 2, 3)) < 105 / 255
    assert run.record.summary()["worst_region_accuracy"] == hits[in_a_region].min()


def test_worst_region_leaves_out_images_of_no_region():
    hits = torch.tensor([True, True, False, True, False, False])
    assert worst_region(hits, torch.tensor([0, 0, 3, 3, -1, -1])) == 0.5


def test_a_bad_timestamp_is_named_with_its_line(data_folder):
    file = write_fmow(data_folder) / "rgb_metadata.csv"
    file.write_text(file.read_text().replace("2011-05-01T10:00:00Z", "May"))
    with pytest.raises(InputError, match="line 3: timestamp 'May'"):
        mbdg_repro.load("fmow-wilds")
