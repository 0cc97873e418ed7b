"""Writes format-2/, a store of runs on image files, with the package of 2faaa1a.

MBDG_HOME=tests/released/format-2 PYTHONPATH=CHECKOUT:tests python THIS_FILE
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from helpers import interrupt, small
from image_sets import write_folder
from mbdg_repro.inference import combined
from mbdg_repro.sweeps.launch import Execution
from patients import write_patients

import mbdg_repro

STOP_AT = 4

home, scratch = Path(os.environ["MBDG_HOME"]).absolute(), Path(tempfile.mkdtemp())
folder = write_patients(scratch / "patients")
data = mbdg_repro.load(folder, groups_by_domain=True)
spec = small(data, "erm", validation_share=0, steps=20)
Execution.of("local", 1, {}, "cpu").make([spec], data, progress=False)
erm = mbdg_repro.open_run(spec.key)

threshold = {"positive": "cat", "threshold": 0.25}
spec = combined.combined_spec(combined.THRESHOLDED, [spec], [1.0], threshold)
heads = combined.heads_of(spec, [erm])
thresholded = mbdg_repro.open_run(combined.save(combined.unsaved(spec, [erm], heads), heads))
adapted = erm.adapt(folder / "night", write_folder(scratch / "few", ["night"], count=12))

answers = {}
for run in (erm, thresholded, adapted):
    rows = run.predict(folder / "night/cat", probabilities=True)
    answers[run.record.spec.key] = rows["probability:cat"].tolist()
(home / "answers.json").write_text(json.dumps(answers))

interrupt(small(data, "mbda", transformation="hue"), data, at=STOP_AT)
for path in [*home.glob("runs/*/lock"), *home.glob(f"runs/*/checkpoint-*{STOP_AT - 1}.pt")]:
    path.unlink()
shutil.rmtree(home / "cache")
