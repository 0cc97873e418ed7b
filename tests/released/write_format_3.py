"""Writes format-3/. Run it with the package at commit eb39138 on the path."""

import json
from pathlib import Path

import torch

import mbdg_repro

folder = Path(__file__).with_name("format-3")
torch.manual_seed(0)
images = torch.rand(2, 2, 8, 8).round(decimals=2)
G = mbdg_repro.learn_transformation([images], 20, seen="north", pixels=8, width=2)
G.save(folder / "G.safetensors")
codes = G.draw_codes(2)
kept = {"images": images, "codes": codes, "outputs": G(images, codes)}
rounded = {name: values.double().round(decimals=6).tolist() for name, values in kept.items()}
(folder / "G.json").write_text(json.dumps(rounded) + "\n", encoding="utf-8")

nn = torch.nn
pooled = [nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
model = nn.Sequential(*pooled, nn.Linear(16, 3))
objectives = [
    mbdg_repro.MBDGObjective(model, nn.BatchNorm2d(3), dual_step="auto"),
    mbdg_repro.DDGObjective(model[:-1], model[-1], 3, 8),
]
shapes = [{k: list(v.shape) for k, v in each.state_dict().items()} for each in objectives]
(folder / "objectives.json").write_text(json.dumps(shapes) + "\n", encoding="utf-8")
