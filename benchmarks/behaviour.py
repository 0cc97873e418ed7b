"""The first steps of every algorithm and every path of the data, as a digest of how we train.

    python benchmarks/behaviour.py

writes them to first_losses.json, which the tests and `make gpu-check` compare with. It refuses
to change a run's numbers unless its revision has risen: see revisions.py in the package.
"""

import csv
import json
import os
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

import mbdg_repro
from mbdg_repro import Run
from mbdg_repro.core.methods import ALGORITHMS
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.tensors import CPU
from mbdg_repro.core.transformations.registry import fixed_transformations
from mbdg_repro.experiments.datasets import Benchmark
from mbdg_repro.experiments.system import home_folder
from mbdg_repro.notebook.example import example_folder, example_with_official_split

RECORDED = Path(__file__).with_name("first_losses.json")
SMALL = {"steps": 3, "batch_size": 4, "precision": "float32", "compile": False}
TOLERANCE = 0.002
"""Between processors, as a share of 0.1 + a term's size."""

Curves = dict[str, list[float]]


def manifest_with(column: str) -> Path:
    values = ["train", "train", "val", "test"] if column == "split" else list("abcdefgh")
    rows = [("path", "label", "domain", column)]
    for number, file in enumerate(sorted(example_folder().rglob("*.png"))):
        domain = file.parts[-3]
        value = values[number % len(values)]
        rows.append((str(file), file.parts[-2], domain, f"{domain} {value}"))
    manifest = home_folder() / f"{column}.csv"
    with manifest.open("w", newline="") as text:
        csv.writer(text).writerows(rows)
    return manifest


@cache
def dataset(name: str) -> Benchmark:
    if name == "noise":  # As many domains and classes as PACS has.
        folder = home_folder() / name
        draws = np.random.default_rng(0)
        for number in range(4 * 7 * 6):
            path = folder / f"domain-{number % 4}" / f"class-{number % 7}" / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(draws.integers(256, size=(224, 224, 3), dtype=np.uint8)).save(path)
        return mbdg_repro.load(folder)
    if name == "official":
        return example_with_official_split()
    if name in ("split", "group"):
        return mbdg_repro.load(manifest_with(name))
    return mbdg_repro.load(example_folder() if name == "images" else f"{name}-mnist-5k")


def fit(device: torch.device, data: str, algorithm: str, **settings: Any) -> Run:
    given = dataset(data)
    options = {"profile": "smoke", "device": str(device), "progress": False}
    held_out = given.official_held_out or given.domains[-1]
    return mbdg_repro.fit(given, algorithm, held_out, settings=SMALL | settings, **options)


def curves_of(device: torch.device, data: str, algorithm: str, **settings: Any) -> Curves:
    """The run is then forgotten, but not its G. So the other device opens that and uses it."""
    run = fit(device, data, algorithm, **settings)
    shutil.rmtree(run.path)
    return run.record.curves


def own_module() -> nn.Module:
    with seeded("own G"):
        return nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sigmoid())


def mirror(images: torch.Tensor) -> torch.Tensor:
    return images.flip(-1)


TIMM = {"backbone": "test_resnet", "backbone_weights": "random"}
RUNS: dict[str, tuple[str, str, dict[str, Any]]] = {
    **{name: ("colored", name, {}) for name in ALGORITHMS},
    # A third of 16 features puts the cut exactly on one, which rounding then keeps or drops.
    "rsc": ("colored", "rsc", {"feature_drop": 0.3}),
    "mbdg, per domain": ("colored", "mbdg-da", {"constraint": "per-domain"}),
    "ddg, as printed": ("rotated", "ddg", {"additions": False, "reading": "printed"}),
    "ddg, AdaIN": ("images", "ddg-aug", {"decoder": "adain"}),
    "ddg, pretrained": ("rotated", "ddg-aug", {"pretrained": True, "keep_detail": True}),
    "timm backbone": ("images", "erm", TIMM),
    "G learned, resized": ("images", "mbdg", {}),
    "G known, colour": ("colored", "mbdg", {"transformation": "known"}),
    "G known, rotation": ("rotated", "mbdg", {"transformation": "known"}),
    **{
        f"G {name}": ("images", "mbda", {"transformation": name})
        for name in fixed_transformations()
    },
    "G colour": ("images", "mbdg", {"transformation": "colour", "dual_step": "auto"}),
    "G colour and zoom": ("images", "mbdg", {"transformation": "colour+zoom"}),
    "stored features": (
        "images",
        "mbdg",
        {"stored_features": True, "augmentation": "none", "transformation": "colour"},
    ),
    "averaged, balanced and turned": (
        "images",
        "erm",
        {"weight_averaging": 0.5, "balance_classes": True, "augmentation": "turns"},
    ),
    "the data's split": ("split", "erm", {}),
    "groups": ("group", "erm", {}),
    "an official split": ("official", "erm", {}),
    "a fast head": (
        "images",
        "erm",
        {"head_rate": 10, "head_scale": 0.01, "schedule": "warm-cosine"},
    ),
    "G own function": ("images", "mbda", {"transformation": mirror}),
    "G own module": ("images", "mbda", {"transformation": own_module()}),
}


def recorded() -> dict[str, Any]:
    return json.loads(RECORDED.read_text(encoding="utf-8"))


def digest_of(name: str) -> dict[str, Any]:
    data, algorithm, settings = RUNS[name]
    record = fit(CPU, data, algorithm, **settings).record
    revisions = [run.revision for run in (record.spec, *record.spec.prerequisites)]
    return {"revisions": revisions, "curves": record.curves}


def difference(found: Curves, expected: Curves) -> float:
    if found.keys() != expected.keys():
        return np.inf
    ours, theirs = (np.array([curves[term] for term in found]) for curves in (found, expected))
    return float((abs(ours - theirs) / (0.1 + abs(theirs))).max())


def record() -> None:
    digests = {name: digest for name, digest in recorded().items() if name in RUNS}
    for name in RUNS:
        new = digest_of(name)
        if name not in digests or new["revisions"] != digests[name]["revisions"]:
            digests[name] = new
        elif difference(new["curves"], digests[name]["curves"]) > TOLERANCE:
            sys.exit(f"{name} trains otherwise than it did. Raise the revision of what changed.")
    rows = (f"{json.dumps(name)}: {json.dumps(digest)}" for name, digest in digests.items())
    RECORDED.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["MBDG_HOME"] = home
        record()
