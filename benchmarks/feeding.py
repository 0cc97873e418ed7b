"""What the host does to keep a GPU fed at the paper's sizes on PACS. Part of `make bench`.

It needs no GPU. The host's share of an operation on a GPU is to issue it, so the operations are
timed on images of 2 pixels, where the arithmetic costs next to nothing. Bytes are gathered from the
real 224-pixel images. Issuing the network's own passes is not counted.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from itertools import count

import torch

import mbdg_repro
from mbdg_repro.core.augmentation import domainbed_augmentation
from mbdg_repro.core.batch import Batch
from mbdg_repro.core.methods import Algorithm
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.tensors import CPU
from mbdg_repro.core.transformations.registry import make_transformation
from mbdg_repro.experiments.datasets import Benchmark, Sources
from mbdg_repro.experiments.runs.loop import LONGEST_STRETCH
from mbdg_repro.experiments.runs.trainer import Trainer
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store import checkpoints
from mbdg_repro.experiments.store.checkpoints import CHECKPOINT_SECONDS
from mbdg_repro.experiments.store.folder import RunFolder

TINY = 2
STEP_SECONDS = 0.03
"""What a ResNet-50 step should take on an H100."""


def milliseconds(action: Callable[[int], object]) -> float:
    times = []
    for step in range(200):
        started = time.perf_counter()
        action(step)
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


def planned(data: Benchmark, algorithm: str) -> RunSpec:
    settings = {"backbone_weights": "random"}
    return mbdg_repro.plan(data, algorithm, "sketch", profile="paper", settings=settings)


def host_times(
    data: Benchmark, model: Algorithm, draw: Callable[[Batch], object]
) -> tuple[float, float]:
    """With the images on the GPU, and what gathering them adds if they are not."""
    spec = model.spec

    def sources(pixels: int) -> Sources:
        domains = [data.domain(name, spec.trial, pixels) for name in model.task.sources]
        return Sources(domains, spec.trial, model.needs_partners, domainbed_augmentation)

    tiny, real = sources(TINY), sources(spec.pixels)
    tiny.keep_on(CPU, room=2**30)

    def issue(step: int) -> None:
        batch = tiny.batch(step, spec.batch_size)
        with seeded(spec.trial, "update", step):
            draw(batch)

    return milliseconds(issue), milliseconds(lambda step: real.read(step, spec.batch_size, CPU))


def blocked_by_checkpoints(model: Algorithm) -> str:
    """A whole run's checkpoints, with a sleep for each step."""
    images, index = torch.rand(2, 3, 32, 32), torch.arange(2)
    model.update(Batch(images, index, index))
    content = checkpoints.state_of(model) | {"best": model.state_dict()}
    (folder := RunFolder.of(model.spec.key)).path.mkdir(parents=True)
    started, slept, saves = time.perf_counter(), 0.0, count()
    with closing(checkpoints.Saver(folder, CHECKPOINT_SECONDS)) as saver:
        for step in range(LONGEST_STRETCH, model.spec.steps, LONGEST_STRETCH):
            asleep = time.perf_counter()
            for _ in range(LONGEST_STRETCH):  # Waking needs the interpreter's lock, as a step does.
                time.sleep(STEP_SECONDS)
            slept += min(time.perf_counter() - asleep, LONGEST_STRETCH * STEP_SECONDS)
            if saver.is_due():
                saver.save(step, content)
                next(saves)
    seconds = time.perf_counter() - started
    megabytes = folder.checkpoint_files()[0].stat().st_size / 1e6
    return (
        f"{next(saves)} checkpoints of {megabytes:.0f} MB block {1 - slept / seconds:.1%} "
        f"of a {seconds:.0f} s run."
    )


def main() -> None:
    torch.set_num_threads(1)
    data = mbdg_repro.load("pacs")
    trainer = Trainer(data, CPU)
    models = {name: trainer.untrained(planned(data, name)) for name in ("erm", "ddg", "augmix")}
    G = trainer.untrained(planned(data, "mbdg").generator).as_transformation()
    rows = {
        "ERM": ("erm", lambda batch: None),
        "MBDG": ("erm", lambda batch: G.draw_codes(len(batch.images))),
        "MBDG, fixed G": ("erm", lambda batch: make_transformation("ra").sample(batch.images)),
        "DDG": ("ddg", lambda batch: None),
        "AugMix": ("augmix", lambda b: models["augmix"].augment(b.images.repeat(2, 1, 1, 1))),
    }
    print(f"The host's time for a step on PACS (ms)\n{'':14} drawing and issuing  gathering bytes")
    for title, (name, draw) in rows.items():
        print("{:14}{:20.1f}{:17.1f}".format(title, *host_times(data, models[name], draw)))
    print(blocked_by_checkpoints(models["erm"]))


if __name__ == "__main__":
    main()
