import gzip
import struct

import numpy as np
import pytest
import torch
from helpers import small, train

import mbdg_repro
from mbdg_repro import InputError, MissingDataError
from mbdg_repro.core.networks.classifiers import ConvNet
from mbdg_repro.experiments.datasets import Sources, digits


@pytest.fixture
def mnist_folder(tmp_path, monkeypatch):
    """Nine random images in torchvision's layout, packed."""
    monkeypatch.setattr(digits, "PARTS", {"train": 6, "t10k": 3})
    monkeypatch.setenv("MBDG_DATA", str(tmp_path))
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part, n in digits.PARTS.items():
        images = struct.pack(">4I", 2051, n, 28, 28) + np.random.default_rng(n).bytes(n * 784)
        labels = struct.pack(">2I", 2049, n) + bytes(range(n))
        (raw / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (raw / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return raw


def test_packed_and_unpacked_files_are_the_same_data_and_nothing_is_written(mnist_folder):
    files = sorted(mnist_folder.iterdir())
    packed = mbdg_repro.load("rotated-mnist")
    assert sorted(mnist_folder.iterdir()) == files
    assert packed.digits.labels.tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2]
    for path in files:
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    assert mbdg_repro.load("rotated-mnist").fingerprint == packed.fingerprint


def test_a_cut_off_file_is_named(mnist_folder):
    path = mnist_folder / "train-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=r"Cannot read .*train-images"):
        mbdg_repro.load("colored-mnist")


def test_missing_mnist_says_how_to_get_it_and_does_not_fall_back(tmp_path, monkeypatch):
    monkeypatch.setenv("MBDG_DATA", str(tmp_path))
    with pytest.raises(MissingDataError, match=r"MNIST is missing.*download"):
        mbdg_repro.load("colored-mnist")


def test_a_run_is_refused_other_data_than_it_was_planned_on(colored, mnist_folder):
    with pytest.raises(InputError, match="planned on colored-mnist-5k"):
        train(small(colored, "erm"), mbdg_repro.load("colored-mnist"))


def test_full_mnist_has_domainbeds_sizes(real_data):
    real_data("MNIST")
    data = mbdg_repro.load("colored-mnist")
    domains = [data.domain(name, 0, 7) for name in data.domains]
    assert [len(d.train) + len(d.validation) for d in domains] == [23_334, 23_333, 23_333]
    assert [len(d.validation) for d in domains] == [4_666] * 3


@pytest.mark.parametrize(("name", "agreement"), [("+90%", 0.9), ("+80%", 0.8), ("-90%", 0.1)])
def test_colour_follows_the_noisy_label(colored, name, agreement):
    split = colored.domain(name, 0, 28).train
    dealt = colored.dealt(name, 0)[split.rows].numpy()
    images, labels = split.images(), split.labels.numpy()
    assert images.amax(dim=(2, 3)).amin(dim=1).max() == 0
    np.testing.assert_allclose(255 * images.sum(dim=1), colored.digits.images[dealt], atol=1e-3)
    colours = images.sum(dim=(2, 3)).argmax(dim=1).numpy()
    assert np.mean(colours == labels) == pytest.approx(agreement, abs=0.035)
    assert np.mean((colored.digits.labels[dealt] < 5) == labels) == pytest.approx(0.75, abs=0.035)


@pytest.mark.parametrize("angle", [15, 45, 75])
def test_digits_turn_counter_clockwise_by_their_domains_angle(rotated, angle):
    dot = torch.zeros(1, 28, 28, dtype=torch.uint8)
    dot[0, 13:15, 22:24] = 255
    turned = rotated.render(dot, torch.zeros(1), str(angle), None)[0][0, 0].double()
    place = torch.arange(28) - 13.5
    right, up = (turned * place).sum(), -(turned * place[:, None]).sum()
    assert torch.atan2(up, right).rad2deg().item() == pytest.approx(angle, abs=1)


def test_every_digit_is_in_exactly_one_split(rotated):
    positions = []
    for name in rotated.domains:
        domain = rotated.domain(name, 3, 14)
        for split in (domain.train, domain.validation):
            positions += rotated.dealt(name, 3)[split.rows].tolist()
    assert sorted(positions) == list(range(5000))


def test_batches_depend_on_trial_and_step_alone(colored):
    def images(trial, step):
        torch.seed()
        domains = [colored.domain(name, trial, 14) for name in colored.domains[:2]]
        return Sources(domains, trial).batch(step, 8).images

    assert torch.equal(images(0, 5), images(0, 5))
    assert not torch.equal(images(0, 5), images(0, 6))
    assert not torch.equal(images(0, 5), images(1, 5))


def test_partners_are_other_training_digits_of_the_same_class(rotated):
    domains = [rotated.domain(name, 0, 14) for name in rotated.domains[:-1]]
    known = {
        image.numpy().tobytes(): (label, position)
        for d in domains
        for image, label, position in zip(
            d.train.images(), d.train.labels, rotated.dealt(d.name, 0)[d.train.rows], strict=True
        )
    }
    batch = Sources(domains, 0, partners=True).batch(0, 400)
    for image, partner, label in zip(batch.images, batch.partners, batch.labels, strict=True):
        partner_label, partner_digit = known[partner.numpy().tobytes()]
        assert partner_label == label
        assert partner_digit != known[image.numpy().tobytes()][1]


@pytest.mark.parametrize(("channels", "count"), [(1, 370_560), (2, 371_136)])
def test_convnet_has_domainbeds_parameter_count(channels, count):
    assert sum(weight.numel() for weight in ConvNet(channels, 64).parameters()) == count
