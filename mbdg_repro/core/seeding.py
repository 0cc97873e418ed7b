"""Named random streams.

No random state is carried from step to step. Each draw comes from a stream named by the trial,
its purpose and the step, so a resumed run draws what an unbroken one would, and a new use of
randomness disturbs no other.
"""

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_of(*name: str | int) -> int:
    digest = hashlib.sha256(json.dumps(name).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def stream(*name: str | int) -> torch.Generator:
    """A CPU generator that depends on `name` alone."""
    return torch.Generator().manual_seed(seed_of(*name))


@contextmanager
def seeded(*name: str | int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python by `name`, and restore them after.

    This covers code that takes no generator: weight initialisation, dropout, torchvision.
    """
    seed = seed_of(*name)
    accelerators = [device] if device is not None and device.type != "cpu" else []
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(accelerators, device_type=device.type if device else "cpu"):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            getattr(torch, accelerator.type).set_rng_state(state, accelerator)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
