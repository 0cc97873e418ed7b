"""Bringing batches to the device, so that a GPU does not wait for them."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import torch

from mbdg_repro.data.batches import Batch, Sources


def feed(
    sources: Sources, steps: range, size: int, device: torch.device, prefetch: bool
) -> Generator[Batch, None, None]:
    """With `prefetch`, a thread reads the next batch into pinned memory while a step trains."""

    def read(step: int) -> Batch:
        batch = sources.plain_batch(step, size)
        if device.type != "cuda":
            return batch
        with torch.cuda.device(device):
            return batch.pinned()

    if not prefetch:
        yield from (sources.augmented(read(step).to(device)) for step in steps)
        return
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(read, steps.start)
        for step in steps:
            batch, coming = coming.result(), thread.submit(read, step + 1)
            # Augmentation draws from the global generators, so it stays on this thread.
            yield sources.augmented(batch.to(device))
