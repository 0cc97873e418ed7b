"""Writes format-1-images/, a store of runs on image files, with the package of c15ce1e.

MBDG_HOME=tests/released/format-1-images PYTHONPATH=CHECKOUT:tests python THIS_FILE
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import transformers
from image_sets import write_folder
from mbdg_repro.runs import loop

import mbdg_repro

STORED = {"stored_features": True, "augmentation": "none", "transformation": "colour"}
SWIN = {"image_size": 24, "embed_dim": 4, "depths": [1], "num_heads": [1], "window_size": 3}
STOP_AT = 6


def step_or_stop(self, batch, step=loop.Loop._step):
    if batch.step == STOP_AT:
        raise KeyboardInterrupt
    return step(self, batch)


home, scratch = Path(os.environ["MBDG_HOME"]).absolute(), Path(tempfile.mkdtemp())
pets = write_folder(scratch / "pets")
transformers.SwinModel(transformers.SwinConfig(**SWIN)).save_pretrained(scratch / "swin")
transformers.ViTImageProcessor().save_pretrained(scratch / "swin")
answers = {}
for algorithm, settings in [
    ("mbdg", STORED),
    ("erm", {"validate_under": "colour"}),
    ("erm", {"backbone": str(scratch / "swin")}),
]:
    run = mbdg_repro.fit(pets, algorithm, "night", profile="smoke", settings=settings)
    rows = run.predict(pets / "night", probabilities=True)
    answers[run.record.spec.key] = rows["probability:cat"].tolist()
    record = run.path / "record.json"
    record.write_text(record.read_text().replace(str(scratch), "models"))
(home / "answers.json").write_text(json.dumps(answers))

loop.CHECKPOINT_SECONDS, loop.Loop._step = 0, step_or_stop
with suppress(KeyboardInterrupt):
    mbdg_repro.fit(pets, "mbda", "night", profile="smoke", settings=STORED)
for path in [*home.glob("runs/*/lock"), *home.glob(f"runs/*/checkpoint-*{STOP_AT - 1}.pt")]:
    path.unlink()
shutil.rmtree(home / "cache")
