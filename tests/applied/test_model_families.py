"""For each family of models that we take, our features are those of its makers' own calls."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers import small
from PIL import Image
from timm.models._hub import save_for_hf
from torchvision.transforms.functional import to_tensor

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.applied.foundation import hub
from mbdg_repro.experiments.backbones.by_name import (
    architecture_of,
    featurizer_for,
    load_pretrained,
)

SIDE = 64
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 16, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
VIT = {name: TEXT[name] for name in list(TEXT)[:4]} | {"image_size": SIDE, "patch_size": 16}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SWIN = {"image_size": SIDE, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}
MOBILEVIT = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 1}
EFFICIENTNET = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
FAMILIES = {
    "vit": (VIT, "ViT", 1),
    "vit_mae": (VIT, "ViT", 1),
    "vit_msn": (VIT, "ViT", 1),
    "deit": (VIT, "DeiT", 2),
    "dinov2": (VIT, "Bit", 1),
    "dinov2_with_registers": (VIT | {"num_register_tokens": 3}, "Bit", 4),
    "dinov3_vit": (VIT | {"num_register_tokens": 2}, "DINOv3ViT", 3),
    "clip": ({"vision_config": VIT, "text_config": TEXT}, "CLIP", 1),
    "siglip": ({"vision_config": VIT, "text_config": TEXT}, "Siglip", None),
    "swin": (SWIN, "ViT", None),
    "swinv2": (SWIN, "ViT", None),
    "beit": (VIT | {"use_absolute_position_embeddings": True}, "Beit", None),
    "resnet": (STAGES | {"embedding_size": 8}, "ConvNext", None),
    "regnet": (STAGES | {"embedding_size": 8, "groups_width": 8}, "ConvNext", None),
    "bit": (STAGES | {"embedding_size": 8, "num_groups": 2}, "Bit", None),
    "convnext": (STAGES | {"num_stages": 2}, "ConvNext", None),
    "convnextv2": (STAGES | {"num_stages": 2}, "ConvNext", None),
    "efficientnet": (EFFICIENTNET, "EfficientNet", None),
    "mobilenet_v1": ({"depth_multiplier": 0.05}, "MobileNetV1", None),
    "mobilenet_v2": ({"depth_multiplier": 0.05}, "MobileNetV2", None),
    "mobilevit": (MOBILEVIT, "MobileViT", None),
    "mobilevitv2": ({"width_multiplier": 0.1, "n_attn_blocks": [1, 1, 1]}, "MobileViT", None),
}
"""Each one's configuration and image processor, and its first patch if it has a class token."""
PICTURES = [
    Image.fromarray(pixels).resize((SIDE, SIDE))
    for pixels in np.random.default_rng(0).integers(0, 255, (4, 5, 5, 3), dtype="uint8")
]
IMAGES = torch.stack([to_tensor(picture) for picture in PICTURES])


def our_features(folder, model):
    """As a stored run builds them: from the JSON of the architecture."""
    spec = small(mbdg_repro.load(folder), "erm", backbone=model, pixels=SIDE)
    network = featurizer_for(spec, 3, architecture=json.loads(json.dumps(architecture_of(spec))))
    load_pretrained(network)
    return network.eval()(IMAGES)


def lively(model):
    """New models give features near zero, which would equal anything."""
    for name, weight in model.named_parameters():
        is_a_scale = weight.ndim == 1 and not name.endswith("bias")
        weight.data.normal_(1 if is_a_scale else 0, 0.2)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    getattr(model, "vision_model", model).train()(IMAGES)
    return model


def test_every_family_is_tried():
    assert set(FAMILIES) == {*hub.WITH_A_CLASS_TOKEN, *hub.POOLED}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_of_transformers(folder, tmp_path, family):
    sizes, processor_name, first_patch = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    lively(transformers.AutoModel.from_config(config)).save_pretrained(tmp_path / "model")
    getattr(transformers, f"{processor_name}ImageProcessor")().save_pretrained(tmp_path / "model")

    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")
    inputs = processor(PICTURES, do_resize=False, do_center_crop=False, return_tensors="pt")
    unmasked = {"mask_ratio": 0.0} if family == "vit_mae" else {}
    model = transformers.AutoModel.from_pretrained(tmp_path / "model", **unmasked)
    output = getattr(model, "vision_model", model)(**inputs)
    if first_patch is None:
        expected = output.pooler_output.flatten(1)
    else:
        tokens = output.last_hidden_state
        expected = torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(dim=1)], dim=1)
    differences = (expected - expected.mean(dim=0)).norm()
    assert (our_features(folder, tmp_path / "model") - expected).norm() < 0.01 * differences


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_vit", {"global_pool": "avg", "depth": 1, "img_size": SIDE}),
        ("test_resnet", {"global_pool": "max", "act_layer": "silu"}),
    ],
)
@torch.no_grad()
def test_a_model_of_timm_keeps_its_arguments(folder, tmp_path, name, arguments):
    source = lively(timm.create_model(name, **arguments)).eval()
    save_for_hf(source, tmp_path / "model", model_args=arguments, safe_serialization=True)
    usual = timm.data.resolve_model_data_config(source)
    mean, deviation = (torch.tensor(usual[key]).view(3, 1, 1) for key in ("mean", "std"))
    maps = source.forward_features((IMAGES - mean) / deviation)
    expected = source.forward_head(maps, pre_logits=True)
    torch.testing.assert_close(our_features(folder, tmp_path / "model"), expected)


def test_a_folder_saved_with_clips_whole_processor(folder, tmp_path):
    config = transformers.AutoConfig.for_model("clip", **FAMILIES["clip"][0])
    transformers.CLIPModel(config).save_pretrained(tmp_path / "model")
    transformers.CLIPImageProcessor().save_pretrained(tmp_path / "model")
    expected = our_features(folder, tmp_path / "model")
    (tmp_path / "model/preprocessor_config.json").unlink()
    whole = transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(), transformers.CLIPTokenizer()
    )
    whole.save_pretrained(tmp_path / "model")
    torch.testing.assert_close(our_features(folder, tmp_path / "model"), expected)


def test_another_family_is_refused_by_name(folder, tmp_path):
    transformers.PoolFormerConfig().save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match="is a poolformer model"):
        our_features(folder, tmp_path / "model")
