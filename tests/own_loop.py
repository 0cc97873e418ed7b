"""Both methods in a loop of the user's own. test_objectives.py runs it in a fresh process."""

import json
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mbdg_repro


def network():
    return nn.Sequential(
        nn.Conv2d(2, 16, 3, 2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 2 * 2, 64),
        nn.ReLU(),
        nn.Linear(64, 2),
    )


def trained(objective, loader, epochs):
    optimizer = torch.optim.Adam(objective.parameters(), lr=3e-3)
    history = []
    for _ in range(epochs):
        for images, labels in loader:
            loss = objective(images, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            objective.step()
            history.append(objective.terms)
    return history


def trained_plainly(model, loader, epochs):
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()


def main(file):
    torch.manual_seed(0)
    training, (images, labels) = torch.load(file)
    loader = DataLoader(TensorDataset(*training), batch_size=64, shuffle=True)
    plain = network()
    trained_plainly(plain, loader, epochs=4)

    G = mbdg_repro.learn_transformation(loader, steps=200, batch_size=8)
    invariant = network()
    trained(mbdg_repro.MBDGObjective(invariant, G, margin=0.001, dual_step=2), loader, epochs=4)

    model = network()
    ddg = trained(mbdg_repro.DDGObjective(model[:-1], model[-1], 2, 14), loader, epochs=1)
    found = {
        "plain": (plain(images).argmax(dim=1) == labels).float().mean().item(),
        "mbdg": (invariant(images).argmax(dim=1) == labels).float().mean().item(),
        "ddg": [ddg[0], ddg[-1]],
        "modules": sorted(sys.modules),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
