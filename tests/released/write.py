"""Writes format-1/, a run store, when the package is that of the release a7b51ad.

    MBDG_HOME=tests/released/format-1 PYTHONPATH=CHECKOUT python tests/released/write.py

A later format gets a folder of its own. The files of a released one are never written again.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

import mbdg_repro
from mbdg_repro import loop

FINISHED = {
    "erm": {},
    "mbdg": {"constraint": "per-domain"},
    "ddg-aug": {"pixels": 5, "decoder_width": 2},
}
UNFINISHED = {"mbdg": {"score_target": "selected", "evaluate_every": 4, "dual_step": 5.0}}
STOP_AT = 12


def step_or_stop(self, batch, step=loop.Loop._step):
    if batch.step == STOP_AT:
        raise KeyboardInterrupt
    return step(self, batch)


home, data = Path(os.environ["MBDG_HOME"]), mbdg_repro.load("colored-mnist-5k")
logits = {}
for algorithm, settings in FINISHED.items():
    run = mbdg_repro.fit(data, algorithm, "-90%", profile="smoke", settings=settings)
    images = data.domain("-90%", 0, run.record.spec.pixels).train[:3].images()
    logits[run.record.spec.key] = run.model().predict(images).tolist()
(home / "logits.json").write_text(json.dumps(logits))

loop.CHECKPOINT_SECONDS, loop.Loop._step = 0, step_or_stop
for algorithm, settings in UNFINISHED.items():
    with suppress(KeyboardInterrupt):
        mbdg_repro.fit(data, algorithm, "-90%", profile="smoke", settings=settings)
for path in [*home.glob("runs/*/lock"), *home.glob(f"runs/*/checkpoint-*{STOP_AT - 1}.pt")]:
    path.unlink()
