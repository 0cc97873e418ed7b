"""How far bfloat16 moves the images of a run's learned G, and MBDG's distance.

    python benchmarks/precision.py RUN DATA

Both precisions get the same validation images and codes. A processor's autocast also lowers the
norms, which a GPU's leaves in float32.
"""

import argparse
from functools import partial

import torch

import mbdg_repro
from mbdg_repro.core.batch import Batch
from mbdg_repro.core.seeding import seeded
from mbdg_repro.experiments.runs.passes import in_bfloat16, passes_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data")
    given = parser.parse_args()
    run = mbdg_repro.open_run(given.run)
    domains = mbdg_repro.load(given.data).sources_for(run.record.spec)
    images = Batch.of([domain.validation[:64] for domain in domains]).images
    G = run.transformation()
    with seeded("precision"):
        codes = G.draw_codes(len(images))
    exact = G(images, codes)
    with in_bfloat16(passes_of(G), partial(torch.autocast, "cpu", torch.bfloat16)):
        fast = G(images, codes)

    model = run.model()
    logits = model.predict(images)
    print(f"{len(images)} images. G changes a pixel by {(exact - images).abs().mean():.4f}.")
    print(f"bfloat16 moves G's pixels by {(fast - exact).abs().mean():.4f} on average.")
    for name, changed in {"float32": exact, "bfloat16": fast}.items():
        distance = mbdg_repro.prediction_distance(logits, model.predict(changed)).mean()
        print(f"The distance in {name} is {distance:.5f}.")


if __name__ == "__main__":
    main()
