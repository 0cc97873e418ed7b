"""Each objective on a whole batch, and on its halves in two processes. It prints their gaps."""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn

import mbdg_repro


def objectives():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(36, 3))

    yield mbdg_repro.MBDGObjective(network(), lambda x: x.flip(1), margin=0.001, dual_step=5)
    yield mbdg_repro.MBDGObjective(network(), nn.Conv2d(3, 3, 1).apply(halving), dual_step="auto")
    for channels, options in [(3, {}), (3, {"additions": True}), (1, {"additions": True})]:
        model = network()
        model[0] = nn.Conv2d(channels, 4, 3, 2)
        yield mbdg_repro.DDGObjective(model[:3], model[3], channels, 8, swap_weight=0.5, **options)


def halving(layer):
    nn.init.constant_(layer.weight, 1 / 6)
    nn.init.zeros_(layer.bias)


def trained(rows, wrap):
    for objective in objectives():
        objective.double()
        if hasattr(objective, "steps_taken"):
            objective.steps_taken += 1000  # Past the warm-up, so that every penalty counts.
        called = wrap(objective)
        optimizer = torch.optim.SGD(objective.parameters(), 0.1)
        for _ in range(3):
            images = torch.rand(8, getattr(objective, "shape", [3])[0], 8, 8).double()
            images[4:] *= 0.3
            optimizer.zero_grad()
            called(images[rows], (torch.arange(8) % 3)[rows]).backward()
            optimizer.step()
            objective.step()
        if not rows.start:  # Validation in one process alone must not wait for the other.
            with torch.no_grad():
                objective(images, torch.arange(8) % 3)
        yield torch.cat([value.flatten().double() for value in objective.state_dict().values()])


def work(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    states = list(trained(slice(4 * rank, 4 * rank + 4), nn.parallel.DistributedDataParallel))
    torch.save(states, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    folder = Path(sys.argv[1])
    torch.multiprocessing.start_processes(work, (folder,), nprocs=2, start_method="fork")
    wholes = list(trained(slice(0, 8), lambda objective: objective))
    halves = [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]
    gaps = [(a - b).abs().max().item() for own in halves for a, b in zip(own, wholes, strict=True)]
    print(json.dumps(gaps))
