import pytest
import timm
import torch
from helpers import small, train
from image_sets import write_camelyon17, write_fmow

import mbdg_repro
from mbdg_repro import InputError

TINY = "test_resnet"


@pytest.fixture
def pretrained(monkeypatch):
    """Stands in for the hub: a small timm model with recognisable weights."""
    source = timm.create_model(TINY, num_classes=0).eval()
    source.bn1.running_mean.fill_(0.25)
    create = timm.create_model

    def hub(name, pretrained, **options):
        return source if pretrained else create(name, **options)

    monkeypatch.setattr(timm, "create_model", hub)
    return source


def test_training_starts_from_the_weights_and_normalises_for_them(folder, pretrained):
    data = mbdg_repro.load(folder)
    model = train(small(data, "erm", backbone=TINY, learning_rate=1e-12), data).model()
    images, config = torch.rand(2, 3, 24, 24), pretrained.pretrained_cfg
    mean, deviation = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = pretrained((images - mean) / deviation)
    torch.testing.assert_close(model.classifier.featurizer(images), expected)


@pytest.mark.parametrize("frozen", [True, False])
def test_frozen_batch_norm_keeps_its_statistics_and_trains_its_scale(folder, pretrained, frozen):
    data = mbdg_repro.load(folder)
    model = train(small(data, "erm", backbone=TINY, freeze_batch_norm=frozen), data).model()
    norm = model.classifier.featurizer.network.model.bn1
    assert (norm.running_mean == 0.25).all() == frozen
    assert not torch.equal(norm.weight, pretrained.bn1.weight)


def test_frozen_stages_keep_their_weights_and_the_later_ones_train(folder, pretrained):
    data = mbdg_repro.load(folder)
    model = train(small(data, "erm", backbone=TINY, frozen_stages=2), data).model()
    before = dict(pretrained.named_parameters())
    after = model.classifier.featurizer.network.model.named_parameters()
    moved = {name.split(".")[0] for name, value in after if not torch.equal(value, before[name])}
    assert moved == {"layer2", "layer3", "layer4"}


def test_only_the_profiles_pretrained_backbone_is_frozen_unasked(folder):
    data = mbdg_repro.load(folder)
    changes = [
        {},
        {"backbone_weights": "random"},
        {"backbone": "convnet"},
        {"backbone": "resnet50"},
    ]
    specs = [mbdg_repro.plan(data, "erm", data.domains[0], settings=each) for each in changes]
    assert [spec.frozen_stages for spec in specs] == [2, 0, 0, 0]
    with pytest.raises(InputError, match="needs a timm backbone"):
        small(data, "erm", frozen_stages=1)
    with pytest.raises(InputError, match="has 5 stages"):
        small(data, "erm", backbone=TINY, backbone_weights="random", frozen_stages=6)


def test_freezing_a_backbone_without_named_stages_is_refused(folder, pretrained, monkeypatch):
    monkeypatch.delattr(type(pretrained), "group_matcher")
    data = mbdg_repro.load(folder)
    with pytest.raises(InputError, match="names no stages"):
        small(data, "erm", backbone=TINY, frozen_stages=1)


def test_missing_weights_are_an_error_before_anything_trains(folder, home):
    data = mbdg_repro.load(folder)
    # timm has this architecture and no weights for it, so nothing is asked of the network.
    name = next(n for n in timm.list_models("resnet*") if not timm.is_model_pretrained(n))
    with pytest.raises(InputError, match="backbone_weights=random"):
        train(small(data, "mbdg", backbone=name), data)
    assert not (home / "runs").exists()


@pytest.mark.parametrize(
    ("name", "message"), [("resnet_50", "Did you mean resnet50"), ("resnet50.tv", "tv_in1k")]
)
def test_an_unknown_backbone_is_refused(folder, name, message):
    with pytest.raises(InputError, match=message):
        small(mbdg_repro.load(folder), "erm", backbone=name)


def test_the_paper_profile_follows_each_protocol(data_folder):
    write_camelyon17(data_folder)
    write_fmow(data_folder)
    expected = {
        "camelyon17": ("resnet50.tv_in1k", "pretrained", True, 224, "domainbed"),
        "camelyon17-wilds": ("densenet121.tv_in1k", "random", False, 96, "none"),
        "fmow-wilds": ("densenet121.tv_in1k", "pretrained", False, 224, "none"),
    }
    for name, protocol in expected.items():
        s = mbdg_repro.plan(mbdg_repro.load(name), "mbdg", profile="paper")
        assert (
            s.backbone,
            s.backbone_weights,
            s.freeze_batch_norm,
            s.pixels,
            s.augmentation,
        ) == protocol
