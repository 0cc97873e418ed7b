"""Backbones in the Hub's layout. Small random models stand in, so nothing is fetched."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
import transformers
from helpers import small, train
from timm.models._hub import save_for_hf

import mbdg_repro
from mbdg_repro import InputError

MEAN, DEVIATION = [0.1, 0.2, 0.3], [0.5, 0.4, 0.3]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = SIZES | {"intermediate_size": 16, "image_size": 16, "patch_size": 8}
MODELS = {
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT)),
    "dinov2 with a head": lambda: transformers.Dinov2ForImageClassification(
        transformers.Dinov2Config(**VIT)
    ),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VIT)),
    "clip": lambda: transformers.CLIPModel(
        transformers.CLIPConfig(vision_config=VIT, text_config=SIZES)
    ),
    "resnet": lambda: transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ),
}
IMAGES = torch.rand(3, 3, 24, 24, generator=torch.Generator().manual_seed(0))
INPUTS = (IMAGES - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(DEVIATION).view(3, 1, 1)


def saved(name, path):
    (model := MODELS[name]().eval()).save_pretrained(path)
    normalisation = {"image_mean": MEAN, "image_std": DEVIATION}
    (path / "preprocessor_config.json").write_text(json.dumps(normalisation))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_folders_model_keeps_its_weights_and_outlives_the_folder(folder, tmp_path, name):
    source, data = saved(name, tmp_path / "model"), mbdg_repro.load(folder)
    run = train(small(data, "erm", backbone=tmp_path / "model", learning_rate=1e-12), data)
    shutil.rmtree(tmp_path / "model")
    model = mbdg_repro.open_run(run.path).model()

    if name == "resnet":
        expected = source(INPUTS).pooler_output.flatten(1)
    else:
        vision = source.vision_model if name == "clip" else source.base_model
        tokens = vision(INPUTS, interpolate_pos_encoding=True).last_hidden_state
        expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1)
    torch.testing.assert_close(model.classifier.featurizer(IMAGES), expected)
    run.export(tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(exported(IMAGES), model.predict(IMAGES))
    assert exported.to("meta")(IMAGES.to("meta")).is_meta


def test_a_folder_in_timms_format(folder, tmp_path):
    source, data = timm.create_model("test_vit", num_classes=0).eval(), mbdg_repro.load(folder)
    safetensors.torch.save_file(source.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "test_vit", "pretrained_cfg": {"mean": MEAN, "std": DEVIATION}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = small(data, "erm", backbone=str(tmp_path), learning_rate=1e-12, pixels=32)
    network = train(spec, data).model().classifier.featurizer.network
    torch.testing.assert_close(network.model.blocks.state_dict(), source.blocks.state_dict())
    assert network.mean.flatten().tolist() == pytest.approx(MEAN)


def timm_folder(path, architecture, weights, **about):
    path.mkdir()
    safetensors.torch.save_file(weights, path / "model.safetensors")
    usual = {"mean": MEAN, "std": DEVIATION} | about
    (path / "config.json").write_text(
        json.dumps({"architecture": architecture, "pretrained_cfg": usual})
    )
    return path


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: {f"model.{k}": v for k, v in weights.items()}, "without that prefix"),
        (lambda weights: {k: v for k, v in weights.items() if "layer3" not in k}, "lack layer3"),
        (lambda weights: {k: v for k, v in weights.items() if k != "bn1.bias"}, "lack bn1.bias"),
        (lambda weights: weights | {"layer1.5.conv1.weight": torch.ones(1)}, "a deeper model"),
    ],
)
def test_a_timm_folder_of_other_weights_is_refused(folder, tmp_path, change, cause):
    weights = change(timm.create_model("test_resnet").state_dict())
    path = timm_folder(tmp_path / "model", "test_resnet", weights)
    with pytest.raises(InputError, match=cause):
        mbdg_repro.fit(folder, "erm", backbone=path, profile="smoke")


def test_a_head_is_left_out_of_a_timm_model_that_is_published_with_none(folder, tmp_path):
    name, options = "vit_small_patch14_dinov2", {"depth": 1, "embed_dim": 12}
    source = timm.create_model(name, num_classes=3, **options)
    path = timm_folder(tmp_path / "model", name, source.state_dict())
    config = json.loads((path / "config.json").read_text()) | {"model_args": options}
    (path / "config.json").write_text(json.dumps(config))
    data = mbdg_repro.load(folder)
    run = train(small(data, "erm", backbone=path, learning_rate=1e-12, pixels=28), data)
    found = run.model().classifier.featurizer.network.model.blocks.state_dict()
    torch.testing.assert_close(found, source.blocks.state_dict())


def test_a_timm_folders_stages_are_frozen_and_dropped_as_its_names_are(folder, tmp_path):
    data, weights = mbdg_repro.load(folder), timm.create_model("test_resnet").state_dict()
    path = timm_folder(tmp_path / "model", "test_resnet", weights)
    run = train(small(data, "erm", backbone=path, frozen_stages=2, dropped_stages=1), data)
    shutil.rmtree(path)
    found = run.model().classifier.featurizer.network.model.state_dict()
    moved = {key.split(".")[0] for key in found if not torch.equal(found[key], weights[key])}
    assert moved == {"layer2", "layer3"} and not any("layer4" in key for key in found)


@pytest.mark.parametrize(("tag", "stages"), [("tv_in1k", (2, 1)), (None, (2, 1)), ("a1", (0, 0))])
def test_a_copy_of_the_profiles_backbone_has_the_profiles_stages(folder, tmp_path, tag, stages):
    path = timm_folder(tmp_path / "model", "resnet18", {}, tag=tag)
    settings = {"backbone": path, "augmentation": "none"}
    spec = mbdg_repro.plan(folder, "erm", profile="finetune", settings=settings)
    assert (spec.frozen_stages, spec.dropped_stages) == stages


def test_a_folder_is_named_by_its_content_and_works_in_a_sweep(folder, tmp_path):
    data, first = mbdg_repro.load(folder), tmp_path / "first"
    saved("dinov2", first)
    spec = small(data, "erm", backbone=first)
    second = shutil.copytree(first, tmp_path / "second")
    assert small(data, "erm", backbone=second).key == spec.key
    saved("dinov2", first)
    assert small(data, "erm", backbone=first).key != spec.key
    with pytest.raises(InputError, match="has changed or moved"):
        train(spec, data)

    options = {"profile": "foundation", "trials": 1, "workers": 1, "hold_out": "day"}
    settings = {"backbone": str(second), "pixels": 24, "steps": 300}
    result = mbdg_repro.sweep(data, "erm", "training-domain", settings=settings, **options)
    assert not result.failures and result.records[0].target_accuracy == 1


def cached(cache, commit, model):
    """As the Hub's client leaves lab/tiny on disk, with `commit` as its main branch."""
    repository = cache / "models--lab--tiny"
    source = saved(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return source


@pytest.fixture
def hub_is_down(tmp_path, monkeypatch):
    def download(*_, **__):
        raise OSError("503")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def test_weights_on_disk_serve_without_the_hub_and_a_run_records_their_revision(
    folder, hub_is_down
):
    old, new, data = "a" * 40, "b" * 40, mbdg_repro.load(folder)
    sources = {commit: cached(hub_is_down, commit, "dinov2") for commit in (old, new)}
    for name, commit in {
        "lab/tiny": new,
        f"lab/tiny@{old}": old,
        "hf-hub:lab/tiny@main": new,
    }.items():
        run = train(small(data, "erm", backbone=name, learning_rate=1e-12), data)
        found = run.model().classifier.featurizer.network.model.state_dict()
        torch.testing.assert_close(found, sources[commit].state_dict())
        assert run.record.weights_revision == commit
    with pytest.raises(InputError, match="Cannot fetch lab/typo"):
        train(small(data, "erm", backbone="lab/typo"), data)
    for name in ("timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k"):
        assert small(data, "erm", backbone=name).backbone == "resnet18.a1_in1k"


def test_an_id_is_fetched_at_its_revision(folder, tmp_path, hub_is_down, monkeypatch):
    def download(name, revision, allow_patterns):
        saved("dinov2", tmp_path / name / revision)
        return tmp_path / name / revision

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    run = mbdg_repro.fit(folder, "erm", backbone="lab/other@v2", profile="smoke")
    assert run.record.weights_revision == "v2"


def test_a_timm_name_takes_its_weights_from_the_disk(folder, hub_is_down):
    name, source = "test_resnet.r160_in1k", timm.create_model("test_resnet")
    snapshot = hub_is_down / f"models--timm--{name}/snapshots" / ("c" * 40)
    save_for_hf(source, snapshot, safe_serialization=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    data = mbdg_repro.load(folder)
    run = train(small(data, "erm", backbone=name, learning_rate=1e-12), data)
    found = run.model().classifier.featurizer.network.model.conv1.state_dict()
    torch.testing.assert_close(found, source.conv1.state_dict())
    assert run.record.weights_revision == snapshot.name


def test_an_incomplete_folder_is_refused(folder, tmp_path):
    data, path = mbdg_repro.load(folder), tmp_path / "model"
    with pytest.raises(InputError, match=r"There is no .*config\.json"):
        small(data, "erm", backbone=path)
    weights = saved("dinov2", path).state_dict()
    del weights["layernorm.weight"]
    safetensors.torch.save_file(weights, path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lack layernorm\.weight"):
        train(small(data, "erm", backbone=path), data)
    (path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="image_mean"):
        train(small(data, "erm", backbone=path), data)


def test_a_timm_transformer_trains_and_exports_at_another_size(folder, tmp_path):
    data = mbdg_repro.load(folder)
    run = train(small(data, "erm", backbone="test_vit", backbone_weights="random", pixels=48), data)
    assert run.model().classifier.featurizer.network.model.patch_embed.grid_size == (3, 3)
    run.export(tmp_path / "model.pt2")
    images = torch.rand(3, 3, 48, 48)
    exported = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(exported(images), run.model().predict(images))
